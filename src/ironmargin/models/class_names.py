"""Finding the data's classes among a trained model's outputs, by name or by WordNet ID."""

import re
from collections import defaultdict
from collections.abc import Sequence
from difflib import get_close_matches

from ironmargin.errors import InputError, require

_WORDNET_ID = re.compile(r"n\d{8}(?!\d)")


class UnmatchedClassError(InputError):
    """A class of the data is not one of the model's."""


def are_wordnet_ids(names: Sequence[str]) -> bool:
    return all(_WORDNET_ID.match(name) for name in names)


def are_placeholders(names: Sequence[str]) -> bool:
    """Whether these only count the classes, as 0, 1, … and transformers' LABEL_0, LABEL_1, … do."""
    return all(name in (str(index), f"LABEL_{index}") for index, name in enumerate(names))


def go_by_position(names: Sequence[str], labels: Sequence[str]) -> bool:
    """Whether the data or the model only numbers its classes, so that there are no names to match."""
    return (are_placeholders(names) or are_placeholders(labels)) and not set(names) <= set(labels)


def imagenet_classes(count: int) -> dict[str, str]:
    """The words for each WordNet ID of the ImageNet that has this many classes, in the usual order of outputs."""
    data = require("timm.data", "timm")
    if (subset := data.infer_imagenet_subset({"num_classes": count})) is None:
        return {}
    info = data.ImageNetInfo(subset)
    return {name: info.label_name_to_description(name) for name in info.label_names()}


def find_outputs(names: Sequence[str], labels: Sequence[str]) -> list[int]:
    """The output for each name. A label may list synonyms, as "tench, Tinca tinca" does; any of them matches."""
    exact, loose = defaultdict(set), defaultdict(set)
    for index, label in enumerate(labels):
        exact[label].add(index)
        for synonym in _synonyms(label):
            loose[synonym].add(index)
    if any(_WORDNET_ID.match(name) and name not in exact for name in names):
        for index, (wordnet_id, words) in enumerate(imagenet_classes(len(labels)).items()):
            if _words(words) & _words(labels[index]):  # so a head of that size in another order matches nothing
                exact[wordnet_id].add(index)

    outputs: dict[int, str] = {}
    for name in names:
        by_id = _WORDNET_ID.match(name)
        found = exact.get(name) or (exact.get(by_id[0]) if by_id else loose.get(_plain(name)))
        if not found:
            nearest = get_close_matches(_plain(name), loose, n=3) or list(labels[:3])
            raise UnmatchedClassError(
                f"The data has the class {name!r}, which is none of the model's {len(labels):,} (such as "
                f"{', '.join(map(repr, nearest))}). Rename it to the model's name or WordNet ID for it, list the "
                "data's names in the order of all the outputs with --classes, or fine-tune the model first."
            )
        if len(found) > 1:
            meanings = " or ".join(f"{labels[index]!r} (output {index})" for index in sorted(found))
            raise UnmatchedClassError(f"The class {name!r} could be {meanings}. Rename it to that or its WordNet ID.")
        (index,) = found
        if outputs.setdefault(index, name) != name:
            raise UnmatchedClassError(f"{outputs[index]!r} and {name!r} are both {labels[index]!r}. Merge them.")
    return list(outputs)


def _plain(name: str) -> str:
    return " ".join(re.sub(r"[_-]", " ", name).casefold().split())


def _synonyms(label: str) -> set[str]:
    return {_plain(part) for part in (label, *label.split(","))}


def _words(label: str) -> set[str]:
    return set(re.findall(r"\w+", _plain(label)))
