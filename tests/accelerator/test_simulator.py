"""The other tests here mean something only if the simulator is as strict as a real device."""

import pytest
import torch

from tests.accelerator.simulator import DEVICE, DeviceError


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: x + torch.ones(3),
        lambda x: torch.cat([x, torch.ones(3)]),
        lambda x: torch.ones(3)[x.long()],
        lambda x: torch.zeros(()).add_(x.sum()),
        lambda x: x.uniform_(generator=torch.Generator()),
        lambda x: torch.rand(3, generator=torch.Generator(DEVICE)),
        lambda x: x.numpy(),
        lambda x: x.double(),
    ],
)
def test_it_refuses_what_a_real_device_would(mistake):
    with pytest.raises(DeviceError):
        mistake(torch.ones(3, device=DEVICE))


@pytest.mark.parametrize(
    ("work", "waits"),
    [
        (lambda x: bool(x.any()), 1),
        (lambda x: x.tolist(), 1),
        (lambda x: x[x > 0], 1),
        (lambda x: x.nonzero(), 1),
        (lambda x: x[torch.tensor([0])], 1),
        (lambda x: torch.tensor([1.0], device=DEVICE), 1),
        (lambda x: torch.ones(3).to(DEVICE), 1),
        (lambda x: torch.ones(3).to(DEVICE, non_blocking=True), 0),
        (lambda x: x[x.long()].sum() * torch.tensor(2.0), 0),
    ],
)
def test_it_counts_waits(simulator, work, waits):
    work(torch.ones(3, device=DEVICE))
    assert simulator.waits.total() == waits


def test_it_counts_launches_and_not_views(simulator):
    x = torch.ones(2, 3, device=DEVICE)
    x[0].unsqueeze(0).T.mul_(2)
    assert simulator.operators.total() == 2
    assert x.tolist() == [[2, 2, 2], [1, 1, 1]]
