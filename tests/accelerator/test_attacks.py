from functools import partial

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import _disable_current_modes

import ironmargin as im
from ironmargin.attacks.apgd import search_apgd
from ironmargin.attacks.fab import Plane, search_fab
from ironmargin.attacks.pgd import search_pgd40
from ironmargin.attacks.protocols import suite
from ironmargin.attacks.search import Search
from ironmargin.attacks.square import search_square
from ironmargin.attacks.sweep import search_randomly
from ironmargin.attacks.target import Target
from ironmargin.models.opening import find_model, open_model
from ironmargin.runtime.borrow import borrowed
from ironmargin.storage.examples import chunk_size
from ironmargin.storage.files import read_json
from tests.accelerator.simulator import CPU, DEVICE

LINF, L2, L1 = im.Linf(0.02), im.L2(0.1), im.L1(0.3)
APGD = partial(search_apgd, loss="cross-entropy", targets=None, steps=50, restarts=1)
FAB = partial(search_fab, targets=2, steps=50)
SQUARE = partial(search_square, queries=100)
UNTIL_SETTLED = suite("fast", L2, n_classes=4).stages[1].attack


def problem():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(1, 6, 2), nn.Tanh(), nn.Conv2d(6, 2, 2), nn.Flatten(), nn.Linear(32, 3))
    x = torch.rand(24, 1, 6, 6)
    model.requires_grad_(False)[-1].bias.sub_(model(x).mean(0))
    return model, x, model(x).argmax(1)


def searched(attack, threat, device, simulator, **options):
    """The search, and the number of times that it asked the model."""
    model, x, y = (each.to(device) for each in problem())
    target, steps = Target(model, **options), []
    search, read = Search(target, x, y, threat, torch.Generator(device).manual_seed(0)), target.read
    target.read = lambda *arguments, **named: steps.append(1) or read(*arguments, **named)
    threat.check(x)
    simulator.reset()
    attack(search)
    return search, len(steps)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("attack", "threat"),
    [
        (search_pgd40, LINF),
        (partial(search_randomly, queries=100), im.Linf(0.1)),
        slow(APGD, LINF),
        slow(APGD, L1),
        slow(FAB, L2),
        slow(SQUARE, LINF),
        slow(SQUARE, L2),
    ],
)
def test_an_attack_waits_at_most_once_in_ten_steps(simulator, attack, threat):
    search, steps = searched(attack, threat, DEVICE, simulator)
    assert simulator.waits.total() <= steps / 10
    assert 0 < search.found.sum() < len(search.x)
    assert torch.equal(search.target.logits(search.x_adv).argmax(1) != search.y, search.found)
    assert threat.contains(search.x, search.x_adv).all()


@pytest.mark.parametrize(("attack", "threat"), [slow(search_pgd40, LINF), slow(UNTIL_SETTLED, L2)])
def test_it_breaks_what_the_cpu_does(simulator, attack, threat):
    ours, theirs = (searched(attack, threat, device, simulator)[0].found.cpu() for device in (DEVICE, CPU))
    assert theirs.any() and torch.equal(ours, theirs)


@pytest.mark.slow
def test_square_turns_from_bfloat16_with_few_waits(simulator, monkeypatch):
    monkeypatch.setattr("ironmargin.attacks.target.BFLOAT16_ERROR", 0.2)  # this model's logits are close together
    search, steps = searched(partial(search_square, queries=150), LINF, DEVICE, simulator, bfloat16=True)
    assert simulator.waits.total() <= steps / 10  # first, since reading `found` is a wait of the test's own
    assert search.target.bfloat16 and search.found.any()


def test_a_point_that_fools_the_model_for_one_step_is_not_lost():
    x, y = torch.tensor([[0.6, 0.5]] * 2, device=DEVICE), torch.zeros(2, dtype=torch.long, device=DEVICE)
    search = Search(Target(nn.Identity()), x, y, im.Linf(0.2), torch.Generator(DEVICE), keeps_failures=True)
    for block in search.blocks():
        for step in range(20):
            block.offset = block.region.zeros()
            block.offset[:, 1] = 0.15 * (step == 3)
            # This score is highest where the model is right.
            block.visit(lambda logits, y, target_class: -logits[:, 1], gradient=False)
            block.remember_best()
        block.finish()
    assert search.found.all()
    torch.testing.assert_close(search.x_adv.cpu(), torch.tensor([[0.6, 0.65]] * 2))


def with_memory(monkeypatch, size):
    for module in ("ironmargin.attacks.target", "ironmargin.storage.examples"):
        monkeypatch.setattr(f"{module}.memory_of", lambda device: size)


def test_batches_and_chunks_follow_the_devices_memory(monkeypatch):
    x, model = torch.rand(1, 3, 224, 224), nn.Sequential(nn.Conv2d(3, 8, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    sizes = []
    for gigabytes in (8, 32):
        with_memory(monkeypatch, gigabytes << 30)
        (target := Target(model.to(DEVICE))).prepare(x.to(DEVICE))
        sizes.append((target.batch_size, chunk_size(x[0], DEVICE)))
    assert sizes == [(64, 222), (256, 891)]


@pytest.mark.slow
def test_an_evaluation_keeps_its_chunks_on_a_device_with_other_memory(tmp_path, monkeypatch):
    model, x, y = problem()
    evaluate = partial(im.evaluate, model, (x, y), LINF, protocol="pgd40", out=tmp_path, progress=False)
    first, plan = evaluate(device="auto"), read_json(tmp_path / "plan.json")
    with_memory(monkeypatch, 1 << 20)
    for device in ("auto", "cpu"):
        again = evaluate(device=device)
        assert torch.equal(again.robust, first.robust) and again.calls == first.calls
    assert read_json(tmp_path / "plan.json") == plan


@pytest.mark.parametrize("threat", [LINF, slow(L2), slow(L1)])
def test_a_fab_step_launches_under_150_operators(simulator, threat):
    _, steps = searched(FAB, threat, DEVICE, simulator)
    assert simulator.operators.total() < 150 * steps


@pytest.mark.parametrize("p", [2, 3, torch.inf])
def test_fabs_shortest_move_is_the_cpus(p):
    normal, rise = torch.randn(50, 30).clamp(-1, 1) * (torch.rand(50, 30) < 0.8), 4 * torch.randn(50, 1)
    down, up = -torch.rand(50, 30) * (torch.rand(50, 30) < 0.8), torch.rand(50, 30)
    up[:10], down[:10] = 1e18, -1e18
    theirs = Plane(normal, p).shortest_move(rise, down, up)
    ours = Plane(normal.to(DEVICE), p).shortest_move(*(each.to(DEVICE) for each in (rise, down, up))).cpu()
    torch.testing.assert_close((ours * normal).sum(1), (theirs * normal).sum(1), rtol=5e-3, atol=1e-4)
    assert (ours.norm(p, dim=1) <= 1.1 * theirs.norm(p, dim=1)).all()


def test_smoothing_fills_the_devices_memory_and_waits_once_for_its_votes(simulator):
    sizes, x = [], torch.rand(1, 3, 224, 224).to(DEVICE)
    smoothed = im.Smoothed(lambda x: sizes.append(len(x)) or x[:, :, 0, 0], 0.25)
    simulator.reset()
    smoothed.predict(x, draws=60)
    assert sizes == [55, 5]
    assert simulator.waits.total() <= 2  # the second sends the answer back


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.patches, self.head = nn.Conv2d(1, 8, 2, 2), nn.Linear(8, 3)
        self.block = nn.TransformerEncoderLayer(8, 2, 16, 0, batch_first=True)

    def forward(self, x):
        return self.head(self.block(self.patches(x).flatten(2).transpose(1, 2))[:, 0])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("network", [lambda: problem()[0], Attending], ids=["cnn", "transformer"])
def test_an_attack_on_an_onnx_file_waits_only_for_its_verdicts(simulator, tmp_path, network):
    x, file = problem()[1], tmp_path / "model.onnx"
    with _disable_current_modes():
        torch.onnx.export(network().eval(), (x,), file, dynamo=False, input_names=["x"], dynamic_axes={"x": {0: "b"}})
        model = open_model(find_model(file), examples=x, n_classes=3).module
        y = model(x).argmax(1)
    for attack, steps in ((partial(APGD, steps=100), 100), (SQUARE, 100)):
        with borrowed(model, DEVICE) as forward:
            search = Search(Target(forward), x.to(DEVICE), y.to(DEVICE), LINF, torch.Generator(DEVICE).manual_seed(0))
            LINF.check(search.x)
            simulator.reset()
            attack(search)
            checks = sum(count for line, count in simulator.waits.items() if ".models." in line)
            assert checks <= 1 + steps / 16 and simulator.waits.total() <= steps / 10


@pytest.mark.slow
@pytest.mark.parametrize("rounds", [False, True], ids=["by gradients", "by bisection"])
def test_a_profile_finds_the_cpus_distances(rounds, monkeypatch):
    monkeypatch.setattr("ironmargin.evaluation.profiler.DOUBLINGS", 2)
    monkeypatch.setattr("ironmargin.evaluation.profiler.LOWEST", 1)
    model, x, y = problem()
    model.gives_gradients = not rounds
    ours, theirs = (im.profile(model, (x[:2], y[:2]), LINF, device=each, progress=False) for each in (DEVICE, CPU))
    assert ours.distances.isfinite().all()
    torch.testing.assert_close(ours.distances, theirs.distances, rtol=0.5 if rounds else 0.02, atol=0)
