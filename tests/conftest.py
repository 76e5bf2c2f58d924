import json
import os
import signal
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from hypothesis import settings

from ironmargin.cli.app import main
from ironmargin.runtime import user_code

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

collect_ignore = ["accelerator"]  # unless it is named: test_on_an_accelerator.py gives it a process of its own


def pytest_configure():
    os.environ["IRONMARGIN_DEVICE"] = "cpu"  # the tests compare exactly. Those for a GPU name it
    # The tests' tensors are tiny, and the test files run side by side.
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    # A shell starts a background job with SIGINT ignored, and Python then installs no handler for Ctrl-C.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True, scope="session")
def _private_cache(tmp_path_factory):
    os.environ["IRONMARGIN_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _own_files_forgotten(monkeypatch):
    """A comparison's workers run every file that was loaded, which must not include those of earlier tests."""
    monkeypatch.setattr(user_code, "SOURCES", dict(user_code.SOURCES))


@pytest.fixture(scope="session")
def reference():
    """Values computed from the papers' definitions at 50 digits."""
    return json.loads(Path(__file__).with_name("reference_values.json").read_text())


@pytest.fixture(scope="session")
def assets():
    """The folder of public data and checkpoints, with `data/` and `models/` in it."""
    folder = os.environ.get("IRONMARGIN_TEST_ASSETS")
    if not folder:
        pytest.skip("IRONMARGIN_TEST_ASSETS is not set")
    return Path(folder).resolve()


@pytest.fixture
def cli(capsys):
    """Run the command line in this process."""

    def run(*arguments):
        capsys.readouterr()
        code = main([str(argument) for argument in arguments])
        printed = capsys.readouterr()
        return SimpleNamespace(code=code, out=printed.out, err=printed.err)

    return run
