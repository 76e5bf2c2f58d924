"""Functions that hear of each epoch."""

import inspect
from collections.abc import Callable

Callback = Callable[..., object]  # callback(epoch), or callback(epoch, model)


def takes_model(callback: Callback) -> bool:
    """Whether it needs a second argument. One with a default is the callback's own business."""
    try:
        parameters = inspect.signature(callback).parameters.values()
    except ValueError:  # some built-in functions have no signature
        return False
    positional = (each for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD))
    return sum(each.default is each.empty for each in positional) > 1
