import json
import shlex
from dataclasses import replace

import numpy as np
import pytest

from nearfab.core.dataset import Dataset, Split
from nearfab.core.errors import GateFailed
from nearfab.core.network import INPUT, Conv, Network
from nearfab.core.onnx import write_onnx
from nearfab.stages import freeze
from nearfab.stages.accuracy_gate import judge
from tests.synthetic import make_dataset

DATA = make_dataset(classes=11, train=220, validation=22, test=22)


@pytest.mark.parametrize(
    ("labels", "answers", "least", "passes"),
    [
        ([0] * 95 + [1] * 5, [0] * 100, None, False),
        ([0] * 95 + [1] * 5, [0] * 96 + [1] * 4, None, True),
        ([0, 1, 2], [0, 1, 2], None, True),
        ([0] * 4, [0] * 4, None, True),
        ([0, 1] * 50, [0, 1] * 40 + [1, 0] * 10, 0.8, True),
        ([0, 1] * 50, [0, 1] * 40 + [1, 0] * 10, 0.81, False),
        ([0, 1] * 2500, [0, 1] * 1325 + [1, 0] * 1175, None, False),
        ([0, 1] * 2500, [0, 1] * 1325 + [1, 0] * 1175, 0.52, True),
    ],
)
def test_the_verdict_allows_for_uneven_and_tiny_splits(
    labels, answers, least, passes, make_job, tiny_dataset
):
    split = Split(np.zeros((len(labels), 8, 8, 1), np.uint8), np.array(labels))
    data = replace(tiny_dataset, validation=split, test=split)
    job, logits = make_job({"train": {"min_accuracy": least}}, dataset=data), np.eye(3)[answers]
    try:
        judge(job, logits, logits, "")
    except GateFailed:
        assert not passes
    else:
        assert passes


def nearest_mean(order, path, scale=1):
    """A model of pixels / `scale`, whose output n stands for the class order[n]."""
    means = np.stack([DATA.train.images[DATA.train.labels == n].mean(axis=0) for n in order], -1)
    weights, bias = means * scale / 1e4, -np.square(means).sum(axis=(0, 1, 2)) / 2e4
    layer = Conv(name="dense", inputs=(INPUT,), weights=weights, bias=bias)
    write_onnx(Network(DATA.shape, (layer,)), path)
    return path


def frozen(make_job, path, data, **settings):
    job = make_job({"train": settings}, dataset=data, model_kind="onnx", model_file=path)
    freeze.build(job)
    freeze.gate(job)
    return job


@pytest.mark.parametrize("order", [[0, 1, 10, *range(2, 10)], [*range(9), 10, 9]])
def test_outputs_in_another_order_fail_and_the_printed_order_passes(order, make_job, tmp_path):
    path = nearest_mean(order, tmp_path / "model.onnx")
    with pytest.raises(GateFailed, match="another order") as failure:
        frozen(make_job, path, DATA)
    (setting,) = shlex.split(str(failure.value).split("--set")[1])
    names = json.loads(setting.removeprefix("data.classes="))
    assert names == list(map(str, order))
    splits = (DATA.train, DATA.validation, DATA.test)
    renamed = Dataset(tuple(names), *(Split(s.images, np.argsort(order)[s.labels]) for s in splits))
    assert frozen(make_job, path, renamed).figures["balanced_accuracy"] == 1


def test_a_wrong_order_hides_no_wrong_scaling(make_job, tmp_path):
    path = nearest_mean([*range(1, 11), 0], tmp_path / "model.onnx", scale=255)
    data = replace(DATA, validation=DATA.train)
    with pytest.raises(GateFailed, match=r"train.scaling=0..1"):
        frozen(make_job, path, data)
    with pytest.raises(GateFailed, match="another order"):
        frozen(make_job, path, data, scaling="0..1")
