"""The `data` section of a configuration."""

import codecs
import os
import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, ValidationInfo, field_validator

from ironmargin.data.limits import MAX_IMAGE_SIZE
from ironmargin.settings import Number, Settings

PYTHON_DATA = "python"  # the source that a run records for data given in Python
OF_ONE_FILE = ("encoding", "decimal", "layout", "header", "fill_missing")  # these say nothing of other files
KINDS = ("number", "whole", "category")

Side = Annotated[int, Field(ge=1, le=2 * MAX_IMAGE_SIZE)]


class DataConfig(Settings):
    """Where the examples are and how to read them.

    Attributes:
        source: A data set's name, or an image folder, Parquet, `.npz`, IDX or CSV file.
        label: The column of a table that holds the class.
        label_file: Tables that give the class of each image.
        classes: The class names, in the order of the model's outputs.
        test_fraction: The share of the examples that is set aside when the data has no test split.
        split_seed: The seed of that split and of the held-out examples.
        stream: Whether to read examples from disk as they are needed. Unset, this depends on the data's size.
        image_size: The side of the square image that the model is given.
        resize: The size before the crop: the shorter side, both sides as in `224x224`, or `fit`.
        interpolation: How images are resampled when they are resized.
        resize_as: Whose rounding of the crop and the pixels to follow.
        channels: 1 for grey images and 3 for colour. Unset, this is read from the images.
        layout: The order of an array's axes. Unset, this is read from its shape.
        drop: Columns of a table to leave out, such as an ID.
        immutable: Columns of a table that the attacker cannot change.
        kinds: Corrections to how columns are read, each as `COLUMN=number`, `COLUMN=whole` or `COLUMN=category`.
        fill_missing: Whether a trained model gets the median for a missing number of which it cannot be told. Unset,
            it does for predictions, and a measurement is refused.
        header: Whether a table's first row names its columns.
        encoding: A table's text encoding, if the one that is shown is wrong.
        decimal: A table's decimal mark. Unset, this is read from the cells.
    """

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
    kinds: tuple[str, ...] = ()
    fill_missing: bool | None = None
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

    @field_validator("kinds", mode="before")
    @classmethod
    def _as_kinds(cls, value: Any) -> Any:
        if isinstance(value, Mapping):
            value = [f"{column}={kind}" for column, kind in value.items()]
        entries = [value] if isinstance(value, str) else value
        for entry in entries if isinstance(entries, list | tuple) else ():
            column, _, kind = str(entry).rpartition("=")
            if not column or kind not in KINDS:
                raise ValueError(f"{entry!r} must be COLUMN=KIND, where KIND is one of {', '.join(KINDS)}")
        return entries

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
