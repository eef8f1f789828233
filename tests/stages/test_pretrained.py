import json
import shutil
from dataclasses import replace

import numpy as np
import pytest

from nearfab import BadInput, api
from nearfab.core.recipe import load_recipe
from nearfab.stages.estimate import OUTPUT, STAGE
from tests import backbones


def test_with_no_network_it_trains_from_scratch_and_says_so(make_job, caplog):
    dataset = replace(backbones.tinted_dataset(), train=backbones.noise())
    job = make_job({"estimate": {"max_macs": 200_000}}, dataset)
    STAGE.build(job)
    assert load_recipe(job.out / OUTPUT).pretrained is None
    (warning,) = job.figures["warnings"]
    assert "Cannot download timm/" in warning and "trained from scratch" in warning
    assert warning in caplog.text


def test_a_folder_sets_the_size_and_is_credited(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NEARFAB_CACHE", str(tmp_path / "cache"))
    backbones.save(tmp_path / "net")
    images = backbones.tinted(90, side=70)
    np.savez("photos.npz", x_train=images.images, y_train=images.labels)
    run, settings = tmp_path / "run", {"estimate.pretrained": "net", "estimate.max_macs": 250_000}

    def report(*data, **options):
        api.estimate(*data, out=run, **options)
        return json.loads((run / "report.json").read_text())

    first, recipe = report("photos.npz", settings=settings), load_recipe(run / OUTPUT)
    assert first["data"]["shape"] == [48, 48, 3]
    assert (recipe.image_size, recipe.image_fit) == ((48, 48), "stretch")
    credit = first["stages"]["estimate"]["pretrained"]
    assert (credit["source"], credit["licence"]) == (str(tmp_path / "net"), "cc0-1.0")
    page = (run / "report.html").read_text()
    assert credit["sha256"] in page and "cc0-1.0" in page and "False labels by the backbone" in page

    (run / OUTPUT).write_text((text := (run / OUTPUT).read_text()).replace("Estimated", "Edited"))
    assert report()["data"]["shape"] == [48, 48, 3]
    (run / OUTPUT).unlink()
    report()
    assert (run / OUTPUT).read_text() == text

    (tmp_path / "photos.npz").unlink()
    smaller = report(settings={"estimate.max_macs": 200_000})
    assert smaller["data"]["shape"] == [48, 48, 3] and smaller["network"]["macs"] <= 200_000
    shutil.rmtree(tmp_path / "net")
    assert report()["stages"]["estimate"] == smaller["stages"]["estimate"]
    with pytest.raises(BadInput, match="neither a folder nor a name"):
        report(settings={"estimate.max_macs": 300_000})
