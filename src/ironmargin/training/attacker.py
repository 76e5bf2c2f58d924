"""The trainer's attack: the objective's own, on a faster form of the model."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from ironmargin.errors import IronmarginWarning
from ironmargin.objectives import Objective
from ironmargin.runtime.guards import rewinding_randomness
from ironmargin.training.folding import Folded, Layer, find_layers, lasting_tensors

# Compiling takes up to a minute and saves at most a tenth of an attack on a CPU, so it needs ten minutes of attacks.
FLOPS_THAT_REPAY_COMPILING = 1e14


@dataclass(frozen=True)
class _Survey:
    """What one forward pass shows of a model."""

    layers: list[Layer]
    flops_per_example: float
    tensors: list[Tensor]  # held so that no other tensor can take their identities


class _StandIn(nn.Module):
    """The model as a child, so that an attack's guards reach it, behind another forward function."""

    def __init__(self, model: nn.Module, forward: Callable[[Tensor], Any]) -> None:
        super().__init__()
        self.add_module("wrapped", model)
        self.forward = forward

    def __getattr__(self, name: str) -> Any:
        """A user's own `perturb` may reach for parts of the model."""
        wrapped = super().__getattr__("wrapped")
        return wrapped if name == "wrapped" else getattr(wrapped, name)


def _run(model: nn.Module, folded: Folded, x: Tensor) -> Any:
    with folded:
        return model(x)


class Attacker:
    """Finds `objective.perturb(model, x, y)` with BatchNorm folded away and, if asked, in bfloat16 and compiled.

    `model` is the bare module, not its DistributedDataParallel wrapper. With `compile=None` it is compiled on a CPU
    in bfloat16, when `total_steps` attacks will repay that. The choice rests on counted operations and never on a
    clock, and nothing is kept from one attack that changes the next, so a resumed run repeats exactly.
    """

    def __init__(self, model: nn.Module, *, bfloat16: bool, compile: bool | None, total_steps: int) -> None:
        self.model, self.bfloat16, self.compile, self.total_steps = model, bfloat16, compile, total_steps
        self._surveys: dict[tuple[Any, ...], _Survey] = {}

    def perturb(self, objective: Objective, x: Tensor, y: Tensor, generator: torch.Generator | None) -> Tensor:
        """Perturbed inputs, float32 and shaped like x."""
        prepared: Callable[[Tensor], Any] | None = None

        def forward(inputs: Tensor) -> Any:
            # Not before the first call: only then is the model in the modes that the objective attacks it in.
            nonlocal prepared
            prepared = prepared or self._prepare(inputs, objective.attack_steps)
            return prepared(inputs)

        with torch.autocast(x.device.type, torch.bfloat16, enabled=self.bfloat16):
            return objective.perturb(_StandIn(self.model, forward), x, y, generator=generator)

    def _prepare(self, x: Tensor, attack_steps: int) -> Callable[[Tensor], Any]:
        survey = self._survey(x)
        folded = Folded(survey.layers)
        flops = 2 * survey.flops_per_example * len(x) * attack_steps * self.total_steps
        # The compiler holds some 90 MB, which bfloat16's smaller activations make up for.
        repays = x.device.type == "cpu" and self.bfloat16 and flops >= FLOPS_THAT_REPAY_COMPILING

        def forward(inputs: Tensor) -> Any:
            # The one clean pass of an attack is not worth a graph of its own.
            if inputs.requires_grad and (repays if self.compile is None else self.compile):
                return self._run_compiled(folded, inputs)
            return _run(self.model, folded, inputs)

        return forward

    def _run_compiled(self, folded: Folded, x: Tensor) -> Any:
        try:
            return torch.compile(_run, dynamic=False)(self.model, folded, x)
        except torch._dynamo.exc.TorchDynamoException as error:
            cause = str(getattr(error, "inner_exception", error)).strip().partition("\n")[0]
            warnings.warn(f"Training goes on without torch.compile, which failed: {cause}", IronmarginWarning, 2)
            self.compile = False
            return _run(self.model, folded, x)

    def _survey(self, x: Tensor) -> _Survey:
        modules = list(self.model.modules())
        tensors = lasting_tensors(modules)
        key = (x.shape[1:], *map(id, tensors), *(module.training for module in modules))
        if key not in self._surveys:
            sample = x[:2].detach()
            with rewinding_randomness(x.device):
                layers = find_layers(self.model, x)
                # In a pass of its own: the counter's hooks would count as readers of every layer's output.
                with torch.no_grad(), FlopCounterMode(display=False) as counter:
                    self.model(sample)
            self._surveys = {key: _Survey(layers, counter.get_total_flops() / len(sample), tensors)}
        return self._surveys[key]
