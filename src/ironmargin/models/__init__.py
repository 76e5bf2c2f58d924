"""Networks by name, from timm or from the user's file, and other people's weights for them."""

from typing import TYPE_CHECKING

from ironmargin.lazy import lazy_exports

if TYPE_CHECKING:
    from ironmargin.models.build import Built, build_model, restore_model
    from ironmargin.models.builtin import ARCHITECTURE_VERSION, default_spec
    from ironmargin.models.checkpoints import read_weights
    from ironmargin.models.config import ModelConfig
    from ironmargin.models.heads import head_parameters
    from ironmargin.models.normalized import Normalized

__all__ = [
    "ARCHITECTURE_VERSION",
    "Built",
    "ModelConfig",
    "Normalized",
    "build_model",
    "default_spec",
    "head_parameters",
    "read_weights",
    "restore_model",
]

_EXPORTS = {
    "build": "Built build_model restore_model",
    "builtin": "ARCHITECTURE_VERSION default_spec",
    "checkpoints": "read_weights",
    "config": "ModelConfig",
    "heads": "head_parameters",
    "normalized": "Normalized",
}
__getattr__ = lazy_exports(__name__, _EXPORTS)
