"""Putting a checkpoint's tensors into a network: all of them, or none."""

from collections.abc import Callable, Collection, Iterable
from itertools import takewhile

from torch import Tensor, nn

from ironmargin.errors import InputError
from ironmargin.models.checkpoints import Weights, bare_key
from ironmargin.models.heads import HeadSizeError

_SHOWN = 6


def without_common_prefix(weights: Weights, fits: Callable[[Collection[str]], int]) -> Weights:
    """Drops as much of a prefix on every key, such as a LightningModule's "model.", as makes the keys fit best."""
    levels = zip(*(key.split(".")[:-1] for key in weights), strict=False)
    shared = list(takewhile(lambda names: len(set(names)) == 1, levels))
    candidates = (
        {key.split(".", depth)[-1]: tensor for key, tensor in weights.items()} for depth in range(len(shared) + 1)
    )
    return max(candidates, key=fits)


def load_weights(
    network: nn.Module,
    weights: Weights,
    source: str,
    *,
    their_key: Callable[[str], str] = bare_key,
    head: Collection[Tensor] = (),
    replace_head: bool = False,
) -> int | None:
    """Loads `weights`, where the network's key k is called `their_key(k)`, or lists what does not match.

    With `replace_head`, a `head` of another size keeps its values, and the checkpoint's output count is returned.
    """
    own = {key: value for key, value in network.state_dict(keep_vars=True).items() if isinstance(value, Tensor)}
    expected = {their_key(key): tensor for key, tensor in own.items()}
    weights = without_common_prefix(weights, lambda keys: len(expected.keys() & keys))

    # Safetensors files hold tied tensors once, and checkpoints from before PyTorch 0.4.1 have no batch counters.
    given = {id(expected[key]) for key in expected.keys() & weights}
    missing = [key for key, t in expected.items() if id(t) not in given and not key.endswith("num_batches_tracked")]
    unexpected = [key for key in weights if key not in expected]
    misshapen = [key for key in weights if key in expected and weights[key].shape != expected[key].shape]
    other_classes = bool(misshapen) and all(
        any(expected[key] is tensor for tensor in head) and weights[key].shape[1:] == expected[key].shape[1:]
        for key in misshapen
    )

    if missing or unexpected or (misshapen and not other_classes):
        shapes = [f"{key} is {list(weights[key].shape)}, not {list(expected[key].shape)}" for key in misshapen]
        raise InputError(
            f"The weights in {source} do not fit this model, so none were loaded."
            + _listed("Missing from the file", missing)
            + _listed("Not in the model", unexpected)
            + _listed("Of another shape", shapes)
            + "\nName the model that the file was saved from."
        )
    their_outputs = len(weights[misshapen[0]]) if other_classes else None
    if other_classes and not replace_head:
        raise HeadSizeError(
            f"The weights in {source} have {their_outputs} outputs, but the model for this data has "
            f"{len(expected[misshapen[0]])}. To evaluate, list all the checkpoint's classes with --classes; "
            "to fine-tune, `train --weights` replaces the head.",
            their_outputs or 0,
        )
    if broken := [key for key, tensor in weights.items() if tensor.isnan().any()]:
        raise InputError(f"{source} is from a run that diverged; use an earlier one.{_listed('NaN in', broken)}")

    kept = {key: tensor for key, tensor in weights.items() if key not in misshapen}
    network.load_state_dict({key: kept[their_key(key)] for key in own if their_key(key) in kept}, strict=False)
    return their_outputs


def _listed(title: str, items: Iterable[str]) -> str:
    items = list(items)
    more = f"; and {len(items) - _SHOWN} more" if len(items) > _SHOWN else ""
    return f"\n  {title}: {'; '.join(items[:_SHOWN])}{more}" if items else ""
