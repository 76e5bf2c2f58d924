"""A fine-tuned Hugging Face model as a folder that `from_pretrained` and `pipeline` load."""

import copy
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from PIL import Image
from torch import Tensor, nn

from ironmargin.errors import InputError, IronmarginWarning
from ironmargin.models.kinds.huggingface import Classifier, rounded, transformers_for
from ironmargin.models.normalized import Normalized


def write_folder(model: nn.Module, description: Mapping[str, Any], folder: Path) -> Callable[[Tensor], Tensor]:
    """Writes the model and its processor, and returns a function that runs both as they were written."""
    network = model.network if isinstance(model, Normalized) else model
    names = description["class_names"]
    if not isinstance(network, Classifier) or network.model.config.num_labels != len(names):
        raise InputError(
            "--format hf is for runs that started from a Hugging Face model, with one output for each class. "
            "Use --format onnx or torch."
        )
    with transformers_for(str(folder)) as transformers:
        own = copy.deepcopy(network.model)
        own.config.id2label = dict(enumerate(names))
        own.config.label2id = {name: index for index, name in enumerate(names)}
        own.config.ironmargin = {key: description[key] for key in ("ironmargin", "threat")}
        own.save_pretrained(folder)
        _processor(transformers, model, description, takes_bgr=network.takes_bgr).save_pretrained(folder)
        written = transformers.AutoModelForImageClassification.from_pretrained(folder)
        processor = transformers.AutoImageProcessor.from_pretrained(folder)
    prepared = {"do_resize": False, "do_center_crop": False, "do_rescale": False, "input_data_format": "channels_first"}
    return lambda x: written(**processor(images=list(x.clone()), return_tensors="pt", **prepared)).logits


def _processor(transformers: Any, model: nn.Module, description: Mapping[str, Any], *, takes_bgr: bool) -> Any:
    channels, height, width = description["input_shape"]
    resizing = description["preprocessing"].get("resizing") or {}
    if description["preprocessing"]["resize"] and resizing.get("library") != "transformers":
        warnings.warn(
            "transformers cannot repeat the run's resizing to the pixel, so the folder's processor only comes near it. "
            "Measure the folder itself with `ironmargin evaluate`.",
            IronmarginWarning,
            stacklevel=2,
        )
    size = resizing.get("size", max(height, width))
    options = {
        "size": {"shortest_edge": size} if isinstance(size, int) else {"height": size[0], "width": size[1]},
        "resample": Image.Resampling[resizing.get("interpolation", "bilinear").upper()],
        "do_center_crop": True,
        "crop_size": {"height": height, "width": width},
        "do_convert_rgb": channels == 3,
    }
    if takes_bgr:
        return transformers.MobileViTImageProcessor(**options)
    statistics = (model.mean, model.std) if isinstance(model, Normalized) else (Tensor([0]), Tensor([1]))
    mean, std = (rounded(values.flatten().expand(channels)) for values in statistics)
    # This processor is the plain one: it scales, crops and normalises, for any architecture.
    return transformers.BitImageProcessor(image_mean=mean, image_std=std, **options)
