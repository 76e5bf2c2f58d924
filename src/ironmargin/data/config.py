"""The `data` section of a configuration."""

import codecs
import os
import re
from collections import Counter
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, ValidationInfo, field_validator

from ironmargin.data.limits import MAX_IMAGE_SIZE
from ironmargin.settings import Number, Settings

PYTHON_DATA = "python"  # the source that a run records for data given in Python
OF_ONE_FILE = ("encoding", "decimal", "layout", "header")  # how a file is written, which says nothing of other files

Side = Annotated[int, Field(ge=1, le=2 * MAX_IMAGE_SIZE)]


class DataConfig(Settings):
    """Where the examples are and how to read them. docs/data.md describes each key."""

    source: str = "digits"
    label: str | None = None
    label_file: tuple[str, ...] = ()
    classes: tuple[str, ...] | None = None
    test_fraction: Number = Field(default=0.2, gt=0, lt=1)
    split_seed: int = Field(default=0, ge=0, lt=2**32)
    stream: bool | None = None

    image_size: int | None = Field(default=None, ge=1, le=MAX_IMAGE_SIZE)
    resize: Literal["fit"] | Side | tuple[Side, Side] | None = None
    interpolation: Literal["nearest", "bilinear", "bicubic", "lanczos"] | None = None
    resize_as: Literal["torchvision", "transformers"] | None = None
    channels: Literal[1, 3] | None = None
    layout: Literal["channels-first", "channels-last", "plain"] | None = None

    drop: tuple[str, ...] = ()
    immutable: tuple[str, ...] = ()
    header: bool | None = None
    encoding: str | None = None
    decimal: Literal["point", "comma"] | None = None

    @field_validator("source", "label", mode="before")
    @classmethod
    def _as_text(cls, value: Any) -> Any:
        # YAML reads a column called 2024 as a number.
        return str(value) if isinstance(value, int | os.PathLike) else value

    @field_validator("classes", "drop", "immutable", "label_file", mode="before")
    @classmethod
    def _as_names(cls, value: Any, field: ValidationInfo) -> Any:
        if isinstance(value, str | int | os.PathLike):
            value = _class_names(str(value)) if field.field_name == "classes" else [value]
        return tuple(str(name).strip() for name in value) if isinstance(value, list | tuple) else value

    @field_validator("resize", mode="before")
    @classmethod
    def _as_sides(cls, value: Any) -> Any:
        if not isinstance(value, str) or value == "fit":
            return value
        if not (sides := re.fullmatch(r"(\d+)(?:[x×,](\d+))?", value)):
            raise ValueError("give the shorter side, such as 256; a height and width, such as 224x224; or fit")
        return (int(sides[1]), int(sides[2])) if sides[2] else int(sides[1])

    @field_validator("label_file")
    @classmethod
    def _from_anywhere(cls, files: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(str(Path(file).expanduser().resolve()) for file in files)

    @field_validator("classes")
    @classmethod
    def _are_distinct(cls, names: tuple[str, ...] | None) -> tuple[str, ...] | None:
        if repeated := [name for name, count in Counter(names).items() if count > 1]:
            raise ValueError(f"{repeated[0]!r} is listed more than once")
        if names is not None and (len(names) < 2 or not all(names)):
            raise ValueError("give two or more names with commas between them, or a file of one name a line")
        return names

    @field_validator("encoding")
    @classmethod
    def _is_a_codec(cls, value: str | None) -> str | None:
        try:
            return value and codecs.lookup(value).name
        except LookupError:
            raise ValueError(f"{value!r} is not an encoding; try utf-8, utf-16 or windows-1252") from None


def _class_names(text: str) -> list[str]:
    """A file is read here, so that a run's configuration holds the names and not a path."""
    if "," in text or not Path(text).is_file():
        return text.split(",")
    try:
        lines = Path(text).read_text(encoding="utf-8-sig").splitlines()
    except UnicodeError:
        raise ValueError(f"{text} is not UTF-8 text. Save it as UTF-8") from None
    return [line for line in lines if line.strip()]
