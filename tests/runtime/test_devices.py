"""Choices that depend on hardware which the tests do not have."""

from unittest import mock

import pytest
import torch
from torch import nn

import ironmargin as im
from ironmargin.errors import InputError
from ironmargin.runtime import devices
from ironmargin.runtime.world import World


def with_gpus(monkeypatch, *, cuda, mps):
    monkeypatch.delenv("IRONMARGIN_DEVICE")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: cuda)
    monkeypatch.setattr(torch.mps, "is_available", lambda: mps)


@pytest.mark.parametrize(
    ("cuda", "mps", "chosen"), [(True, False, "cuda"), (False, True, "mps"), (False, False, "cpu")]
)
def test_auto_takes_a_gpu_unless_the_environment_names_a_device(monkeypatch, cuda, mps, chosen):
    with_gpus(monkeypatch, cuda=cuda, mps=mps)
    assert devices.resolve_device().type == chosen
    monkeypatch.setenv("IRONMARGIN_DEVICE", "meta")
    assert (devices.resolve_device().type, devices.resolve_device("cpu").type) == ("meta", "cpu")


def test_torchrun_is_refused_a_macs_gpu(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr("ironmargin.runtime.world.resolve_device", torch.device)
    with pytest.raises(InputError, match="--device cpu"), World.join("mps"):
        pass


def test_copies_wait_on_mps_and_leave_from_pinned_memory_on_cuda():
    tensor = mock.Mock(is_cpu=True)
    devices.send(tensor, mps := torch.device("mps"))
    tensor.to.assert_called_once_with(mps, non_blocking=False)
    devices.send(tensor, cuda := torch.device("cuda"))
    tensor.pin_memory().to.assert_called_once_with(cuda, non_blocking=True)


def test_dropout_is_seeded_on_the_named_gpu_and_not_on_the_current_one():
    device = torch.device("cuda:1")
    with mock.patch("torch.Generator") as generator, mock.patch("torch.cuda.set_rng_state") as set_state:
        devices.seed_globally(device, 7)
    generator(device).manual_seed.assert_called_once_with(7)
    set_state.assert_called_once_with(generator(device).manual_seed(7).get_state(), device)


def test_a_model_is_never_measured_in_tf32():
    model, seen = nn.Linear(2, 2), set()
    model.register_forward_hook(lambda *_: seen.add(torch.backends.cudnn.conv.fp32_precision))
    im.evaluate(model, (torch.rand(4, 2), torch.arange(4) % 2), im.Linf(0.1), protocol="pgd40", progress=False)
    assert seen and "tf32" not in seen
    assert torch.backends.cudnn.allow_tf32


def test_a_mac_out_of_memory_is_recognised():
    assert devices.is_out_of_memory(RuntimeError("MPS backend out of memory (MPS allocated: 9.0 GB)."))
    assert not devices.is_out_of_memory(RuntimeError("shapes cannot be multiplied"))
