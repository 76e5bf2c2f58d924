"""The `training` section of a configuration."""

from os import PathLike, fspath
from typing import Any, Literal

from pydantic import Field, field_validator

from ironmargin.errors import check_choice
from ironmargin.settings import Number, Settings


class TrainingConfig(Settings):
    """docs/configuration.md describes each key. None and "auto" are chosen to suit the data and the machine."""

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

    radius_ramp: Number = Field(default=0.2, ge=0, le=1)
    overfitting_guard: bool = True
    awp: Number = Field(default=0.0, ge=0)
    awp_start: Number = Field(default=0.1, ge=0, lt=1)

    teacher: str | None = None

    batch_norm_momentum: Number | None = Field(default=None, gt=0, le=1)
    sync_batch_norm: bool = False
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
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
