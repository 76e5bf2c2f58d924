"""Resizing set by hand, against torchvision's own."""

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms

from ironmargin.data import DataConfig, load_data, read_inputs
from ironmargin.errors import InputError
from ironmargin.settings import validated

SIZES = [(31, 50), (47, 20), (16, 16), (9, 13), (40, 43), (18, 18)]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, generator = tmp_path_factory.mktemp("photos"), np.random.default_rng(0)
    paths = [folder / "ab"[index // 3] / f"{index}.png" for index in range(len(SIZES))]
    for path, size in zip(paths, SIZES, strict=True):
        path.parent.mkdir(exist_ok=True)
        Image.fromarray(generator.integers(0, 256, (*size, 3), np.uint8)).save(path)
    return paths


def opened(files, given=None, **settings):
    config = validated(DataConfig, {"source": files[0].parents[1], **settings})
    return load_data(config, given=given, for_training=False)


@pytest.mark.parametrize("interpolation", ["nearest", "bilinear", "bicubic", "lanczos"])
@pytest.mark.parametrize(("resize", "size"), [("19", 19), ("17x21", (17, 21))])
def test_files_datasets_and_predict_all_match_torchvision(files, resize, size, interpolation):
    scale = transforms.Resize(size, transforms.InterpolationMode(interpolation))
    theirs = transforms.Compose([scale, transforms.CenterCrop(16), transforms.ToTensor()])
    expected = torch.stack([theirs(Image.open(file)) for file in files])
    settings = {"image_size": 16, "resize": resize, "interpolation": interpolation}

    data = opened(files, **settings)
    assert torch.equal(data.unseen().inputs(slice(None)), expected)
    assert torch.equal(next(read_inputs(files, data.preprocessing))[1], expected)
    pairs = torch.utils.data.StackDataset([Image.open(file) for file in files], [0, 0, 0, 1, 1, 1])
    assert torch.equal(opened(files, pairs, **settings).unseen().inputs(slice(None)), expected)


def test_resizing_is_part_of_the_fingerprint_and_can_give_any_shape(files):
    assert len({opened(files, image_size=16, resize=size).fingerprint for size in ("fit", 16, 18)}) == 3
    assert opened(files, resize="10x14").unseen().input_shape == (3, 10, 14)


@pytest.mark.parametrize(("resize", "message"), [(12, "too small to crop 16×16"), ("large", "the shorter side")])
def test_a_resize_that_cannot_work_is_refused(files, resize, message):
    with pytest.raises(InputError, match=message):
        opened(files, image_size=16, resize=resize)
