"""The small training sets of the studies, with some labels made wrong on purpose."""

import csv
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch
from sklearn.datasets import load_digits

import ironmargin as im

LABELS = {"clean": "clean", "10": "10% redrawn", "30": "30% redrawn", "confused": "30% moved to the next class"}
LONG_TAIL = "long-tail"  # true labels, but each class has fewer training examples than the one before
RAREST_SHARE = 0.1


def _digits(source):
    x, y = load_digits(return_X_y=True)
    return torch.tensor(x / 16, dtype=torch.float32).view(-1, 1, 8, 8), torch.tensor(y)


def _satellite(source):
    with Path(source).open(newline="") as file:
        rows = list(csv.reader(file))[1:]
    names = sorted({row[-1] for row in rows})
    x = torch.tensor([[float(cell) for cell in row[:-1]] for row in rows]) / 255
    return x, torch.tensor([names.index(row[-1]) for row in rows])


def _images(source):
    """The training split as ironmargin reads it. A run is the public way to its tensors."""
    settings = {"model": "linear", "objective": "standard", "training.epochs": 1, "threat.eps": 0.1}
    with tempfile.TemporaryDirectory() as folder:
        settings |= {"validation.examples": 0, "evaluation.split": "none"}
        return im.train(settings, data=source, out=f"{folder}/run", progress=False, report=False).split("train")


def _twenty_classes(source):
    x, y = _images(source)
    return x[y < 20], y[y < 20]


def _enlarged(x):
    """A pretrained network halves an image five times, which leaves too little of 32×32 pixels."""
    return torch.nn.functional.interpolate(x, size=64, mode="bilinear").clamp(0, 1)


@dataclass(frozen=True)
class SmallSet:
    title: str
    read: Callable
    sizes: tuple[int, int, int]  # trained on, held out, and tested on
    eps: float
    settings: dict
    prepare: Callable = torch.clone
    is_costly: bool = False  # then it gets one seed, trials are scored by `pgd40`, and checkpoints are not compared


# Spelled out, since a study of these settings may change their defaults.
_PHOTOGRAPHS = {
    "model": "cnn",
    "objective.attack_steps": 5,
    "training.epochs": 20,
    "training.optimizer": "sgd",
    "training.weight_decay": 3e-3,
    "training.augment": ["shift", "flip"],
    "validation.examples": 400,
}
_FINETUNE = {
    "objective.attack_steps": 2,
    "objective.attack_batch_norm": "batch",
    "training.epochs": 10,
    "training.batch_size": 32,
    "training.optimizer": "adamw",
    "training.lr": 1e-3,
    "training.backbone_lr_scale": 0.3,
    "training.weight_decay": 0.05,
    "training.augment": ["resized-crop", "flip"],
    "training.radius_ramp": 0.3,
    "validation.examples": 0,
}
SETS = {
    "digits": SmallSet("Digits", _digits, (1000, 200, 597), 2 / 16, {"model": "cnn", "training.epochs": 40}),
    "satellite": SmallSet(
        "Landsat table", _satellite, (1000, 500, 2000), 4 / 255, {"model": "mlp", "training.epochs": 60}
    ),
    "fashion-mnist": SmallSet(
        "Fashion-MNIST", _images, (2000, 500, 1000), 0.1, {"model": "mlp", "training.epochs": 32}
    ),
    "cifar10": SmallSet("CIFAR-10", _images, (4000, 2000, 4000), 8 / 255, _PHOTOGRAPHS),
}
TASKS = {
    "finetune-cifar10": SmallSet("CIFAR-10", _images, (500, 300, 500), 2 / 255, _FINETUNE, _enlarged, True),
    "finetune-cifar100": SmallSet(
        "20 classes of CIFAR-100", _twenty_classes, (600, 100, 500), 2 / 255, _FINETUNE, _enlarged, True
    ),
}
ALL = SETS | TASKS


@cache
def _parts(name, source):
    x, y = ALL[name].read(source)
    sizes = ALL[name].sizes
    order = torch.randperm(len(y), generator=torch.Generator().manual_seed(0))[: sum(sizes)]
    return [(ALL[name].prepare(x[chosen]), y[chosen]) for chosen in order.split(sizes)]


def with_wrong_labels(y, labels, generator):
    """A redrawn label is any class, so it may be the right one again."""
    if labels == "clean":
        return y
    classes = int(y.max()) + 1
    share = 0.3 if labels == "confused" else int(labels) / 100
    others = (y + 1) % classes if labels == "confused" else torch.randint(classes, y.shape, generator=generator)
    return torch.where(torch.rand(y.shape, generator=generator) < share, others, y)


def splits(name, source, labels, seed):
    """The seed chooses the wrong labels, and never the examples. Only the test labels are all true."""
    *seen, test = _parts(name, source)
    generator = torch.Generator().manual_seed(seed)
    if labels == LONG_TAIL:
        (x, y), validation = seen
        kept = torch.rand(y.shape, generator=generator) < RAREST_SHARE ** (y / y.max())
        return {"train": (x[kept], y[kept]), "validation": validation, "test": test}
    train, validation = [(x, with_wrong_labels(y, labels, generator)) for x, y in seen]
    return {"train": train, "validation": validation, "test": test}
