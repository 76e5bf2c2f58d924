"""The `training` section of a configuration."""

from os import PathLike, fspath
from typing import Any, Literal

from pydantic import Field, field_validator

from ironmargin.errors import check_choice
from ironmargin.settings import Number, Settings


class TrainingConfig(Settings):
    """The `training` section. Most settings that are unset or `auto` are chosen to suit the data and the machine.

    Attributes:
        epochs: Passes over the training data.
        batch_size: Examples in a step, over all processes.
        micro_batch_size: The most examples in one pass through the model. A smaller one saves memory.
        optimizer: `sgd` has Nesterov momentum. `muon` is Muon for hidden weights and SGD for the rest.
        lr: The peak learning rate.
        momentum: SGD's momentum, and AdamW's β₁.
        weight_decay: Weight decay, which leaves out biases and normalisation layers.
        muon_lr: Muon's own learning rate.
        muon_weight_decay: Muon's own weight decay.
        backbone_lr_scale: The learning rate of all layers but the head, relative to the head's. 0 freezes them.
        warmup: The share of the run over which the learning rate rises.
        decay: How the learning rate then falls to 0.
        clip_norm: The gradient's largest norm. 0 turns clipping off.
        average_decay: The decay of the moving average of the weights. 0 turns averaging off.
        average_batch_norm: Whether BatchNorm's running statistics are averaged too.
        augment: Any of `crop`, `shift`, `flip` and `resized-crop`, or `[]` for none.
        repeats: How often each example appears in its batch, augmented anew.
        cutmix: The chance that an image gets CutMix.
        balance: How imbalanced classes are evened out: by sampling, or by weights in the loss.
        extra_data: An `.npz` file of further training examples, with the arrays `image` and `label`.
        extra_share: The share of each batch that comes from `extra_data`.
        radius_delay: The share of the run that passes before the attack starts.
        radius_ramp: The share of the run over which the radius then grows from 0.
        overfitting_guard: Whether to add attack steps when catastrophic overfitting appears.
        awp: The size γ of adversarial weight perturbation, such as 0.005. 0 turns it off.
        awp_start: The share of the run before weight perturbation starts.
        teacher: A run whose model your own objective sees as its teacher.
        batch_norm_momentum: BatchNorm's momentum, in place of the model's own.
        sync_batch_norm: Whether BatchNorm takes its statistics over all processes. It needs GPUs.
        precision: The precision of the model's passes. Perturbations and losses are always float32.
        compile: Whether the attack's passes go through `torch.compile`.
        checkpoint_minutes: Minutes between checkpoints within an epoch.
        keep_every: Keep the weights of every nth epoch.
        tensorboard: Whether to write TensorBoard logs.
    """

    epochs: int | None = Field(default=None, ge=1)
    batch_size: int | None = Field(default=None, ge=1)
    micro_batch_size: int | None = Field(default=None, ge=1)

    optimizer: Literal["sgd", "adamw", "muon"] | None = None
    lr: Number | None = Field(default=None, gt=0)
    momentum: Number = Field(default=0.9, ge=0, lt=1)
    weight_decay: Number | None = Field(default=None, ge=0)
    muon_lr: Number = Field(default=0.02, gt=0)
    muon_weight_decay: Number = Field(default=0.05, ge=0)
    backbone_lr_scale: Number = Field(default=1.0, ge=0)
    warmup: Number = Field(default=0.1, ge=0, lt=1)
    decay: Literal["cosine", "linear"] = "cosine"
    clip_norm: Number = Field(default=1.0, ge=0)
    average_decay: Number = Field(default=0.9975, ge=0, lt=1)
    average_batch_norm: bool = True

    augment: tuple[str, ...] | None = None
    repeats: int = Field(default=1, ge=1)
    cutmix: Number = Field(default=0.0, ge=0, le=1)
    balance: Literal["auto", "none", "sampling", "weights"] = "auto"
    extra_data: str | None = None
    extra_share: Number = Field(default=0.7, gt=0, lt=1)

    radius_delay: Number = Field(default=0.0, ge=0, lt=1)
    radius_ramp: Number = Field(default=0.2, ge=0, le=1)
    overfitting_guard: bool = True
    awp: Number = Field(default=0.0, ge=0)
    awp_start: Number = Field(default=0.1, ge=0, lt=1)

    teacher: str | None = None

    batch_norm_momentum: Number | None = Field(default=None, gt=0, le=1)
    sync_batch_norm: bool = False
    precision: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    compile: bool | None = None
    checkpoint_minutes: Number = Field(default=10.0, ge=0)
    keep_every: int | None = Field(default=None, ge=1)
    tensorboard: bool = False

    @field_validator("augment", mode="before")
    @classmethod
    def _augmentation_names(cls, value: Any) -> Any:
        from ironmargin.training.augment import AUGMENTATIONS

        if isinstance(value, str):
            value = [] if value == "none" else [name.strip() for name in value.split(",")]
        for name in value if isinstance(value, list | tuple) else ():
            check_choice("augmentation", name, AUGMENTATIONS)
        return value

    @field_validator("extra_data", "teacher", mode="before")
    @classmethod
    def _path_as_text(cls, value: Any) -> Any:
        return fspath(value) if isinstance(value, PathLike) else value
