"""Which loss suits a network that can fit its data, with and without wrong labels? Pays only for missing runs."""

from ledger import Cell, parser, score
from small_sets import ALL, LABELS, SETS


def trial(name, **options):
    return {"objective.name": name} | {f"objective.{key}": value for key, value in options.items()}


SMOOTHED, BOUNDED = trial("pgd-at", label_smoothing=0.2), trial("sup-comp-sum", tau=1.5)
TRIALS = {
    "PGD-AT": {
        "smoothing 0.2": SMOOTHED,
        "no smoothing": trial("pgd-at"),
        "bounded, τ = 1.5": BOUNDED,
    },
    "TRADES": {f"β = {beta}": trial("trades", beta=beta) for beta in (6, 3, 12)},
    "PSAL": {f"ν = {nu}": trial("psal", nu=nu) for nu in (2, 1, 4)},
    "ADV-COMP-SUM": {f"ν = {nu}": trial("adv-comp-sum", nu=nu) for nu in (1.5, 0.75, 3)},
}
TAUS = (1, 1.5, 1.9)
FAMILY = {
    "no adversary": {tau: trial("standard", tau=tau) for tau in TAUS},
    "adversary": {tau: trial("pgd-at") if tau == 1 else trial("sup-comp-sum", tau=tau) for tau in TAUS},
}
QUB = trial("candidates/qub.py:QUB")


def chosen(cell, trials):
    """The name of the trial with the best held-out score, or None while some are missing."""
    runs = {name: cell.run(settings) for name, settings in trials.items()}
    return max(runs, key=lambda name: score(runs[name]["held_out"]).mean()) if all(runs.values()) else None


def finals(cell, settings):
    runs = [cell.run(settings, seed, test=True) for seed in range(1 if ALL[cell.data].is_costly else 3)]
    return runs if all(runs) else None


PARTS = {
    "trials": lambda cell: [chosen(cell, trials) for trials in TRIALS.values()],
    "finals": lambda cell: [finals(cell, trials[chosen(cell, trials)]) for trials in TRIALS.values()],
    "defaults": lambda cell: [finals(cell, settings) for settings in (BOUNDED, SMOOTHED)],
    "family": lambda cell: [finals(cell, settings) for settings in FAMILY["no adversary"].values()],
    "attacked-family": lambda cell: [finals(cell, settings) for settings in FAMILY["adversary"].values()],
    "qub": lambda cell: finals(cell, QUB),
}

if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("data", choices=SETS)
    options.add_argument("--labels", nargs="+", choices=LABELS, default=list(LABELS))
    options.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    given = options.parse_args()
    for labels in given.labels:
        for part in given.parts:
            PARTS[part](Cell(given.data, labels, given.records, given.work, given.source or given.data))
