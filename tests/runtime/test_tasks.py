import numpy as np
import pytest
import torch

import ironmargin as im
from ironmargin.errors import InputError
from ironmargin.runtime.tasks import is_imbalanced, refuse_token_ids

TAGS = torch.tensor([[1, 0, 1], [0, 1, 0]])


@pytest.mark.parametrize("counts", [[72, 28], [7, 3], [490, 490, 20], range(5, 500, 5)])
def test_a_dominant_or_a_rare_class_is_an_imbalance(counts):
    assert is_imbalanced(counts)


@pytest.mark.parametrize(("classes", "examples"), [(2, 200), (10, 50), (10, 200), (100, 1000), (1000, 5000)])
def test_a_sample_of_even_classes_is_no_imbalance(classes, examples):
    samples = np.random.default_rng(0).multinomial(examples, [1 / classes] * classes, size=50)
    assert not any(map(is_imbalanced, samples))


@pytest.mark.parametrize("y", [TAGS, TAGS.float(), TAGS.bool()])
@pytest.mark.parametrize("loss", [im.losses.comp_sum, im.losses.sum_loss])
def test_a_loss_says_that_multi_label_targets_are_not_supported(loss, y):
    with pytest.raises(InputError, match="Multi-label classification is not supported"):
        loss(torch.randn(2, 3), y)


def test_only_rows_of_integers_are_taken_for_token_ids():
    with pytest.raises(InputError, match="Token IDs are not supported"):
        refuse_token_ids(torch.tensor([[101, 7592, 102]]))
    for x in (torch.rand(2, 3), torch.zeros(2, 64, dtype=torch.uint8), torch.zeros(2, 3, 8, 8, dtype=torch.int64)):
        refuse_token_ids(x)


def test_training_says_that_a_model_of_token_ids_is_not_supported(tmp_path):
    model = torch.nn.Sequential(torch.nn.Embedding(200, 4), torch.nn.Flatten(), torch.nn.Linear(24, 2))
    with pytest.raises(InputError, match="Token IDs are not supported"):
        im.train({"threat.eps": 0.1}, model=model, data=(torch.randint(200, (40, 6)), [0, 1] * 20), out=tmp_path)


def test_training_balances_classes_at_72_to_28(tmp_path):
    x, y = torch.randn(100, 4), (torch.arange(100) < 28).long()
    settings = {"model": "linear", "threat.eps": 0.1, "training.epochs": 1, "evaluation.split": "none"}
    run = im.train(settings, data=(x, y), out=tmp_path, progress=False)
    assert "balance: sampling" in (run.path / "config.yaml").read_text()
