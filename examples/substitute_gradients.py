"""An attack with substitute gradients (BPDA; Athalye et al. 2018), for a model that rounds its inputs.

ironmargin evaluate MODEL --attack examples/substitute_gradients.py:straight_through
"""

import torch
from torch.overrides import TorchFunctionMode

import ironmargin as im


class StraightThrough(TorchFunctionMode):
    """Within this mode, rounding keeps its value and passes the gradient on as if it were not there."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func in (torch.round, torch.Tensor.round):
            return result.detach() + (args[0] - args[0].detach())
        return result


def straight_through(model, x, y, threat):
    def substitute(x):
        with StraightThrough():
            return model(x)

    return im.attacks.apgd(substitute, x, y, threat, loss="margin", targets=9, steps=20)
