"""Results that outlive a change: a real board's, the last bitstream, and an earlier version's."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from nearfab import api, data
from nearfab.core.board import BOARDS
from nearfab.core.errors import BadInput, GateFailed
from nearfab.runner import artifacts
from nearfab.stages.pipeline import PIPELINE
from tests.runner.toy_pipeline import ALL, OUT, RECIPE, artifacts_in, raising, report
from tests.synthetic import patterns, write_npz

pytestmark = pytest.mark.usefixtures("toy")


def board(is_healthy):
    def gate(job):
        level = "board" if job.run.port else "rtl"
        job.sections["device"] = {"simulated": not job.run.port, "level": level}
        if job.run.port == "missing":
            raise BadInput("Cannot open it.")
        if job.run.port and not is_healthy:
            raise GateFailed("Two images differ.")

    return gate


def board_verdict():
    found = report()
    return found["passed"], found["stages"]["device-test"]["passed"], found["device"]["simulated"]


@pytest.fixture
def failed_board(toy, builds):
    toy.gates["device-test"] = board(is_healthy=False)
    with pytest.raises(GateFailed):
        builds("data.npz", port="toy")


def test_a_real_boards_failure_stands_until_another_real_test(failed_board, toy, builds):
    for command in (api.bitstream, api.estimate, api.run, api.report):
        command()
        assert board_verdict() == (False, False, False)
    with pytest.raises(BadInput):
        api.run(port="missing")
    assert report()["stages"]["device-test"]["message"] == "Two images differ."
    assert "failed its last test" in artifacts.deployment_warnings(OUT, PIPELINE)[0]
    toy.gates["device-test"] = board(is_healthy=True)
    builds(port="toy")
    builds()
    assert board_verdict() == (True, True, False)


def test_a_real_boards_result_belongs_to_its_bitstream(failed_board, builds):
    shutil.rmtree(OUT / "bitstream")
    assert builds(command=api.bitstream) == ["bitstream"]
    assert board_verdict() == (False, False, False)
    builds(command=api.compile, settings={"firmware.max_multipliers": 4})
    assert board_verdict() == (False, False, False)
    builds()
    assert board_verdict() == (True, True, True)
    builds(settings={"firmware.max_multipliers": None})
    assert board_verdict() == (False, False, False)


def test_the_last_bitstream_that_passed_is_handed_out_until_a_new_one_passes(toy, builds):
    own = Path(shutil.copy(BOARDS / "upduino3.toml", "own.toml"))
    builds("data.npz", board=own)
    passed = (OUT / "bitstream/top.bin").read_bytes()
    toy.gates["bitstream"] = raising(GateFailed("Too slow."))
    for seed in range(1, 5):
        with pytest.raises(GateFailed):
            api.run(seed=seed, board="ulx3s-25f")
    own.unlink()
    moved = Path(shutil.move(OUT, "moved"))
    folder, built_for = artifacts.bitstream(moved)
    assert (folder / "top.bin").read_bytes() == passed
    assert built_for.chip.family == "ice40"
    assert "last one that passed" in artifacts.deployment_warnings(moved, PIPELINE)[0]
    del toy.gates["bitstream"]
    builds(out=moved)
    assert artifacts.bitstream(moved)[0] == moved.resolve() / "bitstream"
    assert not (moved / ".nearfab/last").exists()


def at_least(accuracy):
    def gate(job):
        assert (job.out / "model.keras").exists()
        if accuracy < (job.run.settings.train.min_accuracy or 0):
            raise GateFailed("Too low.")

    return gate


def test_a_gates_own_setting_reruns_that_gate_alone(done, toy, builds):
    toy.gates["train"] = at_least(0.9)
    before = artifacts_in()
    assert builds(settings={"firmware.rtl_images": 5}) == []
    assert toy.judged == ["compile"]
    for _ in range(2):
        with pytest.raises(GateFailed, match="train failed"):
            builds(settings={"train.min_accuracy": 0.95})
    assert not report()["passed"]
    assert builds(command=api.train, settings={"train.min_accuracy": 0.8}) == []
    assert "freeze's gate" in report()["warnings"][0]
    assert (builds(), toy.judged, report()["warnings"]) == ([], ["freeze"], [])
    assert artifacts_in() == before


def test_lowering_a_gate_does_not_train_again(toy, builds):
    toy.gates["train"] = at_least(0.9)
    for least in (0.99, 0.95):
        with pytest.raises(GateFailed):
            api.train("data.npz", settings={"train.min_accuracy": least})
        assert not (OUT / "model.keras").exists()
    api.train(settings={"train.min_accuracy": 0.9})
    assert toy.built == ["estimate", "train"]
    assert "message" not in report()["stages"]["train"]
    assert builds() == ALL[2:]


@pytest.fixture
def upgrade(monkeypatch):
    """Makes the folder an earlier version's: no key or stamp holds, and data is split otherwise."""

    def edit(path, **changes):
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))

    def upgrade():
        edit(OUT / ".nearfab/run.json", version="0.1.9", data_stamp="other")
        for path in OUT.glob(".nearfab/stages/*.json"):
            edit(path, key="other", made_with={"nearfab": "0.1.9"})
        load = data.load_dataset
        monkeypatch.setattr(data, "load_dataset", lambda s, seed, **more: load(s, seed + 1, **more))

    return upgrade


def test_an_upgrade_rebuilds_nothing_until_it_is_asked_to(done, upgrade, builds):
    before = artifacts_in()
    upgrade()
    assert builds() == builds("data.npz", seed=0) == []
    write_npz("data.npz")
    assert builds() == builds(shutil.copy("data.npz", "copy.npz")) == []
    assert artifacts_in() == before
    assert "0.1.9 made the results of data, estimate" in report()["warnings"][0]
    assert report()["stages"]["train"]["made_by"] == "0.1.9"
    assert builds(rebuild=True) == ALL
    assert (builds(rebuild=True), report()["warnings"]) == ([], [])


def test_a_later_stage_starts_from_kept_files_and_they_are_never_dropped(done, upgrade, builds):
    before = artifacts_in()
    upgrade()
    assert builds(settings={"quantize.weight_bits": 2}) == ALL[3:]
    for epochs in range(2, 6):
        assert builds(settings={"train.epochs": epochs}) == ALL[1:]
    assert builds(seed=1) == ALL
    assert builds(seed=0, settings={"train.epochs": None, "quantize.weight_bits": None}) == []
    assert artifacts_in() == before


def test_a_rebuild_does_without_a_source_that_is_gone(done, upgrade, builds):
    upgrade()
    Path("data.npz").unlink()
    assert builds() == []
    assert builds(command=api.train, rebuild=True) == ALL[:2]
    assert builds(rebuild=True) == ALL[2:]


def test_new_images_replace_a_kept_dataset(done, upgrade, builds):
    upgrade()
    more = patterns(400)
    np.savez("data.npz", x_train=more.images, y_train=more.labels)
    assert builds() == ALL


def test_images_that_may_only_be_read_differently_are_kept_unless_named(done, upgrade, builds):
    upgrade()
    write_npz("data.npz", seed=5)
    assert builds() == []
    assert builds("data.npz") == ALL


@pytest.mark.parametrize("name", ["net.toml", OUT / "architecture.toml"])
@pytest.mark.parametrize("edits", [1, 2])
def test_a_recipe_edited_before_the_upgrade_is_trained(upgrade, builds, name, edits):
    Path("net.toml").write_text(RECIPE.format(units=5))
    builds("data.npz", model="net.toml", command=api.train)
    if edits == 2:
        Path(name).write_text(RECIPE.format(units=6))
        builds(command=api.train)
    Path(name).write_text(RECIPE.format(units=7))
    upgrade()
    assert builds(command=api.train) == ["train"]


def test_a_board_that_failed_before_the_upgrade_has_still_failed(failed_board, upgrade, builds):
    shutil.rmtree(OUT / ".nearfab/observed")
    failure = OUT / ".nearfab/failure.json"
    failure.write_text(json.dumps(json.loads(failure.read_text()) | {"observed": None}))
    upgrade()
    assert builds(command=api.bitstream) == []
    assert board_verdict() == (False, False, False)


def test_known_faults_are_told_of_kept_results_alone(done, upgrade, builds, monkeypatch):
    def faults(folder, record):
        return ["It is unsafe."] * (record.stage == "bitstream")

    pipeline = replace(PIPELINE, known_faults=faults)
    monkeypatch.setattr(api, "PIPELINE", pipeline)
    assert artifacts.deployment_warnings(OUT, pipeline) == []
    upgrade()
    assert artifacts.deployment_warnings(OUT, pipeline) == ["It is unsafe."]
    assert "It is unsafe." in api.report().report["warnings"]
    builds(settings={"firmware.max_multipliers": 4})
    assert "It is unsafe." not in report()["warnings"]


def test_a_new_version_of_a_tool_rebuilds_only_when_asked(done, builds):
    path = OUT / ".nearfab/stages/train.json"
    record = json.loads(path.read_text())
    record["made_with"]["keras"] = "3.0"
    path.write_text(json.dumps(record))
    assert builds() == []
    assert builds(rebuild=True) == ["train"]
