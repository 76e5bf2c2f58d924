"""Whatever the network does, the fast form leaves each objective's gradient as the plain model gives it."""

from contextlib import ExitStack, contextmanager
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

import ironmargin as im
from ironmargin.frozen import layout
from ironmargin.frozen.layout import takes_either_layout
from ironmargin.models.cnn import cnn, rescnn
from ironmargin.models.wrn import WideResNet
from ironmargin.objectives import OBJECTIVES
from tests.frozen.odd_networks import CLASSES, OCCASIONS, SHAPE, STEPS, drawn, network

X, Y = torch.rand(12, *SHAPE, generator=torch.Generator().manual_seed(0)), torch.arange(12) % CLASSES
NAMES = [name for name in OBJECTIVES if name != "certified"]  # which bounds the plain model, or refuses it


@contextmanager
def plainly():
    with ExitStack() as stack:
        for name in ("fast_form", "training_form"):
            stack.enter_context(mock.patch(f"ironmargin.objectives.base.{name}", lambda model, *_: model))
        stack.enter_context(mock.patch("ironmargin.training.placement.takes_either_layout", return_value=False))
        yield


def gradients(model, loss):
    torch.manual_seed(0)
    found = []
    for _ in range(3):
        model.zero_grad()
        loss(model.double(), X.double(), Y).backward()
        found.append({name: each.grad for name, each in model.named_parameters() if each.grad is not None})
    return found, model.state_dict()


def assert_plain_in_a_loop(name, blocks):
    objective = OBJECTIVES[name](im.Linf(0.03), attack_steps=2)
    with plainly():
        expected = gradients(network(*blocks), objective)
    torch.testing.assert_close(gradients(network(*blocks), objective), expected, msg=lambda text: f"{blocks}: {text}")


def trained(model, name, out, **arguments):
    settings = {"training.epochs": 3, "training.batch_size": 12, "training.precision": "float32"}
    settings |= {"objective.name": name, "objective.attack_steps": 2, "evaluation.split": "none"}
    data = {"train": (X, Y), "validation": (X[:3], Y[:3])}
    im.train(settings, model, data, out, threat=im.Linf(1e-5), progress=False, report=False, **arguments)
    return model.state_dict()


@pytest.mark.parametrize("occasion", OCCASIONS)
@pytest.mark.parametrize("step", STEPS)
def test_each_oddity_in_your_own_loop(step, occasion):
    assert_plain_in_a_loop("trades", [(step, occasion, False)])


@pytest.mark.parametrize("step", STEPS)
def test_without_a_perturbation_the_gradient_is_that_of_plain_pytorch(step):
    blocks = [(step, "in training", False)]
    expected = gradients(network(*blocks), lambda model, x, y: cross_entropy(model(x), y))

    def loss(model, x, y):
        return im.AdversarialTraining(im.Linf(1e-12))(model, x, y, generator=torch.Generator())

    torch.testing.assert_close(gradients(network(*blocks), loss), expected)


@pytest.mark.parametrize("seed", range(60))
def test_drawn_networks_in_your_own_loop(seed):
    assert_plain_in_a_loop(NAMES[seed % len(NAMES)], drawn(seed))


@pytest.mark.parametrize("seed", range(100, 120))
def test_drawn_networks_in_the_trainer(seed, tmp_path):
    name = NAMES[seed % len(NAMES)]
    with plainly():
        expected = trained(network(*drawn(seed)), name, tmp_path / "plain")
    torch.testing.assert_close(trained(network(*drawn(seed)), name, tmp_path / "fast"), expected, atol=1e-4, rtol=1e-3)


def test_a_hook_that_a_callback_adds_during_the_run(tmp_path):
    def run(out):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Tanh(), nn.Flatten(), nn.Linear(64, CLASSES))

        def add_hook(epoch):
            model[0].register_forward_hook(
                lambda module, inputs, h: STEPS["write through flatten"](None, h) if module.training else h
            )

        return trained(model, "pgd-at", out, callbacks=[add_hook])

    with plainly():
        expected = run(tmp_path / "plain")
    torch.testing.assert_close(run(tmp_path / "fast"), expected, atol=1e-4, rtol=1e-3)


def masked(h):
    h.flatten(1)[:, ::2].zero_()
    return h


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_scripted_function_that_only_training_calls(monkeypatch, request):
    scripted = torch.jit.script(masked)
    request.addfinalizer(torch.jit._state._python_cu.drop_all_functions)
    monkeypatch.setitem(STEPS, "scripted", lambda block, h: scripted(h))
    assert_plain_in_a_loop("trades", [("scripted", "in training", False)])


def test_a_write_that_plain_pytorch_cannot_differentiate_is_still_an_error():
    with mock.patch.dict(STEPS, illegal=lambda block, h: STEPS["write through flatten"](block, h.relu())):
        loss = im.AdversarialTraining(im.Linf(0.1))(network(("illegal", "in training", False)), X, Y)
    with pytest.raises(RuntimeError, match="modified"):
        loss.backward()


class Handwritten(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.conv, self.norm = nn.Conv2d(3, 4, 3), nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4)
        self.head = nn.Linear(4, CLASSES)

    def forward(self, x):
        x = nn.functional.max_pool2d(self.stem(x).relu(), 2)
        out = self.norm(self.conv(x))
        out += x
        out = nn.functional.avg_pool2d(nn.functional.relu(out, inplace=True), out.shape[-1])
        return self.head(out.view(out.size(0), -1))


def test_an_ordinary_network_keeps_its_maps_channels_last_up_to_its_head():
    torch.jit._state._python_cu.drop_all_functions()  # those of other tests
    model, objective = Handwritten(), im.AdversarialTraining(im.Linf(0.1))
    with mock.patch.object(layout, "_put_back", wraps=layout._put_back) as put_back:
        objective(model, X, Y).backward()
    assert [call.args[0].shape for call in put_back.call_args_list] == [(12, 4, 1, 1)]


def test_built_in_networks_need_no_watching_until_they_are_given_other_code():
    for model in (cnn(SHAPE, 3), rescnn(SHAPE, 3), WideResNet(SHAPE, 3, depth=10, width=1, activation=nn.SiLU)):
        assert takes_either_layout(im.Normalized(model, 0.5, 0.25))
        model.forward = lambda x: x
        assert not takes_either_layout(model)


def test_a_librarys_network_with_gelu_in_the_trainer(tmp_path):
    def run(out):
        torch.manual_seed(0)
        layers = nn.Conv2d(3, 4, 3), nn.GELU(), nn.ReLU(inplace=True), nn.Flatten(), nn.Linear(64, CLASSES)
        return trained(nn.Sequential(*layers), "pgd-at", out)

    with plainly():
        expected = run(tmp_path / "plain")
    torch.testing.assert_close(run(tmp_path / "fast"), expected, atol=1e-4, rtol=1e-3)
