from dataclasses import replace

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from nearfab.core import reference
from nearfab.core.errors import BadInput, GateFailed
from nearfab.core.onnx import read_onnx, write_onnx
from nearfab.stages import freeze
from tests.synthetic import make_dataset

COLOUR = make_dataset((4, 6, 3))


def nearest_mean(inputs, labels):
    """The weights and biases of a classifier that needs its inputs on the right scale."""
    flat = inputs.reshape(len(inputs), -1)
    means = np.stack([flat[labels == label].mean(axis=0) for label in np.unique(labels)], axis=1)
    return (means / flat.var()).astype("f"), (-(means**2).sum(axis=0) / 2 / flat.var()).astype("f")


def save_keras(path, weights, bias, activation="softmax"):
    import keras

    dense = keras.layers.Dense(len(bias), activation)
    model = keras.Sequential([keras.Input((4, 6, 3)), keras.layers.Flatten(), dense])
    dense.set_weights([weights, bias])
    model.save(path)
    return path


@pytest.fixture
def frozen(make_job):
    def run(path, data=COLOUR, **settings):
        kind = path.suffix.removeprefix(".")
        job = make_job({"train": settings}, dataset=data, model_kind=kind, model_file=path)
        freeze.build(job)
        freeze.gate(job)
        return job

    return run


def test_a_changed_weight_fails_the_gate(make_job):
    job = make_job({"train": {"scaling": "0..1"}}, dataset=COLOUR)
    save_keras(job.run.path("model.keras"), *nearest_mean(*vars(COLOUR.train).values()), None)
    freeze.build(job)
    freeze.gate(job)
    assert job.figures["accuracy"] == 1
    network = read_onnx(job.out / "frozen.onnx")
    weights = network.layers[0].weights.copy()
    weights[0, 0, 0, 0] += weights.std() / 4
    changed = replace(network.layers[0], weights=weights)
    write_onnx(replace(network, layers=(changed,)), job.out / "frozen.onnx")
    with pytest.raises(GateFailed, match=r"differs from model\.keras"):
        freeze.gate(job)


@pytest.mark.parametrize(
    ("name", "scaled"),
    [
        ("0..1", lambda images: images / 255),
        ("caffe", lambda images: images[..., ::-1] - [103.939, 116.779, 123.68]),
    ],
)
def test_a_wrong_scaling_fails_and_the_hinted_one_is_exact(name, scaled, frozen, tmp_path):
    # Classes that differ in brightness and hue alone.
    tints = np.array([[60, 80, 100], [100, 130, 160], [160, 130, 100]], np.uint8)
    data = replace(
        COLOUR,
        **{
            part: replace(split, images=split.images // 16 + tints[split.labels, None, None])
            for part in ("train", "validation", "test")
            if (split := getattr(COLOUR, part))
        },
    )
    weights, bias = nearest_mean(scaled(data.train.images), data.train.labels)
    path = save_keras(tmp_path / "mine.keras", weights, bias)
    with pytest.raises(GateFailed, match=f"--set train.scaling={name}$"):
        frozen(path, data)
    network = read_onnx(frozen(path, data, scaling=name).out / "frozen.onnx")
    expected = scaled(data.test.images).reshape(60, -1) @ weights + bias
    np.testing.assert_allclose(reference.logits(network, data.test.images), expected, atol=1e-3)


@pytest.mark.parametrize("dims", [[7, 3, 4, 6], ["n", 3, "rows", "columns"]])
def test_a_channels_first_onnx_with_its_own_statistics(dims, frozen, tmp_path):
    mean, spread = [0.4, 0.5, 0.6], [0.2, 0.3, 0.25]
    inputs = ((COLOUR.train.images / 255 - mean) / spread).transpose(0, 3, 1, 2)
    weights, bias = nearest_mean(inputs, COLOUR.train.labels)
    graph = helper.make_graph(
        [helper.make_node("Conv", ["x", "w", "b"], ["c"]), helper.make_node("Flatten", "c", "y")],
        "mine",
        [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, dims)],
        [helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, [dims[0], 3])],
        [
            numpy_helper.from_array(weights.T.reshape(3, 3, 4, 6), "w"),
            numpy_helper.from_array(bias, "b"),
        ],
    )
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 13)])
    onnx.save(model, path := tmp_path / "mine.onnx")
    job = frozen(path, scaling="0..1", scaling_mean=mean, scaling_std=spread)
    assert job.figures["accuracy"] == 1


def test_one_sigmoid_serves_two_classes_and_no_more(frozen, tmp_path):
    data = make_dataset((4, 6, 3), classes=2)
    weights, bias = map(np.diff, nearest_mean(data.train.images, data.train.labels))
    path = save_keras(tmp_path / "mine.keras", weights, bias, "sigmoid")
    assert frozen(path, data).figures["accuracy"] == 1
    with pytest.raises(BadInput, match="1 output, but the data has 3 classes"):
        frozen(path)
