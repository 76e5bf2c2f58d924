import pytest

from tests.accelerator.simulator import DEVICE, simulated


@pytest.fixture(autouse=True)
def simulator(monkeypatch):
    """Every test here finds an accelerator, which `--device auto` chooses."""
    monkeypatch.setenv("IRONMARGIN_DEVICE", str(DEVICE))
    with simulated() as counts:
        yield counts
