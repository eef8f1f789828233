import json
import shutil

import numpy as np
import pytest

from nearfab.core.errors import BadInput
from nearfab.explore.compare import Paired, compare
from tests.stored_runs import unpack_0_2_0


@pytest.fixture
def runs(tmp_path):
    first = unpack_0_2_0(tmp_path)
    return first, shutil.copytree(first, tmp_path / "second")


def table(*runs):
    return {row[0]: row[1:] for row in compare(runs)}


def edit(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def test_the_test_pairs_the_images_that_are_shared_wherever_they_stand(runs):
    """The second run has 30 of the 36 images, in reverse, and gets 7 of those wrong."""
    private = runs[1] / ".nearfab"
    images, labels = (
        np.load(private / f"dataset/test_{name}.npy")[::-1] for name in ("images", "labels")
    )
    images[:6] ^= 1
    np.save(private / "dataset/test_images.npy", images)
    np.save(private / "dataset/test_labels.npy", labels)
    answers = ((labels + (np.arange(36) < 13)) % 3).tolist()
    edit(private / "stages/quantize.json", lambda it: it["detail"].update(predictions=answers))
    edit(private / "run.json", lambda it: it["given"]["train"].update(epochs=3))

    rows = table(*runs)
    assert rows["train.epochs"] == ["20", "3"]
    assert "estimate.max_macs" not in rows
    assert rows["Shared with the first"] == ["", "30"]
    assert rows["Gained, lost"] == ["", "0, 7"]
    assert rows["Difference"] == ["", "-23.33 points"]
    assert rows["Paired test"] == ["", "worse (p = 0.016)"]
    assert (rows["Frames/s"], rows["LUTs"]) == (["38,194"] * 2, ["1,202"] * 2)
    assert "simulated" in rows["Hardware figures"][0]


def test_images_prepared_differently_are_paired_by_name_for_the_same_source_only(runs):
    private = runs[1] / ".nearfab"
    np.save(private / "dataset/test_images.npy", np.zeros((36, 4, 4, 1), np.uint8))
    assert table(*runs)["Shared with the first"] == ["", "36"]
    edit(private / "run.json", lambda it: it["given"]["data"].update(source="mnist"))
    (runs[1] / "report.json").unlink()
    rows = table(*runs)
    assert rows["Shared with the first"] == ["", "0"]
    assert "Paired test" not in rows


@pytest.mark.parametrize(
    ("gained", "lost", "verdict"),
    [(0, 0, "within noise"), (5, 0, "within noise"), (6, 0, "better"), (10, 25, "worse")],
)
def test_verdicts(gained, lost, verdict):
    assert Paired(1000, gained, lost).verdict == verdict


def test_it_takes_two_runs(runs, tmp_path):
    for folders in (runs[:1], (runs[0], tmp_path / "missing")):
        with pytest.raises(BadInput):
            compare(folders)
