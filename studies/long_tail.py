"""Do the losses for imbalanced classes beat resampling? The rarest class keeps a tenth of its training examples."""

from ledger import Cell, parser
from small_sets import LONG_TAIL, SETS
from wrong_labels import chosen, finals, trial


def taus(name):
    return {f"τ = {tau}": trial(name, tau=tau) | {"training.balance": "none"} for tau in (1, 1.3)}


def balanced(how):
    return {
        f"smoothing {share}": trial("pgd-at", label_smoothing=share) | {"training.balance": how} for share in (0, 0.2)
    }


TRIALS = {
    "Sampling": balanced("sampling"),
    "Nothing": balanced("none"),
    "Logit-adjusted": taus("candidates/imbalanced.py:LogitAdjusted"),
    "Class-aware": taus("candidates/imbalanced.py:ClassAware"),
}

if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("data", choices=SETS)
    given = options.parse_args()
    cell = Cell(given.data, LONG_TAIL, given.records, given.work, given.source or given.data)
    for trials in TRIALS.values():
        finals(cell, trials[chosen(cell, trials)])
