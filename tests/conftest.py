import os
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests.synthetic import make_dataset

pytest_plugins = ["tests.hardware.fixtures"]

settings.register_profile(
    "nearfab",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("nearfab")


def pytest_addoption(parser):
    parser.addoption("--port", help="run tests/device on the board at this serial port")


def pytest_configure(config):
    # No test downloads a backbone, or depends on those that this machine has.
    cache = tempfile.TemporaryDirectory()
    config.add_cleanup(cache.cleanup)
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_CACHE=cache.name)
    config.addinivalue_line("markers", "needs(*names): programs on PATH, or absolute paths")


def pytest_runtest_setup(item):
    for marker in item.iter_markers("needs"):
        for name in marker.args:
            if not (Path(name).exists() if Path(name).is_absolute() else shutil.which(name)):
                # CI installs everything, so there a skip would hide a fault.
                stop = pytest.fail if os.environ.get("NEARFAB_NO_SKIPS") else pytest.skip
                stop(f"{name} is not installed")


@pytest.fixture(scope="session")
def port(request):
    """The real board's serial port; None asks for a simulated board."""
    return request.config.getoption("--port")


@pytest.fixture(scope="session")
def tiny_dataset():
    return make_dataset()


@pytest.fixture
def make_job(tmp_path, tiny_dataset):
    """A Job for trying one stage alone. Put its inputs at `job.run.path(name)`."""
    from nearfab.core.board import load_board
    from nearfab.core.settings import Settings
    from nearfab.runner.folder import RunFolder
    from nearfab.runner.run import Run
    from nearfab.runner.stage import Job

    def make(settings=None, dataset=tiny_dataset, board="icebreaker", **choices):
        root, out, work, logs = folders = [tmp_path / n for n in ("run", "out", "work", "logs")]
        for folder in folders:
            folder.mkdir(exist_ok=True)
        parsed = Settings.parse(settings or {}, "test")
        run = Run(RunFolder(root), parsed, 0, load_board(board), **choices)
        run.dataset = dataset
        return Job(run, out, work, logs)

    return make
