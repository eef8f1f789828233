import pytest

from nearfab import api
from nearfab.stages import pipeline
from tests.runner.toy_pipeline import ALL, ToyPipeline
from tests.synthetic import write_npz


@pytest.fixture
def toy(tmp_path, monkeypatch):
    toy = ToyPipeline()
    monkeypatch.setattr(pipeline, "_stage", toy.stage)
    monkeypatch.setattr(pipeline, "with_calibration", lambda stage: stage)
    monkeypatch.setattr(
        "nearfab.report.page.write_report", lambda out: (out / "report.html").touch()
    )
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    write_npz("data.npz")
    return toy


@pytest.fixture
def builds(toy):
    """Runs a command, and says which stages it built."""

    def builds(*data, command=api.run, **options):
        toy.built.clear()
        toy.judged.clear()
        command(*data, **options)
        return list(toy.built)

    return builds


@pytest.fixture
def done(builds):
    assert builds("data.npz") == ALL
