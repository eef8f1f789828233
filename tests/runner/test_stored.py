"""Run folders that users keep must go on opening. Never remake these; add one for a new format."""

import json
import shutil

import pytest

from nearfab import api, deployment
from nearfab.runner import artifacts
from nearfab.runner.folder import FORMAT, RunFolder
from nearfab.sim.pseudo_terminal import serve
from nearfab.stages.known_faults import known_faults
from tests.runner.toy_pipeline import artifacts_in
from tests.stored_runs import STORED, unpack_0_2_0
from tests.synthetic import patterns


@pytest.mark.parametrize("number", range(1, FORMAT + 1))
def test_a_stored_run_reports_predicts_and_carries_on(number, tmp_path):
    shutil.unpack_archive(STORED / f"format{number}.zip", tmp_path)
    before = artifacts_in(tmp_path)
    result = api.report(tmp_path)
    assert result.accuracy == 1
    assert result.page.stat().st_size > 0
    found = api.predict(patterns(3, seed=9).images, out=tmp_path)
    assert [each.label for each in found] == ["one", "two", "three"]
    assert api.quantize(out=tmp_path).report["passed"]
    assert artifacts_in(tmp_path) == before


@pytest.fixture
def old(tmp_path):
    return unpack_0_2_0(tmp_path)


def test_a_run_of_0_2_0_is_tested_and_bundled_as_it_is(old, tmp_path):
    before = artifacts_in(old), artifacts_in(old / ".nearfab/dataset")
    assert {"model.keras", "bitstream/top.bin"} <= set(before[0])
    assert "0.2.0 made the results" in api.run(out=old).report["warnings"][0]
    assert api.run(tmp_path / "data.npz", out=old).accuracy == 1
    with serve(*artifacts.bitstream(old)) as port:
        api.device_test(out=old, port=port, settings={"device.timeout_seconds": 60})
    report = api.report(old).report
    assert (report["passed"], report["device"]["level"]) == (True, "board")
    assert report["stages"]["device-test"]["mismatches"] == 0
    assert report["firmware"]["latency_ms"] == pytest.approx(1983 / 49.5e3)
    bundle = deployment.bundle(old, tmp_path / "bundle")
    assert (bundle / "top.bin").read_bytes() == before[0]["bitstream/top.bin"]
    assert (artifacts_in(old), artifacts_in(old / ".nearfab/dataset")) == before


def test_new_settings_start_from_the_files_of_0_2_0_and_leave_its_bitstream_at_hand(old, tmp_path):
    before = artifacts_in(old)
    settings = {"quantize.weight_bits": 8, "quantize.method": "post-training"}
    stages = api.quantize(out=old, settings=settings).report["stages"]
    assert [stage.get("made_by") for stage in stages.values()] == ["0.2.0"] * 3 + [None]
    assert (old / "model.keras").read_bytes() == before["model.keras"]
    bundle = deployment.bundle(old, tmp_path / "bundle")
    assert (bundle / "top.bin").read_bytes() == before["bitstream/top.bin"]
    api.run(out=old, settings=dict.fromkeys(settings))
    assert artifacts_in(old) == before


def test_misleading_results_of_0_2_0_are_named(old):
    folder = RunFolder(old)
    data, train = folder.record("data"), folder.record("train")
    assert known_faults(folder, data) == known_faults(folder, train) == []
    data.sections["data"]["warnings"] = ["Test images that are also training images flatter it."]
    train.figures |= {"accuracy": 0.9, "images": 100}
    assert "reads too high" in known_faults(folder, data)[0]
    unchecked = train.model_copy(
        update={"figures": {"method": "8 bits, from the ranges in the file"}}
    )
    assert "no check of its answers" in known_faults(folder, unchecked)[0]
    assert "nearest neighbours" in known_faults(folder, train)[0]


ULX3S = 'SITE "G2"; SITE "M1";'


@pytest.mark.parametrize(
    ("device", "fmax_mhz", "ecp5_pins", "word"),
    [
        ({}, 57.2, None, None),
        ({}, 57.0, None, "no margin"),
        ({"baud": 8_000_000}, 60, None, "8 Mbaud"),
        ({"board": "upduino3"}, 60, None, "DTR"),
        ({"clock_mhz": 100}, 101, ULX3S, "ESP32"),
        ({"clock_mhz": 100}, 101, ULX3S + 'SITE "L2";', None),
        ({"clock_mhz": 150}, 160, "", "block RAM"),
    ],
)
def test_unsafe_bitstreams_of_0_2_0_are_named(old, device, fmax_mhz, ecp5_pins, word):
    folder, described = RunFolder(old), old / "bitstream/device.json"
    record = folder.record("bitstream")
    record.sections["firmware"]["fmax_mhz"] = fmax_mhz
    described.write_text(json.dumps(json.loads(described.read_text()) | device))
    if ecp5_pins is not None:
        del record.files["bitstream/top.pcf"]
        (old / "bitstream/top.pcf").rename(old / "bitstream/top.lpf").write_text(ecp5_pins)
    assert [word in fault for fault in known_faults(folder, record)] == [True] * bool(word)
