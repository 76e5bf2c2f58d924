"""Verdicts on a model. Attacks only propose inputs: each is checked here before it counts."""

from typing import TYPE_CHECKING

from ironmargin.lazy import lazy_exports

if TYPE_CHECKING:
    from ironmargin.evaluation.config import EvaluationConfig
    from ironmargin.evaluation.evaluator import evaluate
    from ironmargin.evaluation.result import Evaluation

__all__ = ["Evaluation", "EvaluationConfig", "evaluate"]

_EXPORTS = {
    "config": "EvaluationConfig",
    "evaluator": "evaluate",
    "result": "Evaluation",
}
__getattr__ = lazy_exports(__name__, _EXPORTS)
