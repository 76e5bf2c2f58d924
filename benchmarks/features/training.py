"""Training by two-step PGD: a whole run, and single steps on tables and on pretrained networks' architectures.

What a step on such a network finds is its share of the rate of a large matrix product.
"""

import shutil
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

import ironmargin as im
from benchmarks.features import plain
from benchmarks.features.inputs import NETWORK, write_images
from benchmarks.features.row import Row
from benchmarks.interleaved import seconds_for
from benchmarks.training_step import matrix_rate
from ironmargin.models.dense import mlp

EPS, CPU, cached_matrix_rate = 0.1, torch.device("cpu"), cache(matrix_rate)
RUN = {"objective.attack_steps": 2, "training.epochs": 2, "training.batch_size": 64, "training.optimizer": "sgd"}
RUN |= {"training.lr": 0.03, "validation.examples": 0, "evaluation.split": "none", "threat.eps": 0.03}
RUN |= {"objective.label_smoothing": 0.2}  # the same loss at both sizes
TRAIN = f"train --data both.npz --model {NETWORK} " + " ".join(f"--set {key}={value}" for key, value in RUN.items())


def write_splits(count: int) -> tuple[()]:
    write_images(count)
    x, y = (part.numpy() for part in plain.examples())
    np.savez("both.npz", x_train=x, y_train=y, x_test=x[:10], y_test=y[:10])
    return ()


def run() -> None:
    shutil.rmtree("run", ignore_errors=True)
    im.train(RUN, plain.network(), "both.npz", "run", progress=False, report=False)


def stepper(model: nn.Module, loss: Callable, x: Tensor, steps: int) -> Callable[[], None]:
    y, optimiser = torch.arange(len(x)) % 2, torch.optim.SGD(model.parameters(), 1e-6, momentum=0.9)

    def step(count: int = steps) -> None:
        for _ in range(count):
            optimiser.zero_grad()
            loss(model, x, y).backward()
            optimiser.step()

    step(1)
    return step


def table(sizes: list[int], binary: int) -> pd.DataFrame:
    random, rows = np.random.default_rng(0), 5000
    columns = {f"amount{n}": random.exponential(100, rows) for n in range(5)}
    columns |= {f"count{n}": random.integers(0, 90, rows) for n in range(5)}
    columns |= {f"is{n}": random.integers(0, 2, rows) for n in range(binary)}
    columns |= {f"kind{n}": pd.Categorical(np.arange(rows) % size) for n, size in enumerate(sizes)}
    return pd.DataFrame(columns)


def table_steps(categories: int | None, batch: int, *, wide: bool = False) -> tuple[Any, ...]:
    """On `mlp` with 96 inputs or, if `wide`, 810: 300 columns of 0 and 1 beside one of 500 categories."""
    frame = table([500], binary=300) if wide else table([41, 16, 14, 7, 6], binary=2)
    x = torch.tensor(pd.get_dummies(frame)[:batch].to_numpy(np.float32)).contiguous()
    threat = im.Linf(EPS, bounds=None) if categories is None else im.table_threat(frame, EPS, categories=categories)
    losses = im.AdversarialTraining(threat, attack_steps=2), partial(plain.pgd_loss, eps=EPS, clip=False)
    return tuple(stepper(mlp(x.shape[1:], 2, activation=nn.SiLU), loss, x, 20) for loss in losses)


def finetuning_steps(name: str, batch: int) -> tuple[Any, ...]:
    import timm

    losses = im.AdversarialTraining(im.Linf(0.03), attack_steps=2), plain.pgd_loss
    x = torch.rand(batch, 3, 96, 96)
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        timm.create_model(name)(x)
    # Two passes for each attack step, and three for the weights' gradient.
    least_seconds = 7 * counter.get_total_flops() / cached_matrix_rate(CPU, torch.float32)

    def share_of_matrix_rate(step: Callable[[], None]) -> str:
        return f"{least_seconds / seconds_for(step, CPU):.0%}"

    return tuple(partial(share_of_matrix_rate, stepper(timm.create_model(name), loss, x, 1)) for loss in losses)


def steps(name: str, count: int, prepare: Callable, needs: tuple[str, ...] = ()) -> Row:
    return Row(name, count, "a batch", prepare, lambda ours, _: ours(), "plain loop", lambda _, peer: peer(), "", needs)


ROWS = (
    Row("Train a whole run", 1000, "images", write_splits, run, "plain loop", plain.train, TRAIN),
    steps("Step on a table, under a ball", 128, partial(table_steps, None)),
    steps("Step on a table, under its rules", 128, partial(table_steps, 0)),
    steps("Step on a table, with a change of category", 128, partial(table_steps, 1)),
    steps("Step on a wide table, with such a change", 128, partial(table_steps, 1, wide=True)),
    *(
        steps(f"Step on {name}", 3, partial(finetuning_steps, name), ("timm",))
        for name in ("resnet18", "convnext_atto")
    ),
)
