"""Models that give no gradient: estimators with `predict_proba`, and functions of NumPy arrays."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ironmargin.errors import InputError
from ironmargin.models.tree_splits import thresholds

_LEAST_PROBABILITY = 1e-30  # a forest often gives 0, whose logarithm no search could compare


def as_logits(scores: Tensor, *, are_probabilities: bool) -> Tensor:
    """[B, classes] from scores of that shape, or from the second class's score alone."""
    scores = scores.reshape(len(scores), -1)
    if not are_probabilities:
        return scores
    if scores.shape[1] == 1:
        scores = torch.cat([1 - scores, scores], 1)
    return scores.clamp_min(_LEAST_PROBABILITY).log()


def look_like_probabilities(scores: Tensor) -> bool:
    """Whether every row is a distribution. A single column cannot be told from a small logit."""
    scores = scores.reshape(len(scores), -1)
    return scores.shape[1] > 1 and bool((scores >= 0).all() and ((scores.sum(1) - 1).abs() < 0.02).all())


def is_estimator(model: object) -> bool:
    return not isinstance(model, nn.Module | type) and hasattr(model, "predict_proba")


class BlackBox(nn.Module):
    """A function from an array [B, ...] to scores [B, classes], as a module that returns logits."""

    gives_gradients = False

    def __init__(self, function: Callable[[Any], Any]) -> None:
        super().__init__()
        self.function = function
        self.gives_probabilities: bool | None = None  # settled by the first batch

    def forward(self, x: Tensor) -> Tensor:
        scores = np.asarray(self.function(x.detach().cpu().contiguous().numpy().copy()))
        if scores.dtype.kind != "f" or scores.shape[:1] != x.shape[:1]:
            raise InputError(
                f"The model returned {scores.dtype} of shape {list(scores.shape)} for {len(x)} examples. "
                "Return a probability or a logit for each class, [batch, classes], as predict_proba does."
            )
        output = torch.tensor(scores, dtype=torch.float64)
        if self.gives_probabilities is None:
            self.gives_probabilities = look_like_probabilities(output)
        return as_logits(output, are_probabilities=self.gives_probabilities).to(x.device, torch.float32)


class Estimator(BlackBox):
    """Anything with scikit-learn's `predict_proba`. Its outputs are in the order of `labels`."""

    thresholds: Tensor | None

    def __init__(self, estimator: Any) -> None:
        super().__init__(self._predict)
        self.estimator, self.gives_probabilities = estimator, True
        self.register_buffer("thresholds", thresholds(estimator))
        classes = np.asarray(getattr(estimator, "classes_", ())).tolist()
        self.labels = [f"{label:.15g}" if isinstance(label, float) else str(label) for label in classes]
        self.columns = [str(name) for name in getattr(estimator, "feature_names_in_", ())]
        if self.columns == [f"Column_{index}" for index in range(len(self.columns))]:
            self.columns = []  # LightGBM's names for columns that had none

    def _predict(self, x: np.ndarray) -> Any:
        rows = x.reshape(len(x), -1)
        if not self.columns:
            return self.estimator.predict_proba(rows)
        import pandas  # the estimator was fitted on a DataFrame, and may pick its columns by name

        return self.estimator.predict_proba(pandas.DataFrame(rows, columns=self.columns))
