"""The runner's promises, on toy stages. tests/test_pipeline.py has the real ones."""

import errno
import itertools
import json
import os
import shutil
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest

from nearfab import api
from nearfab.core.board import BOARDS
from nearfab.core.errors import BadInput, DoesNotFit, GateFailed
from nearfab.runner import artifacts
from nearfab.runner.folder import RunFolder
from nearfab.runner.runner import MAX_REPLANS
from nearfab.runner.stage import Replan
from tests.runner.toy_pipeline import ALL, OUT, RECIPE, raising, report, visible
from tests.synthetic import patterns, write_npz

pytestmark = pytest.mark.usefixtures("toy")


def test_a_bare_command_continues_the_run_and_repeats_nothing(builds):
    assert builds("data.npz", command=api.estimate, settings={"train.epochs": 2}) == ALL[:1]
    assert builds(command=api.quantize) == ALL[1:4]
    assert builds() == ALL[4:]
    assert builds() == []
    assert report()["run"]["settings"]["train.epochs"] == 2
    assert list(report()["stages"]) == ALL


def test_a_setting_rebuilds_from_its_stage_and_going_back_is_free(done, builds):
    before = visible()
    assert builds(settings={"quantize.weight_bits": 4}) == ALL[3:]
    assert builds(settings={"quantize.weight_bits": None}) == []
    assert visible() == before


def test_stale_results_leave_the_folder_even_when_nothing_is_built(done, builds):
    assert builds(command=api.train, settings={"quantize.weight_bits": 4}) == []
    assert list(report()["stages"]) == ALL[:3]
    assert not (OUT / "bitstream").exists()
    with pytest.raises(BadInput, match="has no bitstream"):
        artifacts.output(RunFolder(OUT), "bitstream")


def test_data_counts_by_its_content(done, builds):
    write_npz("data.npz")
    assert builds() == []
    times = Path("data.npz").stat()
    write_npz("data.npz", seed=5)
    os.utime("data.npz", ns=(times.st_atime_ns, times.st_mtime_ns))
    assert builds() == ALL


def test_changed_recipe_board_and_config_files_are_noticed(builds):
    recipe, board, config = Path("net.toml"), Path("board.toml"), Path("config.toml")
    recipe.write_text(RECIPE.format(units=5))
    shutil.copy(BOARDS / "icebreaker.toml", board)
    config.write_text("train.epochs = 2")
    assert builds("data.npz", model=recipe, board=board, config=config) == ALL[1:]
    recipe.write_text(RECIPE.format(units=6))
    assert builds() == ALL[1:]
    assert (OUT / "architecture.toml").read_text() == recipe.read_text()
    config.write_text("train.epochs = 3")
    assert builds() == ALL[1:]
    board.write_text(board.read_text().replace("dsps = 8", "dsps = 4"))
    with pytest.raises(BadInput, match="has changed"):
        artifacts.board_as_built(RunFolder(OUT))
    assert builds() == ALL[4:]


@pytest.mark.parametrize("model", ["estimate", "lenet5"])
def test_an_edited_architecture_is_used_and_never_overwritten(builds, model):
    builds("data.npz", model=model, command=api.train)
    edited = RECIPE.format(units=9)
    (OUT / "architecture.toml").write_text(edited)
    assert builds() == ALL[1:]
    assert builds(write_npz("other.npz", seed=5)) == ALL[1:]
    builds(model="lenet5", command=api.train)
    assert builds(command=api.train) == []
    assert (OUT / "architecture.toml").read_text() == edited
    (OUT / "architecture.toml").unlink()
    assert builds(model="estimate", command=api.estimate) == ["estimate"]


def test_the_estimated_architecture_can_be_named_as_the_model(done, builds):
    assert builds(model=OUT / "architecture.toml") == []
    assert builds(seed=1) == ALL[1:]
    assert (OUT / "architecture.toml").exists()


@pytest.mark.parametrize("name", ["model.keras", "hls/project.cpp", "bitstream/top.bin"])
def test_a_changed_output_fails_its_stage_until_it_is_deleted(done, builds, name):
    stage = RunFolder(OUT).maker(name.split("/")[0]).stage
    (OUT / name).write_text("changed")
    for _ in range(2):
        with pytest.raises(GateFailed, match=f"{stage} failed.*{name}"):
            api.run()
        Path("data.npz").touch()
    assert list(report()["stages"])[-1] == stage
    assert not report()["passed"]
    (OUT / name).unlink()
    assert builds() == [stage]
    assert report()["passed"]


def test_what_the_user_put_in_an_output_folder_survives_rebuilds(done, builds):
    (OUT / "hls/notes.txt").write_text("mine")
    for bits in range(2, 8):
        builds(settings={"quantize.weight_bits": bits})
    assert [path.read_text() for path in OUT.rglob("notes.txt")] == ["mine"]
    assert len(list(OUT.glob(".nearfab/earlier/quantize/*"))) == 2


def test_a_failed_gate_publishes_nothing_stops_the_road_and_is_reported(toy):
    def gate(job):
        job.figures["mismatches"] = 3
        raise GateFailed("Three differ.")

    toy.gates["compile"] = gate
    with pytest.raises(GateFailed, match=r"^compile failed\. Three differ"):
        api.run("data.npz")
    assert toy.built == ALL[:5]
    entry = report()["stages"]["compile"]
    assert (entry["passed"], entry["mismatches"], entry["message"]) == (False, 3, "Three differ.")
    assert (OUT / "report.html").exists()
    assert not (OUT / "rtl").exists()


BAD_INPUT = {
    "missing.npz": {"data": "missing.npz"},
    "icebreaker": {"board": "icebraker"},
    "lenet5": {"model": "lenet"},
    "no file": {"model": "missing.onnx"},
    "not ONNX": {"model": "empty.onnx"},
    "missing.toml": {"config": "missing.toml"},
    "did you mean train.epochs": {"settings": {"epochs": 3}},
    "did you mean quantize.weight_bits": {"settings": {"quantise.weight_bits": 3}},
    "train.epochs": {"settings": {"train.epochs": -1}},
    "would replace": {"settings": {"firmware.plan": OUT / "rtl/core.v"}},
}


@pytest.mark.parametrize("message", BAD_INPUT)
def test_bad_input_changes_nothing(done, builds, message):
    Path("empty.onnx").touch()
    before = visible()
    with pytest.raises(BadInput, match=message):
        api.run(**BAD_INPUT[message])
    assert visible() == before
    assert builds() == []


def test_bad_input_leaves_no_folder_behind():
    with pytest.raises(BadInput):
        api.run("missing.npz")
    assert not Path("build").exists()


def test_bad_input_that_a_stage_finds_changes_nothing_either(done, toy, builds):
    before = visible()
    toy.gates["estimate"] = raising(BadInput("No."))
    with pytest.raises(BadInput):
        api.run(write_npz("other.npz", seed=5))
    assert visible() == before
    assert builds() == []


def test_a_model_too_large_for_the_board_trains_and_freezes_but_goes_no_further(toy, builds):
    Path("huge.toml").write_text(RECIPE.format(units=20_000))
    builds = partial(builds, board="upduino3")
    with pytest.raises(DoesNotFit):
        api.run("data.npz", model="huge.toml", board="upduino3")
    assert toy.built == []
    assert builds("data.npz", model="huge.toml", command=api.freeze) == ["train", "freeze"]
    assert "cannot go on to quantize" in report()["warnings"][0]


def test_an_hls_only_board_ends_at_compile(builds):
    Path("big.toml").write_text(
        '[chip]\nfamily = "xilinx"\nluts = 900000\ndsps = 6000\nbrams = 4000\nclock_mhz = 200\n'
        '[part]\ndevice = "xcvu9p"\nmax_clock_mhz = 500\n'
    )
    assert builds("data.npz", board="big.toml") == ALL[:5]
    with pytest.raises(BadInput, match="HLS-only"):
        api.device_test()


def overflowing_above(limit):
    def gate(job):
        share = job.run.settings.firmware.logic_share or 0.9
        if share > limit:
            raise Replan("Too full.", share - 0.1)

    return gate


def test_an_overflow_is_planned_again_and_the_new_plan_is_remembered(toy, builds):
    toy.gates["bitstream"] = overflowing_above(0.75)
    assert builds("data.npz")[4:] == ["compile", "bitstream"] * 3 + ["device-test"]
    assert report()["passed"]
    assert "logic_share = 0.7" in report()["stages"]["compile"]["warnings"][0]
    assert builds() == []


def test_planning_again_is_bounded(toy):
    toy.gates["bitstream"] = overflowing_above(0)
    with pytest.raises(GateFailed, match="bitstream failed"):
        api.run("data.npz")
    assert toy.built.count("bitstream") == 1 + MAX_REPLANS


def test_an_overflow_with_no_smaller_plan_fails_the_bitstream(toy):
    def compile_gate(job):
        if job.run.settings.firmware.logic_share:
            raise DoesNotFit("Nothing smaller.")

    toy.gates |= {"bitstream": overflowing_above(0), "compile": compile_gate}
    with pytest.raises(GateFailed, match=r"bitstream failed.*Nothing smaller"):
        api.run("data.npz")
    assert [stage["passed"] for stage in report()["stages"].values()] == [True] * 5 + [False]


def test_a_real_board_is_tested_every_time(done, builds):
    assert [builds(port="toy") for _ in range(2)] == [["device-test"]] * 2


def test_other_files_in_the_folder_are_left_alone(builds):
    mine = {"notes.txt": b"1", "logs/train.log": b"2", "rtl/mine.v": b"3"}
    for name, content in mine.items():
        (OUT / name).parent.mkdir(parents=True, exist_ok=True)
        (OUT / name).write_bytes(content)
    with pytest.raises(BadInput, match="rtl is in the way"):
        api.run("data.npz")
    assert visible() == mine
    assert builds("data.npz", command=api.quantize) == ALL[:4]
    assert visible().items() >= mine.items()


def test_a_second_run_in_the_same_folder_is_turned_away(toy, builds):
    def intrude(job):
        with pytest.raises(BadInput, match="Another nearfab"):
            api.run(seed=1)

    toy.gates["train"] = intrude
    assert builds("data.npz") == ALL
    assert builds() == []


def test_a_moved_folder_carries_on_without_its_inputs(builds):
    Path("net.toml").write_text(RECIPE.format(units=5))
    builds("data.npz", model="net.toml", command=api.train)
    moved = shutil.move(OUT, "../un dossier déplacé")
    Path("data.npz").unlink()
    Path("net.toml").unlink()
    assert builds(out=moved) == ALL[2:]
    with pytest.raises(BadInput, match=r"net\.toml"):
        api.run(out=moved, model="net.toml")


def test_a_copied_project_follows_its_own_data(done, builds, monkeypatch):
    monkeypatch.chdir(shutil.copytree(".", "../copy"))
    assert builds() == []
    write_npz("data.npz", seed=5)
    assert builds() == ALL


def test_work_outlives_an_interruption_for_the_same_inputs_only(toy):
    found = []

    def gate(job):
        found.append((job.work / "checkpoint").exists())
        (job.work / "checkpoint").touch()
        raise KeyboardInterrupt

    toy.gates["train"] = gate
    for epochs in (2, 2, 3):
        with pytest.raises(KeyboardInterrupt):
            api.run("data.npz", settings={"train.epochs": epochs})
    assert found == [False, True, False]


def test_a_disk_that_fills_at_any_step_loses_nothing(done, builds, monkeypatch):
    """From some rename on, none works: which is also all that a kill leaves behind."""
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    change = {"settings": {"firmware.max_multipliers": 4}}
    expected = shutil.copytree(OUT, Path("expected"))
    api.run(out=expected, **change)
    for allowed in itertools.count():
        out, renames = shutil.copytree(OUT, Path(f"try{allowed}")), itertools.count()

        def rename(*paths, real=os.replace, renames=renames, allowed=allowed):
            if next(renames) >= allowed:
                raise OSError(errno.ENOSPC, "No space left on device")
            real(*paths)

        with monkeypatch.context() as patch:
            patch.setattr(os, "rename", rename)
            patch.setattr(os, "replace", rename)
            try:
                api.run(out=out, **change)
                break
            except OSError:
                pass
        assert set(builds(out=out, **change)) <= set(ALL[4:])
        assert visible(out) | {"report.json": 0} == visible(expected) | {"report.json": 0}
        assert builds(out=out, settings={"firmware.max_multipliers": None}) == []
    assert allowed > 20


def test_a_library_that_trips_over_a_full_disk_is_not_called_a_fault(toy, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=0))
    toy.gates["train"] = raising(RuntimeError("Unable to synchronously flush"))
    with pytest.raises(OSError, match="No space left"):
        api.run("data.npz")


def test_arrays_make_a_run_that_any_command_continues(builds):
    train, test = patterns(300), patterns(60, seed=1)
    arrays = (train.images, train.labels), (test.images, test.labels)
    assert builds(arrays, command=api.train) == ALL[:2]
    with pytest.raises(BadInput):
        api.run((train.images, train.labels[:5]))
    assert builds() == ALL[2:]
    assert builds(arrays) == builds("data.npz") == []
    assert not list(OUT.glob(".nearfab/inputs/*"))


def test_a_slow_clock_is_planned_for_from_compile_on(toy, builds):
    def gate(job):
        if job.run.board.chip.clock_mhz > 20:
            raise Replan("Too slow.", clock_mhz=20)

    toy.gates["bitstream"] = gate
    assert builds("data.npz") == [*ALL[:6], *ALL[4:]]
    assert builds() == []


def test_ctrl_c_inside_another_error_is_no_failure(toy):
    error = ImportError("initialization failed")
    error.__cause__ = KeyboardInterrupt()
    toy.gates["train"] = raising(error)
    with pytest.raises(KeyboardInterrupt):
        api.run("data.npz")
    assert list(report()["stages"]) == ["estimate"]


def test_a_folder_from_a_newer_version_is_refused(done):
    state = OUT / ".nearfab/run.json"
    state.write_text(json.dumps({"format": 99}))
    with pytest.raises(BadInput, match="Upgrade nearfab"):
        api.run()


def test_noise_goes_to_the_log(toy, capfd):
    def gate(job):
        print("from Python")
        os.write(2, b"from C++")

    toy.gates["train"] = gate
    api.train("data.npz")
    shown = "".join(capfd.readouterr())
    assert "train: passed" in shown
    assert "from" not in shown
    log = (OUT / ".nearfab/logs/train.log").read_text()
    assert "from Python" in log
    assert "from C++" in log
