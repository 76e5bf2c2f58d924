"""Whether a difference between two objectives is more than chance."""

import base64
import math
import zlib
from collections.abc import Sequence

import numpy as np
from scipy.special import ndtri, stdtrit


def pack(flags: Sequence[bool]) -> str:
    return base64.b64encode(np.packbits(np.asarray(flags, bool)).tobytes()).decode()


def unpack(text: str, count: int) -> np.ndarray:
    return np.unpackbits(np.frombuffer(base64.b64decode(text), np.uint8), count=count).astype(float)


def pack_labels(labels: Sequence[int]) -> str:
    return base64.b64encode(zlib.compress(np.asarray(labels, "<u4").tobytes())).decode()


def class_weights(text: str, count: int) -> np.ndarray:
    """For packed labels, each example's weight when classes count equally. The weights average 1."""
    labels = np.frombuffer(zlib.decompressobj().decompress(base64.b64decode(text), 4 * count), "<u4")
    _, classes, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    return count / (len(sizes) * sizes[classes])


def paired_gap(ours: np.ndarray, theirs: np.ndarray) -> tuple[float, float | None]:
    """The mean difference of two arrays of verdicts, [seeds, examples], and half of its 95% interval.

    That half is √(t² · s²/n + z² · v/N): s² is the variance over the n seeds of the difference in accuracy, v the
    variance over the N examples of the difference averaged over seeds, t Student's quantile for n − 1 degrees of
    freedom and z the normal one. Each part has its own quantile, so that seeds that happen to agree cannot make a gap
    out of a few examples. One seed says nothing of s², and gives None.
    """
    differences = ours - theirs
    seeds, examples = differences.shape
    if min(seeds, examples) < 2:
        return float(differences.mean()), None
    by_seed = stdtrit(seeds - 1, 0.975) ** 2 * differences.mean(1).var(ddof=1) / seeds
    by_example = ndtri(0.975) ** 2 * differences.mean(0).var(ddof=1) / examples
    return float(differences.mean()), math.sqrt(by_seed + by_example)
