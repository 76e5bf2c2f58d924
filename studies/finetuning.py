"""Which rate and radius ramp suit fine-tuning on a few photographs?"""

from ledger import Cell, parser
from small_sets import TASKS
from wrong_labels import finals

MODELS = {"resnet": "timm:resnet18.a1_in1k", "transformer": "timm:vit_tiny_patch16_224.augreg_in21k_ft_in1k"}


def rates(head, backbone):
    return {"training.lr": head, "training.backbone_lr_scale": backbone / head}


def late(delay, ramp, epochs):
    """The epochs without an attack are cheap, and pay for more."""
    return {"training.radius_delay": delay, "training.radius_ramp": ramp, "training.epochs": epochs}


ONE_STEP = {"objective.attack_steps": 1, "training.epochs": 13, "training.augment": ["shift", "flip"]}
CHANGES = {
    "fixed-rate": {},
    **{f"backbone-{rate}": rates(0.005, rate) for rate in (0.0003, 0.001, 0.005)},
    **{f"late-{rate}": rates(0.005, rate) | late(0.25, 0.5, 12) for rate in (0.0003, 0.005)},
    "less-late-0.0006": rates(0.005, 0.0006) | late(0.2, 0.3, 12),
    "cutmix": rates(0.005, 0.0006) | late(0.2, 0.3, 12) | {"training.cutmix": 0.5},
    "muon": rates(0.05, 0.01) | late(0.25, 0.5, 10) | {"training.optimizer": "muon"},
    "one-step-shift": rates(0.005, 0.0003) | ONE_STEP,
    "recipe": {"training.lr": None} | late(0.2, 0.3, 11),
    "scratch": {"model.pretrained": False} | rates(0.002, 0.002),
}


def trials(model):
    shared = {"model.spec": MODELS[model], "objective.name": "pgd-at"}
    return {name: shared | changes for name, changes in CHANGES.items()}


if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("task", choices=TASKS)
    options.add_argument("model", choices=MODELS)
    options.add_argument("--trials", nargs="+", choices=CHANGES, default=list(CHANGES))
    options.add_argument("--test", action="store_true", help="score the test images too")
    given = options.parse_args()
    cell = Cell(given.task, "clean", given.records, given.work, given.source or given.task.removeprefix("finetune-"))
    for trial in map(trials(given.model).get, given.trials):
        finals(cell, trial) if given.test else cell.run(trial)
