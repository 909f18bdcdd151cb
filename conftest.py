"""Settings for the tests and for the examples in docstrings and docs."""

import gc
import os
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

import safeops as so
from safeops._engine import compat
from safeops._engine.backends import shortcuts

settings.register_profile(
    "seeded",
    derandomize=True,
    max_examples=int(os.environ.get("HYPOTHESIS_EXAMPLES", "25")),
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
torch.set_num_threads(1)
_HAS_GPU = torch.cuda.is_available()


def pytest_addoption(parser):
    parser.addoption(
        "--exhaustive",
        action="store_true",
        help="compile and export every record, in every dtype, and not just the core ones",
    )
    parser.addoption("--without-shortcuts", action="store_true", help="switch safeops/_cpu off")
    parser.addoption("--operator", help="run only the tests of this operator's records")
    parser.addoption("--device", help="test on this device alone, not on the CPU and any GPU")
    parser.addoption("--dtype", help="of the tests that take a dtype, run only this one's")
    parser.addoption("--instant", action="store_true", help="show each failure as it happens")
    parser.addoption("--resume", type=Path, help="list the tests that pass here, and omit those")


def pytest_configure(config):
    if config.getoption("--without-shortcuts"):
        shortcuts.REGISTERED.clear()
    if config.getoption("--instant") and not hasattr(config, "workerinput"):
        config.pluginmanager.register(_Instant())
    if path := config.getoption("--resume"):
        config.pluginmanager.register(_Resume(path, hasattr(config, "workerinput")))


def pytest_collection_finish():
    # Each full collection would walk all of torch and every test, and tracing sets off many.
    gc.freeze()
    gc.set_threshold(20_000)


class _Instant:
    def pytest_runtest_logreport(self, report):
        if report.failed:
            print(f"\n{report.nodeid}\n{report.longreprtext}", flush=True)


class _Resume:
    def __init__(self, path, is_worker):
        path.touch()
        self.path, self.is_worker, self.passed = path, is_worker, {*path.read_text().splitlines()}

    def pytest_collection_modifyitems(self, items):
        items[:] = [item for item in items if item.nodeid.partition("@")[0] not in self.passed]

    def pytest_runtest_logreport(self, report):
        if report.when == "call" and report.passed and not self.is_worker:
            with self.path.open("a") as file:
                print(report.nodeid.partition("@")[0], file=file)  # xdist adds its group


def _skip_if_on(mode, set_fusion=so.set_fusion):
    return pytest.skip("this torch is too old to fuse") if mode == "on" else set_fusion(mode)


@pytest.fixture(autouse=True)
def _same_start(doctest_namespace, monkeypatch):
    if not compat.CAN_FUSE:
        monkeypatch.setattr(so, "set_fusion", _skip_if_on)
    doctest_namespace.update(so=so, torch=torch)
    # Without a GPU, `torch.manual_seed` takes longer than most tests.
    (torch if _HAS_GPU else torch.default_generator).manual_seed(0)
    with so.set_fusion("off"):
        yield
