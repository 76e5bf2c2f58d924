"""Dynamic loss scaling (Micikevicius et al. 2018), without which small gradients round to zero in float16.

torch's GradScaler judges each optimiser apart, and waits for the device unless every one of them is fused.
"""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

FIRST_SCALE = 2.0**12
LEAST_SCALE = 2.0**-4  # a gradient that is not finite even here has diverged
STEPS_BEFORE_DOUBLING = 1000


class LossScale:
    """What the loss is multiplied by. It halves when a gradient overflows, and doubles when none has for a while."""

    def __init__(self, device: torch.device) -> None:
        self.value = torch.full((), FIRST_SCALE, device=device)
        self._calm_steps = torch.zeros((), device=device)

    def unscale(self, gradients: list[Tensor]) -> Tensor:
        """Bring the gradients to their true size, and adapt. Gives 1 if the step is to be skipped, and otherwise 0.

        The gradients of a skipped step are zero.
        """
        skipped = ~nn.utils.get_total_norm(gradients).isfinite() & (self.value > LEAST_SCALE)
        torch._foreach_div_(gradients, self.value)
        for gradient in gradients:
            gradient.masked_fill_(skipped, 0)
        self._calm_steps.add_(1).masked_fill_(skipped, 0)
        doubles = self._calm_steps >= STEPS_BEFORE_DOUBLING
        self._calm_steps.masked_fill_(doubles, 0)
        self.value.mul_(1 + doubles - skipped / 2)
        return skipped.float()

    def state_dict(self) -> dict[str, Tensor]:
        return {"value": self.value, "calm_steps": self._calm_steps}

    def load_state_dict(self, tensors: Mapping[str, Tensor]) -> None:
        """A run that was in another precision so far has nothing to load."""
        for name, value in tensors.items():
            self.state_dict()[name].copy_(value)
