"""A table: one CSV, TSV or Parquet file, or a folder with one for each split."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from ironmargin.data.kinds.names import files_by_split, files_ending, only_file
from ironmargin.data.kinds.python import array_part
from ironmargin.data.labels import listed
from ironmargin.data.source import Array, Part, Request, Source
from ironmargin.data.tables import checks, parquet_cells, text_cells
from ironmargin.data.tables.cells import USUAL_LABELS, Cells, choose_label, find_columns
from ironmargin.data.tables.numbers import read_numbers
from ironmargin.errors import InputError

SUFFIXES = (".csv", ".tsv", ".tab", ".txt", ".data")


def find(path: Path) -> list[Path]:
    # Excel saves "Unicode text" as .txt, but in a folder that is more likely a README.
    return files_ending(path, SUFFIXES[:3] if path.is_dir() else SUFFIXES)


def read(path: Path, files: list[Path], request: Request) -> Source:
    groups = files_by_split(path, files, request)
    return from_files(path, {split: [only_file(path, group)] for split, group in groups.items()}, request)


def from_files(path: Path, groups: Mapping[str, list[Path]], request: Request) -> Source:
    label = request.config.label or request.recorded.get("label")
    columns = request.recorded.get("columns")
    notation = request.recorded.get("notation", {})
    parts: dict[str, Part] = {}
    classes: set[str] = set()
    width = None
    for split in sorted(groups, key=lambda split: split != "train"):
        cells = _cells(groups[split], [label] if label else list(USUAL_LABELS), request)
        width = width or cells.width
        if split == "test" and parts and (label not in cells.columns or (cells.width or 0) < (width or 0)):
            request.note(f"Left out {cells.name}, which has no column {label!r}.")
            continue
        label = choose_label(cells.name, list(cells.columns), label, request)
        columns = columns or _features(cells, label, request)
        _check_columns(cells, columns, [label], request)
        labels = checks.read_labels(cells, label, request, classes)
        classes.update(np.unique(labels).tolist())
        values, written = read_numbers(cells, columns, request, notation)
        notation = notation or written
        checks.check_last_row(cells, values, labels)
        if split in ("train", "all") and request.for_training:
            checks.warn_of_identifiers(cells, columns, values, request)
            checks.warn_of_rare_classes(cells, label, labels, request)
        parts[split] = replace(array_part(cells.name, _matrix(values), labels), origin=cells.origin)
    return Source(str(path), parts, columns=columns, label=label, notation=notation, width=width)


def unlabelled(file: Path, request: Request) -> tuple[list[str], Array]:
    columns = request.recorded["columns"]
    if file.suffix.lower() not in (*SUFFIXES, ".parquet"):
        raise InputError(
            f"The model was trained on a table, so it cannot read {file}. Give a CSV file with its columns."
        )
    cells = _cells([file], columns, request)
    _check_columns(cells, columns, [], request)
    values = read_numbers(cells, columns, request, request.recorded.get("notation", {}))[0]
    return [f"{file}:{row}" for row in cells.rows], Array.of(cells.name, _matrix(values))


def _matrix(columns: list[np.ndarray]) -> np.ndarray:
    return np.stack(columns, axis=1, dtype=np.float32)


def _cells(files: list[Path], expected: list[str], request: Request) -> Cells:
    if files[0].suffix.lower() == ".parquet":
        return parquet_cells.read(files, request.config.drop)
    # A run that was trained without a header reads later tables so too.
    header = "width" not in request.recorded if request.config.header is None else request.config.header
    return text_cells.read(files[0], expected, request, header=header)


def _features(cells: Cells, label: str, request: Request) -> list[str]:
    dropped = find_columns(cells.name, list(cells.columns), request.config.drop, "--drop")
    if not (columns := [name for name in cells.columns if name != label and name not in dropped]):
        raise InputError(f"{cells.name} has no column to learn from beside the label {label!r}.")
    return columns


def _check_columns(cells: Cells, columns: list[str], also: list[str], request: Request) -> None:
    if missing := [name for name in columns if name not in cells.columns]:
        raise InputError(
            f"{cells.name} lacks the column {listed(missing)}, which the model takes. It has {listed(cells.columns)}."
        )
    used = {*columns, *also}
    if unused := [name for name in cells.columns if name not in used]:
        request.note(f"These columns are not used: {listed(unused)}.")
