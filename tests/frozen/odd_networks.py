"""Legal networks whose answers would change if their feature maps' layout did, or if a layer were folded away."""

import random

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

SHAPE, CLASSES, WIDTH = (3, 6, 6), 3, 4


def written(view):
    def step(block, h):
        view(h)[..., ::2] = 0
        return h

    return step


def read_after_a_write(block, h):
    flat = h.flatten(1)
    h.mul_(2)
    return flat.view(h.shape) + h


def through_data(block, h):
    h = h.sigmoid()  # whose gradient reads its output
    h.data.flatten(1)[:, ::3] = 0.5
    return h


def through_numpy(block, h):
    h.detach().numpy().reshape(len(h), -1)[:, ::2] = 0
    return h


def hooked_gradient(block, h):
    if h.requires_grad:
        h.register_hook(every_other)
    return h + block.conv(h)


def every_other(gradient):
    gradient = gradient.clone()
    gradient.flatten(1)[:, ::2] = 0
    return gradient


class MaskedGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, is_copied):
        return 2 * x if is_copied else x

    @staticmethod
    def backward(ctx, gradient):
        return every_other(gradient), None


def pruned_weight(block, h):
    weight = block.conv.weight * 1
    weight.flatten(1)[:, ::2] = 0
    return functional.conv2d(h, weight, padding=1)


def caught(block, h):
    try:
        return h.view(len(h), -1).flip(1).view(h.shape)
    except RuntimeError:
        return h


def kept(block, h):
    block.notes["map"] = h
    block.notes["map"].reshape(len(h), -1)[:, 1::2] *= 3
    return h


def own_backward_of_a_weight(block, h):
    return functional.conv2d(h, MaskedGradient.apply(block.conv.weight, True), padding=1)


STEPS = {
    "write through a view": written(lambda h: h.view(len(h), -1)),
    "write through flatten": written(lambda h: torch.flatten(h, 1)),
    "write through reshape": written(lambda h: h.reshape(len(h), -1)),
    "write through ravel": written(lambda h: h.ravel()),
    "write through contiguous": written(lambda h: h.contiguous()),
    "write through a slice": written(lambda h: h[:, :2].flatten(1)),
    "write to a permuted copy": written(lambda h: h.permute(0, 2, 3, 1).flatten(1)),
    "write to a channels-last copy": written(lambda h: h.contiguous(memory_format=torch.channels_last)),
    "write through strides": written(lambda h: h.as_strided((h.numel(),), (1,))),
    "read after a write": read_after_a_write,
    "write through data": through_data,
    "write through NumPy": through_numpy,
    "write to a kept map": kept,
    "write to a weight": pruned_weight,
    "branch on the layout": lambda block, h: h if h.is_contiguous() else -h,
    "caught error": caught,
    "hooked gradient": hooked_gradient,
    "own backward": lambda block, h: MaskedGradient.apply(h, True),
    "own backward alone": lambda block, h: MaskedGradient.apply(h, False).tanh(),
    "own backward of a weight": own_backward_of_a_weight,
    "dropout": lambda block, h: functional.dropout(h, 0.3, block.training),
    "noise": lambda block, h: h + torch.randn_like(h) if block.training else h,
    "checkpointed": lambda block, h: checkpoint(
        lambda h: STEPS["write through flatten"](block, block.conv(h)).tanh(), h, use_reentrant=False
    ),
    "shared layers": lambda block, h: block.norm(block.conv(h.tanh())) + h,
    "in place": lambda block, h: functional.relu(h, inplace=True) * 1,
    "write after a GELU": lambda block, h: STEPS["write through flatten"](block, functional.gelu(h)),
    "squeezed and excited": lambda block, h: h * h.mean((2, 3), keepdim=True).sigmoid(),
}

# When a block takes its step. The first four hide it from a trial on a few examples, or in eval mode.
OCCASIONS = {
    "in training": lambda block, h: block.training,
    "later": lambda block, h: block.notes["passes"] > 1,
    "at random": lambda block, h: block.training and block.notes["dice"].random() < 0.5,
    "in large batches": lambda block, h: len(h) > 8,
    "always": lambda block, h: True,
}


class Block(nn.Module):
    def __init__(self, inputs, step, occasion, *, in_a_hook=False):
        super().__init__()
        self.first, self.conv = nn.Conv2d(inputs, WIDTH, 3, padding=1), nn.Conv2d(WIDTH, WIDTH, 3, padding=1)
        self.norm, self.step, self.occasion, self.in_a_hook = nn.BatchNorm2d(WIDTH), step, occasion, in_a_hook
        self.notes = {"passes": 0, "dice": random.Random(0)}
        if in_a_hook:
            self.norm.register_forward_hook(self.hook)

    def hook(self, module, inputs, h):
        return None if self.notes.get("is busy") else self.maybe_step(h)

    def maybe_step(self, h):
        self.notes["is busy"] = True
        try:
            return STEPS[self.step](self, h) if OCCASIONS[self.occasion](self, h) else h
        finally:
            self.notes["is busy"] = False
            self.notes.pop("map", None)

    def forward(self, x):
        self.notes["passes"] += self.training and len(x) > 8
        h = self.norm(self.first(x))
        return (h if self.in_a_hook else self.maybe_step(h)).tanh()

    def extra_repr(self):
        return f"{self.step}, {self.occasion}, in_a_hook={self.in_a_hook}"


def network(*blocks):
    """Each block is (step, occasion, in_a_hook). The same blocks give the same weights."""
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        body = [Block(WIDTH if i else SHAPE[0], *each[:2], in_a_hook=each[2]) for i, each in enumerate(blocks)]
        return nn.Sequential(*body, nn.Conv2d(WIDTH, WIDTH, 3), nn.Flatten(), nn.Linear(WIDTH * 16, CLASSES))


def drawn(seed):
    dice = random.Random(seed)
    return [(dice.choice([*STEPS]), dice.choice([*OCCASIONS]), dice.random() < 0.3) for _ in range(dice.randint(1, 3))]
