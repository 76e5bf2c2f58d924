"""Telling folders that only hold images, such as train_images, from folders that name a class."""

import os
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from ironmargin.data.images import SUFFIXES
from ironmargin.data.kinds.names import SPLITS, in_name_order, visible_files, words

# No class is called one of these. "train" and "valid" can be classes, beside "bus" and "invalid".
_NEVER_A_CLASS = {"training", "val", "validation", "test", "testing", "images", "img", "imgs", "jpegimages"}
_CONTAINER_WORDS = {*SPLITS, *_NEVER_A_CLASS, "data", "dataset", "set", "batch", "fold", "part", "masks", "annotations"}
_CONTAINER_WORDS |= {"jpg", "jpeg", "png", "pred", "image", "unlabeled", "unlabelled"}


def containers_among(names: Iterable[str]) -> set[str]:
    """The names, of sibling folders, that are no classes: `images`, or `cars_train` beside `cars_test`.

    `cat_images` beside `dog_images` are classes, since they differ in more than such words.
    """
    found, alike = set(), defaultdict(list)
    for name in names:
        own = tuple(word for word in words(name) if word not in _CONTAINER_WORDS)
        own += tuple(character for character in name if character.isalpha() and not character.isascii())
        if _CONTAINER_WORDS.intersection(words(name)):
            alike[own].append(name)
        if not own and _NEVER_A_CLASS.intersection(words(name)):
            found.add(name)
    return found.union(*(group for group in alike.values() if len(group) > 1))


def is_container(name: str) -> bool:
    """Whether a folder's name is made only of words such as train, images and data."""
    return bool(words(name)) and _CONTAINER_WORDS.issuperset(words(name))


def unwrapped(path: Path) -> Path:
    """The folder inside those that only wrap it, as in pets/images/cat or train/train/cat."""
    while True:
        filled = [folder for folder in subfolders(path) if holds_images(folder)]
        if len(filled) != 1 or not subfolders(inner := filled[0]) or inner.resolve() == path.resolve():
            return path
        is_split = inner.name.lower() in SPLITS
        if inner.name != path.name and (is_split or not is_container(inner.name)):
            return path
        path = inner


def subfolders(path: Path) -> list[Path]:
    return [path / name for name in in_name_order(entry.name for entry in os.scandir(path) if entry.is_dir())]


def is_image(file: Path) -> bool:
    return file.suffix.lower() in SUFFIXES


def holds_images(path: Path) -> bool:
    return any(is_image(file) for file in visible_files(path))
