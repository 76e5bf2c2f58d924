"""The training loop: steps, validation, checkpoints, and stopping safely."""

import math
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ironmargin.errors import DivergenceError, InputError, IronmarginWarning
from ironmargin.runtime import console
from ironmargin.runtime.guards import attacking, rewinding_randomness
from ironmargin.runtime.signals import deferred_signals, stop_for
from ironmargin.runtime.world import World
from ironmargin.storage.directory import RunDirectory
from ironmargin.storage.files import write_tensors
from ironmargin.training import epochs
from ironmargin.training.averaging import learned_tensors
from ironmargin.training.batches import Batches
from ironmargin.training.callbacks import Callback, takes_model
from ironmargin.training.checkpoint import TrainingProgress, load_checkpoint, save_checkpoint
from ironmargin.training.step import FIGURES, Stepper

# Reading the sums back makes the host wait for an accelerator, so there it happens only this often.
_ACCELERATOR_STEPS_BETWEEN_READS = 16


@dataclass
class Loop:
    """`restore` from the directory's checkpoint, if it has one, and then `run` to the last step."""

    stepper: Stepper
    batches: Batches
    directory: RunDirectory
    world: World
    resume_command: str
    validate: Callable[[nn.Module], epochs.Validation] | None = None
    validate_every: int = 1
    callbacks: Sequence[Callback] = ()
    show_progress: bool = True
    progress: TrainingProgress = field(default_factory=TrainingProgress)

    def __post_init__(self) -> None:
        self._schedule, self._model = self.stepper.schedule, self.stepper.placed.model
        self._epochs = self._schedule.total_steps // self.batches.steps_per_epoch
        self._speaks = self.show_progress and self.world.is_writer
        self._saved_at = time.monotonic()
        self._saved_step = 0
        self._collapsed = False

    def restore(self) -> None:
        """Take up whatever state the directory has. This writes nothing."""
        directory = self.directory
        if self.world.on_writer(directory.checkpoint.exists):
            self.progress = load_checkpoint(directory.checkpoint, self.stepper)
            self._saved_step = self.progress.step
        elif self.world.on_writer(directory.last.exists):
            self.progress = TrainingProgress(self._schedule.total_steps, directory.read_metrics())
            if len(self.progress.history) < self._epochs:
                raise InputError(
                    f"{directory.path} is unfinished, and its checkpoint {directory.checkpoint} is gone. Restore "
                    "that, or start a new run from this one's weights with --weights."
                )

    def run(self) -> None:
        total, steps_per_epoch = self._schedule.total_steps, self.batches.steps_per_epoch
        with deferred_signals() as received, rewinding_randomness(self.world.device):
            if self.progress.step:
                self.world.on_writer(lambda: self.directory.write_metrics(self.progress.history))
                self._say(f"Resuming after step {self.progress.step:,} of {total:,}.")
            else:
                self._save()  # whatever would stop a save shows now, and not hours later
            with console.progress("Training", total, self._speaks, completed=self.progress.step) as bar:
                while (number := len(self.progress.history) + 1) <= self._epochs:
                    bar.describe(f"Epoch {number}/{self._epochs}")
                    if left_in_epoch := number * steps_per_epoch - self.progress.step:
                        bar.advance(self._advance(left_in_epoch, received))
                    else:
                        self._end_epoch(number)
                    self._save_if_due(received)

    def _advance(self, left_in_epoch: int, received: list[int]) -> int:
        """Take steps until the figures are next read or a signal is `received`, and return how many were taken."""
        progress, began = self.progress, time.monotonic()
        most = min(left_in_epoch, 1 if self.world.device.type == "cpu" else _ACCELERATOR_STEPS_BETWEEN_READS)
        figures: list[torch.Tensor] = []
        for step in range(progress.step, progress.step + most):
            # torchrun kills 30 seconds after its SIGTERM. Asking the other processes does not involve the device.
            if figures and self.world.any(bool(received))[0]:
                break
            objective = self._schedule.objective_at(step, progress.history)
            figures.append(self.stepper(step, self.batches.at(step), objective))
        progress.step += len(figures)
        sums = self.world.sum(torch.stack(figures).sum(0)).tolist()
        if not all(map(math.isfinite, sums)):
            raise self._divergence()
        for name, value in zip(FIGURES, sums, strict=True):
            progress.sums[name] += value
        progress.seconds += time.monotonic() - began
        return len(figures)

    def _save_if_due(self, received: list[int]) -> None:
        overdue = time.monotonic() - self._saved_at >= 60 * self._schedule.config.checkpoint_minutes
        overdue, stopping = self.world.any(overdue, bool(received))
        if (overdue or stopping) and self._saved_step < self.progress.step:
            self._save()
        if stopping:
            if self.world.is_writer:
                console.say(
                    f"Stopped and saved after step {self.progress.step:,}. Continue with: {self.resume_command}"
                )
            raise stop_for(received)

    def _end_epoch(self, number: int) -> None:
        progress = self.progress
        objective = self._schedule.objective_at(progress.step - 1, progress.history)
        epoch: dict[str, Any] = {
            "epoch": number,
            "step": progress.step,
            "lr": self._schedule.rate_factor(progress.step - 1) * (self._schedule.config.lr or 0),
            **epochs.training_figures(progress.sums, self.batches.steps_per_epoch, objective),
            "seconds": progress.seconds,
            "precision": self.stepper.placed.precision,
            "best": self.validate is None,
        }
        due = number % self.validate_every == 0 or number == self._epochs
        # Weights that have met no attack must not become the best ones.
        if due and self.validate is not None and not self._schedule.is_delayed(progress.step - 1):
            self._save()  # validation can outlast the notice that a scheduler gives, or run out of memory
            with self._final_weights():
                validation = self.validate(self._model)
                epoch |= validation.figures
                if progress.best_rank is None or validation.rank >= progress.best_rank:
                    epoch["best"], progress.best_rank = True, validation.rank
                    self._write_weights(self.directory.best)
            self._notice_collapse(validation.collapsed)

        if (every := self._schedule.config.keep_every) and number % every == 0:
            with self._final_weights():
                self._write_weights(self.directory.weights_of(number))

        history = [*progress.history, epoch]
        epoch["next_attack_steps"] = self._schedule.next_attack_steps(history)
        self.progress = TrainingProgress(progress.step, history, progress.best_rank)
        self._save()
        if due:
            self._say(epochs.describe_epoch(epoch, self._epochs))
        if epoch["next_attack_steps"] > epoch["attack_steps"] > 0:
            self._warn(epochs.describe_overfitting(epoch, self._epochs))
        for callback in self.callbacks:
            if takes_model(callback):
                with self._final_weights(), attacking(self._model):  # in eval mode, and handed back as it came
                    if self.world.is_writer:
                        callback(dict(epoch), self._model)
            elif self.world.is_writer:
                callback(dict(epoch))

    def _write_weights(self, path: Path) -> None:
        self.world.on_writer(lambda: write_tensors(path, self._model.state_dict()))

    @contextmanager
    def _final_weights(self) -> Iterator[None]:
        """The weights that a user gets: averaged, and with the same buffers in every process."""
        with self.stepper.average.applied():
            self.world.share_buffers(self._model)
            yield

    def _save(self) -> None:
        # The checkpoint is the commit. What goes before it is written again on the way back to this step, and what
        # goes after it is written again on resuming.
        progress, directory = self.progress, self.directory
        if progress.step:
            self._check_weights()
            with self._final_weights():
                self._write_weights(directory.last)
                if progress.best_rank is None:
                    self._write_weights(directory.best)
        self.world.on_writer(lambda: save_checkpoint(directory.checkpoint, self.stepper, progress))
        self.world.on_writer(lambda: directory.write_metrics(progress.history))
        self._saved_at, self._saved_step = time.monotonic(), progress.step

    def _check_weights(self) -> None:
        finite = torch.stack([tensor.isfinite().all() for tensor in learned_tensors(self._model).values()]).all()
        if self.world.any(not finite)[0]:
            raise self._divergence()

    def _divergence(self) -> DivergenceError:
        config, objective = self._schedule.config, self._schedule.objective
        cures, afresh = [f"training.lr={(config.lr or 0) / 4:g}"], []
        if config.optimizer == "muon":
            cures.append(f"training.muon_lr={config.muon_lr / 4:g}")
        if not 0 < config.clip_norm <= 1:
            cures.append("training.clip_norm=1")
        if self.stepper.placed.precision == "float16":
            cures.append("training.precision=float32")
        if getattr(objective, "scores", None) == "logits":
            afresh.append("objective.scores=softmax")
        if config.warmup < 0.1:
            afresh.append("training.warmup=0.1")
        return DivergenceError(
            f"Training diverged: the loss or a weight was not finite by step {self.progress.step:,}. The checkpoint of "
            f"step {self._saved_step:,} is kept. Continue from it with: {self.resume_command}\n"
            + f"To be gentler, add {' '.join(f'--set {cure}' for cure in cures)}"
            + (f"\nOr start a new run with {' and '.join(afresh)}." if afresh else "")
        )

    def _notice_collapse(self, collapsed: bool) -> None:
        # One class for everything is an ordinary place to start from.
        collapsed &= self._schedule.is_past(self._schedule.config.warmup, self.progress.step - 1)
        if collapsed and not self._collapsed:
            self._warn(epochs.COLLAPSE_WARNING)
        self._collapsed = collapsed

    def _say(self, text: str) -> None:
        if self._speaks:
            console.say(text)

    def _warn(self, text: str) -> None:
        if self.world.is_writer:
            warnings.warn(text, IronmarginWarning, stacklevel=2)
