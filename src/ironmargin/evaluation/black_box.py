"""Evaluating a model that gives no gradient: an estimator, a function of arrays, or a quantised ONNX file."""

from contextlib import suppress
from types import MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ironmargin.errors import InputError
from ironmargin.models.black_box import BlackBox, Estimator, as_array, is_estimator
from ironmargin.runtime.batch import Batch
from ironmargin.runtime.borrow import borrowed
from ironmargin.runtime.guards import Model, owner_of


def from_estimator(model: Any, data: Any) -> tuple[Any, Any]:
    """An estimator as a module, and `(x, y)` as it was fitted on them as arrays. Anything else passes through."""
    is_method = isinstance(model, MethodType) and model.__name__ == "predict_proba"
    owner = model.__self__ if is_method else model
    if not is_estimator(owner):
        return model, data
    module = Estimator(owner)
    if not (isinstance(data, tuple | list) and len(data) == 2 and getattr(data[0], "ndim", 0) > 1):
        return module, data
    x, y = data
    if hasattr(x, "columns"):
        names = [str(name) for name in x.columns]
        if module.columns not in ([], names):
            raise InputError(f"The estimator was fitted on the columns {module.columns}. Give those, in that order.")
    if not isinstance(x, Tensor):
        try:
            x = np.asarray(x, np.float32 if getattr(x, "dtype", None) == np.float32 else np.float64)
        except (TypeError, ValueError) as error:
            raise InputError(f"The inputs must all be numbers ({error}). Encode the others beforehand.") from error
    position = {label: index for index, label in enumerate(np.asarray(getattr(owner, "classes_", ())).tolist())}
    labels = np.ravel(y).tolist()
    if set(labels) <= set(position):
        labels = [position[label] for label in labels]
    elif position and (unknown := [label for label in labels if isinstance(label, str) and label not in position]):
        raise InputError(f"The label {unknown[0]!r} is none of the estimator's, {list(position)}. Rename or drop it.")
    return module, (x, np.array(labels) if len(labels) == len(x) else y)


def from_function(model: Model, first: Batch) -> Model:
    """A function that works on arrays and not on tensors, as a module. Anything else passes through."""
    if owner_of(model) is not None or first.extras:
        return model
    with suppress(Exception), borrowed(model) as forward, torch.no_grad():
        forward(first.x[:2].clone())
        return model
    with suppress(Exception):
        answer = (module := BlackBox(model)).function(as_array(first.x))
        if hasattr(answer, "__array__") or isinstance(answer, list):
            return module
    return model  # the probe says what is wrong with it


def is_black_box(model: Model) -> bool:
    """Whether a part of the model says that it gives no gradient."""
    modules = () if (owner := owner_of(model)) is None else owner.modules()
    return any(getattr(module, "gives_gradients", True) is False for module in modules)


def thresholds_of(model: Model) -> Tensor | None:
    """Where the model's trees split, if its inputs reach them as they are."""
    return model.thresholds if isinstance(model, Estimator) else None
