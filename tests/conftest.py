"""A device cannot be removed from a process, so the tests of each run in a pytest of their own.

Files named `*_on_mps.py` run under `pytest --simulated`, or when they are named, and `*_on_back_ends.py` under
`pytest --device NAME`. `scripts/test` makes all those runs.
"""

import functools
import importlib.util
import logging
import os
import sys

import pytest
import torch

import devicesafe
from devicesafe._checks.ops import checked_before, suspects
from devicesafe._core.refusals import watch
from devicesafe._verify import device_limits, slices, snapshot
from tests.support.leaks import leaks, remember_originals
from tests.support.swallowed import swallowed_errors

SUFFIXES = {"_on_mps.py": "simulated", "_on_back_ends.py": "device"}
STACKS = {
    "new": ("lightning", "pytorch_lightning", "transformers", "hydra", "jsonargparse", "tensorboard"),
    "composer": ("lightning", "composer", "transformers", "torchvision"),
    "latest": ("lightning", "transformers", "torchvision"),
    "old": ("lightning", "composer", "transformers", "torchvision"),
}

# Most of these tests start processes, and spend their time on imports. The stacks old and latest leave them to new.
SLOW = (
    *("tests/release/", "tests/tools/", "tests/checks/ranks/"),
    *("tests/core/metrics/test_sync.py", "tests/core/trainers/test_resume.py"),
)
FOR_COMPOSER_TOO = ("tests/twins/", "tests/programs/")  # beside the files that name Composer, and those for back ends


def pytest_addoption(parser):
    parser.addoption("--all-tests", action="store_true", help="on any stack, run what CI leaves to the new one too")
    parser.addoption("--simulated", action="store_true", help="run the tests that use simulated mps, and no others")
    parser.addoption("--device", choices=("xla", "lazy", "toy"), help="run the tests of any back end on this one")
    parser.addoption("--accelerator", help="run the hardware tests on this device, such as simulated-mps or xla")
    parser.addoption("--stack", choices=STACKS, help="fail, not skip, if a package of this stack is missing")


def pytest_configure(config):
    for package in STACKS.get(config.getoption("--stack"), ()):
        if importlib.util.find_spec(package) is None:
            raise pytest.UsageError(f"{package} is part of this stack, and is not installed")
    for name in [name for name in os.environ if name.startswith("DEVICESAFE")]:
        del os.environ[name]
    if config.args and all(arg.partition("::")[0].endswith("_on_mps.py") for arg in config.args):
        config.option.simulated = True
    if config.getoption("--simulated") or config.getoption("--accelerator") == "simulated-mps":
        devicesafe.testing.simulate_mps()


def pytest_ignore_collect(collection_path, config):
    if collection_path.is_file() and collection_path.name.startswith("test_"):
        wanted = next((option for option in SUFFIXES.values() if config.getoption(option)), None)
        needed = next((option for suffix, option in SUFFIXES.items() if collection_path.name.endswith(suffix)), None)
        return needed != wanted or None
    return None


def pytest_collection_modifyitems(config, items):
    stack = config.getoption("--stack")
    if stack in ("composer", "old", "latest") and not config.getoption("--all-tests"):
        items[:] = [item for item in items if is_for(stack, item) and not item.get_closest_marker("once")]


def is_for(stack, item):
    """The new stack runs every test. The others run those that their releases or their packages bear on most."""
    if stack != "composer":
        return not item.nodeid.startswith(SLOW)
    return item.nodeid.startswith(FOR_COMPOSER_TOO) or "_on_back_ends.py" in item.nodeid or names_composer(item.path)


@functools.cache
def names_composer(path):
    return "composer" in path.read_text(encoding="utf-8").lower()


@pytest.fixture(scope="session")
def cache_home(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(autouse=True)
def clean_slate(tmp_path, monkeypatch, cache_home):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("devicesafe._core.configuration.sources.cache_dir", lambda: cache_home)
    for name in ("lightning", "lightning.pytorch", "pytorch_lightning"):
        logging.getLogger(name).setLevel(logging.ERROR)
    devicesafe.events(clear=True)
    suspects.forget()
    checked_before.forget()
    watch._history_at.cache_clear()
    remember_originals()
    torch.manual_seed(0)
    yield
    monkeypatch.undo()
    assert torch.get_default_dtype() == torch.float32
    assert leaks() == []


@pytest.fixture(autouse=True)
def swallowed():
    """The errors that checks have swallowed. A test that plants one asserts on this list, and then clears it."""
    with swallowed_errors() as errors:
        yield errors
    if errors:
        raise AssertionError(f"Checks swallowed {len(errors)} errors, the first of which is above.") from errors[0]


@pytest.fixture(scope="session")
def device(request):
    """The back end that `--device` names."""
    return importlib.import_module("tests.support.devices").start(request.config.getoption("--device"))


@pytest.fixture
def accelerator(request):
    """A real accelerator, or the one that `--accelerator` names, for tests marked `hardware`."""
    if name := request.config.getoption("--accelerator"):
        return importlib.import_module("tests.support.devices").start(name)
    if torch.cuda.is_available():
        return torch.device("cuda", 0)
    if sys.platform == "darwin" and torch.backends.mps.is_available():
        return torch.device("mps", 0)
    pytest.skip("no CUDA or mps device")


@pytest.fixture
def small_limits(monkeypatch):
    """Lower the sizes at which a call is cut, so that small tensors take the paths of large ones."""
    monkeypatch.setattr(snapshot, "WHOLE_ELEMENTS", 256)
    monkeypatch.setattr(slices, "SAMPLE_ELEMENTS", 256)
    monkeypatch.setattr(slices, "MAX_PART_BYTES", 600_000)
    monkeypatch.setattr(device_limits, "TILE_ELEMENTS", 8192)
    monkeypatch.setattr("devicesafe._verify.checker.SMALL_CALL", 128)
