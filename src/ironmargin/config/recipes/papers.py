"""A recipe for each of the two papers' own runs, generated from their tables. The rows that they quote have none."""

from collections.abc import Iterator
from typing import Any

PAPERS = {
    "psal": "Awasthi, Mao, Mohri and Zhong (2023), Table 2",
    "adv-comp-sum": "Mao, Mohri and Zhong (2023), Table 2",
    "trades": "Gowal et al. (2020), as reproduced in Table 2 of both papers",
    "comp-sum": "Mao, Mohri and Zhong (2023), Table 1",
}
_TITLES = {"cifar10": "CIFAR-10", "cifar100": "CIFAR-100", "svhn": "SVHN"}

# Published accuracy in %, a mean of three runs: clean, PGD-40 margin, AutoAttack. None: not legible in our copy.
_OBJECTIVES = ("trades", "psal", "adv-comp-sum")
_ADVERSARIAL = {
    ("cifar10", "wrn-28-10"): ((84.33, 55.92, 55.19), (86.07, 57.12, 55.66), (84.50, 57.28, 55.79)),
    ("cifar10", "wrn-34-20"): ((85.21, 57.54, 56.70), (86.71, 58.68, 57.13), (85.59, 58.92, 57.41)),
    ("cifar10", "wrn-70-16"): ((85.34, 57.90, 57.05), (86.63, 59.01, 57.46), (86.16, 59.35, 57.77)),
    ("cifar100", "wrn-70-16"): ((60.56, 31.39, 29.93), (62.25, 34.11, 30.63), (63.10, 33.76, 31.05)),
    ("svhn", "wrn-34-20"): ((93.03, 61.01, 57.84), (94.31, None, 58.08), (93.98, 62.97, 58.13)),
}
_TAUS = (0, 0.5, 1, 1.5, 2)
_COMP_SUM = {"cifar10": (87.37, 90.28, 92.59, 92.03, 90.35), "cifar100": (57.87, 65.52, 70.93, 69.87, 8.99)}

_SMOOTH = {"rho": 1.0, "nu": 1.0, "scores": "softmax", "squared": True}
_LOSSES: dict[str, dict[str, Any]] = {
    "trades": {"beta": 6.0},
    "psal": {"form": "sum", "auxiliary": "logistic", **_SMOOTH},
    "adv-comp-sum": {"tau": 0.4, **_SMOOTH},
}
# Every setting that shapes a run is spelt out, so that a recipe does not follow the trainer's defaults.
_SGD = {
    "batch_size": 1024,
    "optimizer": "sgd",
    "momentum": 0.9,
    "decay": "cosine",
    "clip_norm": 0,
    "balance": "none",
    "radius_ramp": 0,
}

_PRECISION = "Training runs in bfloat16 where the hardware has it. Set training.precision=float32 to turn that off."
_GOWAL_GUESS = (
    "Where the papers are silent, this follows the code of Gowal et al. (2020): momentum, ten epochs of warm-up, the "
    "Adam attack, BatchNorm on batch statistics during the attack, and 256 images augmented four times in each batch."
)
_MICRO_BATCH_GUESS = (
    "BatchNorm was not synchronised, and the batch on each device is not given. Here it sees up to 128 examples."
)
_SOFTMAX_GUESS = "The scores h are taken to be softmax outputs: in small runs, these settings diverge on logits."
_SQUARED = (
    "The smooth term is squared, as in PSAL's experiments, but this paper defines only the plain norm. For that, add "
    "--set objective.squared=false."
)
_SVHN_SAMPLE = (
    "5,000 test images are scored, as in PSAL's experiments, but this paper scores the whole test set. For that, add "
    "--set evaluation.sample=null."
)


def recipes() -> dict[str, dict[str, Any]]:
    """Each recipe by its name. They are built afresh, so a caller may change them."""
    return dict(_cells())


def _cells() -> Iterator[tuple[str, dict[str, Any]]]:
    for (data, model), row in _ADVERSARIAL.items():
        for objective, figures in zip(_OBJECTIVES, row, strict=True):
            yield f"{objective}-{data}-{model}", _adversarial(objective, data, model, figures)
    for data, accuracies in _COMP_SUM.items():
        for tau, accuracy in zip(_TAUS, accuracies, strict=True):
            yield f"comp-sum-{data}-resnet-34-tau-{tau}", _comp_sum(data, tau, accuracy)


def _adversarial(objective: str, data: str, model: str, figures: tuple[float | None, ...]) -> dict[str, Any]:
    loss, epochs, lr = dict(_LOSSES[objective]), 800 if objective == "psal" else 400, 0.4
    guesses = [_GOWAL_GUESS, _MICRO_BATCH_GUESS]
    departures = [_PRECISION, "The classifier's bias has no weight decay."]
    if objective == "trades":
        guesses.append(
            "Both papers give the same TRADES figures, one beside 400 epochs and one beside 800. This takes 400. "
            "Against PSAL, add --epochs 800 --set training.warmup=0.0125."
        )
    else:
        guesses.append(_SOFTMAX_GUESS)
    if objective == "adv-comp-sum":
        departures += [_SQUARED, _SVHN_SAMPLE] if data == "svhn" else [_SQUARED]
    if (objective, data) == ("psal", "cifar100"):
        loss, lr = loss | {"auxiliary": "exponential", "rho": 0.3, "nu": 6.0}, 0.1
    attack = {"attack_steps": 10, "attack_rule": "adam", "attack_maximises": "term", "attack_batch_norm": "batch"}
    return {
        "about": {
            "summary": f"{objective.upper()} on {_TITLES[data]} with {model.upper()}, against ℓ∞ 8/255",
            "source": PAPERS[objective],
            "published": {name: f for name, f in zip(("clean", "pgd40", "autoattack"), figures, strict=True) if f},
            "guesses": guesses,
            "departures": departures,
        },
        "data": {"source": data},
        "model": {"spec": model},
        "threat": {"norm": "linf", "eps": "8/255"},
        "objective": {"name": objective, **loss, **attack},
        "training": {
            "epochs": epochs,
            **_SGD,
            "lr": lr,
            "weight_decay": 5e-4,
            "warmup": 10 / epochs,
            "micro_batch_size": 128,
            "repeats": 4,
            "augment": [] if data == "svhn" else ["crop", "flip"],
            "average_decay": 0.9975,
            "average_batch_norm": False,
            "batch_norm_momentum": 0.01,
            "sync_batch_norm": False,
        },
        "validation": {"examples": 1024, "every": 1, "select": "robust"},
        "evaluation": {"protocol": "autoattack"} | ({"sample": 5000} if data == "svhn" else {}),
    }


def _comp_sum(data: str, tau: float, accuracy: float) -> dict[str, Any]:
    lr = 0.01 if tau < 1 else 0.1  # below τ = 1 the gradient is unbounded
    departures = [
        _PRECISION,
        "Biases and BatchNorm have no weight decay.",
        "1,024 training images are held out, so that `compare` can choose the rate without seeing the test set.",
    ]
    if tau < 1:
        departures.append(
            "The loss continues linearly once its slope reaches e^20, so that it cannot overflow. If training "
            "is unstable all the same, set training.clip_norm=1."
        )
    return {
        "about": {
            "summary": f"The comp-sum loss at τ = {tau} on {_TITLES[data]} with ResNet-34, with no adversary",
            "source": PAPERS["comp-sum"],
            "published": {"clean": accuracy},
            "guesses": [
                f"The paper reports the best of the rates 0.01, 0.1 and 1 without naming it. This takes {lr}. To "
                "choose, run the recipe with `ironmargin compare` and --grid training.lr=0.01,0.1,1.",
                "The paper names no momentum, augmentation, warm-up or averaging. This takes momentum 0.9, crops and "
                "flips, no warm-up, and the last weights as they are.",
                "ResNet-34 is taken in its CIFAR form, with a 3×3 stem and no pooling after it.",
            ],
            "departures": departures,
        },
        "data": {"source": data},
        "model": {"spec": "resnet-34"},
        "threat": {"norm": "linf", "eps": "8/255"},
        "objective": {"name": "standard", "tau": float(tau)},
        "training": {
            "epochs": 200,
            **_SGD,
            "lr": lr,
            "weight_decay": 1e-4,
            "warmup": 0,
            "repeats": 1,
            "augment": ["crop", "flip"],
            "average_decay": 0,
        },
        "validation": {"examples": 1024, "every": 20, "select": "last"},
    }
