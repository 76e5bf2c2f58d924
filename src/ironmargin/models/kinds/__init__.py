"""The table of what a model's spec can name, besides a built-in network. The first kind to claim it has it."""

from ironmargin.models.config import ModelConfig
from ironmargin.models.kinds import file, huggingface, onnx, timm, torchvision
from ironmargin.models.kinds.base import Card, Kind

KINDS = (file.KIND, timm.KIND, torchvision.KIND, onnx.KIND, huggingface.KIND)


def kind_of(config: ModelConfig) -> Kind | None:
    return next((kind for kind in KINDS if config.spec and kind.claims(config)), None)


def card_of(config: ModelConfig) -> Card:
    return kind.card(config) if (kind := kind_of(config)) else Card()


def starts_trained(config: ModelConfig) -> bool:
    kind = kind_of(config)
    return config.weights is not None or (kind is not None and kind.is_published and config.pretrained)
