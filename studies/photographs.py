"""Which settings suit 4,000 photographs? Each trial takes at most twice as long as the first."""

from ledger import Cell, parser
from wrong_labels import SMOOTHED, finals


def changed(base, **training):
    return base | {f"training.{key}": value for key, value in training.items()}


MUON = changed(SMOOTHED, optimizer="muon", batch_size=128, muon_weight_decay=0.3, weight_decay=5e-4, radius_ramp=0.4)
MUON = changed(MUON, augment=["crop", "flip"])
ONE_STEP = changed(MUON, epochs=80) | {"objective.attack_steps": 1}
TWO_STEPS = changed(MUON, epochs=60) | {"objective.attack_steps": 2}
RESCNN = changed(SMOOTHED, optimizer="muon", decay="linear", augment=["crop", "flip"])
RESCNN |= {"model": "rescnn", "objective.attack_steps": 2}
BEST, LAST = {"validation.select": "robust"}, {"validation.select": "last"}
TRIALS = {
    "short": SMOOTHED,
    "one-step": ONE_STEP,
    "smoothing-0.5": ONE_STEP | {"objective.label_smoothing": 0.5},
    "bounded": ONE_STEP | {"objective.name": "sup-comp-sum", "objective.tau": 1.4, "objective.label_smoothing": 0},
    "long-step-cutmix": changed(ONE_STEP, cutmix=0.25, epochs=90) | {"objective.attack_step_size": 2} | LAST,
    "rescnn": changed(TWO_STEPS, epochs=20, decay="linear") | {"model": "rescnn"} | LAST,
    "rescnn-batch-64": changed(RESCNN, muon_weight_decay=0.3, batch_size=64) | BEST,
    "rescnn-decay-0.6": changed(RESCNN, muon_weight_decay=0.6, batch_size=128, epochs=24) | BEST,
    "defaults": changed(RESCNN, muon_weight_decay=0.6, batch_size=128, epochs=24) | LAST,
    "two-steps": changed(TWO_STEPS, epochs=70, radius_delay=0.1, muon_weight_decay=0.5) | LAST,
}

if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("--trials", nargs="+", choices=TRIALS, default=list(TRIALS))
    options.add_argument("--test", action="store_true", help="train three seeds, and score the test images too")
    given = options.parse_args()
    cell = Cell("cifar10", "clean", given.records, given.work, given.source or "cifar10")
    for name in given.trials:
        finals(cell, TRIALS[name]) if given.test else cell.run(TRIALS[name])
