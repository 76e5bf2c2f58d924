"""Cells of text to categories."""

from collections import Counter
from collections.abc import Collection

import numpy as np

from ironmargin.data.labels import in_order, listed, tidy
from ironmargin.data.source import Request
from ironmargin.data.tables.cells import Cells
from ironmargin.data.tables.checks import WHOLE, bare
from ironmargin.data.tables.numbers import MISSING, is_number

_MISSING_WORDS = MISSING - {"-"}  # beside "+", it is a category


def read_categories(
    cells: Cells, name: str, known: Collection[str], request: Request, *, verbatim: bool
) -> tuple[np.ndarray, list[str]]:
    """Each cell's index among the column's categories, or NaN where it is missing; and those categories.

    Spellings of one word are joined under the `known` one, or else the commonest. Text is taken `verbatim` if the
    user has called the column a category, so that "NA" can be a region, and "a" differ from "A".
    """
    counts, known = Counter(cells.columns[name]), dict.fromkeys(known)
    words = {cell: tidy(cell) for cell, _ in counts.most_common()}
    markers = _MISSING_WORDS if "+" in counts or "+" in known else MISSING
    filled = [word for word in words.values() if word.lower() not in MISSING]
    if verbatim and not all(map(is_number, filled)):
        markers = frozenset({""})
    are_whole = all(map(WHOLE.fullmatch, filled))  # codes become 1.0 once they have passed through floats

    spelling, respelt = {bare(word): word for word in known}, {}
    for cell, word in list(words.items()):
        if word in known:
            continue
        if word.lower() in markers:
            del words[cell]
        elif are_whole:
            words[cell] = WHOLE.sub(r"\1", word)
        elif not verbatim and (usual := spelling.setdefault(bare(word), word)) != word:
            words[cell] = respelt[word] = usual
    if respelt:
        cure = "" if known else f" To keep them apart, pass --kind {f'{name}=category'!r}."
        request.warn(
            f"In the column {name!r} of {cells.name}, {listed(respelt, 3)} is read as {listed(respelt.values(), 3)}."
            + cure
        )
    categories = in_order(words.values())
    position = {word: index for index, word in enumerate(categories)}
    codes = {cell: position[words[cell]] if cell in words else np.nan for cell in counts}
    return np.fromiter(map(codes.__getitem__, cells.columns[name]), np.float32), categories
