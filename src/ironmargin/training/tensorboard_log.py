"""Each epoch's figures, for TensorBoard."""

from pathlib import Path
from typing import Any

from ironmargin.errors import require
from ironmargin.training.callbacks import Callback


def tensorboard_callback(folder: Path) -> Callback:
    require("tensorboard", "tensorboard")
    from torch.utils.tensorboard import SummaryWriter

    def log(epoch: dict[str, Any]) -> None:
        # A writer for each epoch, so that no thread is left running and a kill loses nothing.
        with SummaryWriter(str(folder)) as writer:
            for name, value in epoch.items():
                if isinstance(value, float) or name == "attack_steps":
                    writer.add_scalar(name, value, epoch["step"])

    return log
