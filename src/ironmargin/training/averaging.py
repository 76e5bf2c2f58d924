"""An exponential moving average of a model's weights."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn


def learned_tensors(model: nn.Module, *, statistics: bool = True) -> dict[str, Tensor]:
    """What training changes: the trainable weights and, with `statistics`, the running means and variances."""
    tensors = {name: parameter.detach() for name, parameter in model.named_parameters() if parameter.requires_grad}
    if statistics:
        tensors |= {name: b for name, b in model.named_buffers() if name.endswith(("running_mean", "running_var"))}
    return tensors


class Average:
    """After step t, average ← d·average + (1 − d)·weights, d = min(decay, (1 + t)/(10 + t)). Decay 0 turns it off."""

    def __init__(self, model: nn.Module, decay: float, *, statistics: bool) -> None:
        self._decay, self._model = decay, model
        self._live = learned_tensors(model, statistics=statistics) if decay else {}
        self._mean = {name: tensor.clone() for name, tensor in self._live.items()}

    def update(self, step: int) -> None:
        if self._live:
            decay = min(self._decay, (1 + step) / (10 + step))
            torch._foreach_lerp_(list(self._mean.values()), list(self._live.values()), 1 - decay)

    def as_module(self) -> nn.Module:
        """The model with the averaged weights. It follows the average, and copies nothing."""
        return _WithWeights(self._model, self._mean)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """The model holds the average inside the block."""
        kept = {name: tensor.clone() for name, tensor in self._live.items()}
        try:
            _copy(self._mean, into=self._live)
            yield
        finally:
            _copy(kept, into=self._live)

    def state_dict(self) -> dict[str, Tensor]:
        return self._mean

    def load_state_dict(self, tensors: Mapping[str, Tensor]) -> None:
        _copy(tensors, into=self._mean)


class _WithWeights(nn.Module):
    def __init__(self, model: nn.Module, weights: dict[str, Tensor]) -> None:
        super().__init__()
        self.model, self.weights = model, weights

    def forward(self, *inputs: Tensor) -> Any:
        return torch.func.functional_call(self.model, self.weights, inputs)


def _copy(values: Mapping[str, Tensor], *, into: Mapping[str, Tensor]) -> None:
    for name, tensor in into.items():
        tensor.copy_(values[name])
