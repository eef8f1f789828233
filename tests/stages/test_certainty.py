import numpy as np
import pytest
from PIL import Image

from nearfab import api
from nearfab.core.errors import BadInput
from nearfab.data import LoadedDataset
from nearfab.runner.folder import DATASET, RunFolder
from nearfab.stages.certainty import certainty_of, recorded_rule
from nearfab.stages.unknown import unknown_images
from tests.hardware.frames import waves
from tests.stored_runs import unpack_0_2_0


def test_a_run_with_no_calibration_gets_one_and_new_settings_rebuild_nothing(tmp_path):
    run = unpack_0_2_0(tmp_path)
    folder, images = RunFolder(run), LoadedDataset.load(run / DATASET).test.images
    assert recorded_rule(folder) is None
    *real, blank = api.predict(np.concatenate([images, images[:1] * 0]), out=run)
    assert np.mean([each.sure for each in real]) > 0.8 and not blank.sure
    assert all(0 < each.probability <= 1 for each in real)

    before, bitstream = certainty_of(folder), (run / "bitstream/top.bin").stat().st_mtime_ns
    report = api.quantize(out=run, settings={"answer.keep": 0.5}, quiet=True).report
    assert certainty_of(folder).least_margin > before.least_margin
    assert report["certainty"]["rule"] == recorded_rule(folder)
    assert (run / "bitstream/top.bin").stat().st_mtime_ns == bitstream
    sure = sum(each.sure for each in api.predict(images, out=run))
    assert sure == sum(report["certainty"]["sure"][kind]["sure"] for kind in ("right", "wrong"))
    assert "Not sure" in (run / "report.html").read_text()


def test_unknown_images_are_split_and_a_bad_folder_is_named(make_job, tmp_path):
    dataset = LoadedDataset.load(unpack_0_2_0(tmp_path / "old") / DATASET)
    (things := tmp_path / "things" / "kitchen").mkdir(parents=True)
    run = make_job({"answer": {"unknown": things.parent}}, dataset).run
    (things / "notes.txt").write_text("not an image")
    with pytest.raises(BadInput, match="holds no images"):
        unknown_images(run)
    for number, picture in enumerate(waves(16, (40, 50, 3), np.random.default_rng(0))):
        Image.fromarray(picture).save(things / f"{number:02}.png")
    learned, held_out = unknown_images(run)
    assert (learned.shape, len(held_out)) == ((12, *dataset.shape), 4)
    assert (held_out[0] == dataset.preparation.file(things / "06.png")).all()
    (things / "broken.jpg").write_bytes(b"no")
    with pytest.raises(BadInput, match=r"broken\.jpg"):
        unknown_images(run)


@pytest.mark.parametrize(("name", "cause"), [("photos/other", "share images"), ("no", "no folder")])
def test_an_unknown_folder_that_is_missing_or_among_the_data_is_refused(tmp_path, name, cause):
    (tmp_path / "photos" / "other").mkdir(parents=True)
    settings = {"answer.unknown": tmp_path / name}
    with pytest.raises(BadInput, match=cause):
        api.train(tmp_path / "photos", out=tmp_path / "run", settings=settings)
