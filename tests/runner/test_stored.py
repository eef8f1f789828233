"""Run folders that users keep must go on opening. Never remake these; add one for a new format."""

import shutil
from pathlib import Path

import pytest

from nearfab import api
from nearfab.runner.folder import FORMAT
from tests.synthetic import patterns


@pytest.mark.parametrize("number", range(1, FORMAT + 1))
def test_a_stored_run_reports_predicts_and_carries_on(number, tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("stored") / f"format{number}.zip", tmp_path)
    result = api.report(tmp_path)
    assert result.accuracy == 1
    assert result.page.stat().st_size > 0
    found = api.predict(patterns(3, seed=9).images, out=tmp_path)
    assert [each.label for each in found] == ["one", "two", "three"]
    assert api.estimate(out=tmp_path).report["passed"]
