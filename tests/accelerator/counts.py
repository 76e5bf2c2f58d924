"""Print what a step of `cifar10-quick` launches and waits for: python -m tests.accelerator.counts

With another version's `src` first on PYTHONPATH, it counts that version in the same way.
"""

import tempfile
from pathlib import Path
from unittest import mock

import torch

import ironmargin as im
from ironmargin.training.step import Stepper
from tests.accelerator.simulator import DEVICE, simulated

SMALL = {"training.batch_size": 4, "validation.examples": 0, "evaluation.split": "none", "device": str(DEVICE)}
# The released recipe, as far as it bears on a step.
QUICK = {
    "model": "rescnn",
    "threat.eps": "8/255",
    "objective": {
        "name": "adv-comp-sum",
        "tau": 0.4,
        "rho": 1,
        "nu": 0.9,
        "attack_steps": 2,
        "attack_maximises": "guided",
    },
    "training.optimizer": "muon",
    "training.augment": "shift,shift,flip",
}


class _CountedError(Exception):
    pass


def count_a_step(simulator, settings, side=32):
    """The operators and waits of the fourth step and its batch, by when all that is done once has been done."""
    take_step = Stepper.__call__

    def counted(self, step, *arguments):
        figures = take_step(self, step, *arguments)
        if step == 3:
            raise _CountedError(simulator.operators.total(), simulator.waits.copy())
        simulator.reset()
        return figures

    data = torch.randint(256, (40, 3, side, side), dtype=torch.uint8), torch.arange(40) % 10
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(Stepper, "__call__", counted):
        try:
            im.train(settings | SMALL, data=data, out=Path(folder, "run"), progress=False)
        except _CountedError as counts:
            return counts.args
    raise AssertionError("The run was over before its fourth step.")


if __name__ == "__main__":
    start = torch.optim.SGD.__init__
    # Version 0.1.0 fuses SGD on CUDA, but not on a device that it does not know.
    torch.optim.SGD.__init__ = lambda *given, **options: start(*given, **options | {"fused": True})
    for precision in ("float32", "bfloat16"):
        with simulated() as simulator:
            operators, waits = count_a_step(simulator, QUICK | {"training.precision": precision})
        print(f"{precision}: {operators} operators, {waits.total()} waits")
