import numpy as np
import onnx
import onnxruntime
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nearfab.core import reference
from nearfab.core.errors import BadInput
from nearfab.core.integer import lower
from nearfab.core.onnx import read_onnx
from nearfab.core.onnx.load import model_files
from nearfab.core.onnx.read import from_onnx
from nearfab.core.onnx.write import to_onnx
from tests.core.onnx.models import brevitas_style, model, noise, quant
from tests.executors import qonnx_logits
from tests.strategies import random_images, random_network

PLANES = (1, 3, 7, 6)


def assert_reads_exactly(proto, shape=(7, 6, 3), feed=lambda images: np.moveaxis(images, -1, 1)):
    images = random_images(shape, 4)
    session = onnxruntime.InferenceSession(proto.SerializeToString())
    results = [session.run(None, {"x": feed(np.float32([image]))})[0].ravel() for image in images]
    network = from_onnx(proto, shape)
    assert network.input_shape == shape
    np.testing.assert_allclose(reference.logits(network, images), results, rtol=1e-4, atol=1e-2)


@given(
    operator=st.sampled_from(
        ["MaxPool <", "AveragePool <", "AveragePool <count_include_pad=1,", "Conv <"]
    ),
    kernel=st.integers(1, 4),
    stride=st.integers(1, 3),
    padding=st.sampled_from(["VALID", "SAME_UPPER", "SAME_LOWER"]),
)
def test_automatic_padding(operator, kernel, stride, padding):
    stride = min(stride, kernel)  # ONNX Runtime cannot pad by less than nothing.
    window = f'kernel_shape=[{kernel},3], strides=[{stride},2], auto_pad="{padding}">'
    inputs = "(c, w)" if "Conv" in operator else "(c)"
    nodes = f"c = Sub (x, half) y = {operator} {window} {inputs}"
    assert_reads_exactly(model(PLANES, nodes, half=128, w=noise(2, 3, kernel, 3)))


def test_explicit_zeros_can_win_a_maximum():
    nodes = "n = Neg (x) p = Pad (n, pads) y = MaxPool <kernel_shape=[2,2]> (p)"
    assert_reads_exactly(model(PLANES, nodes, pads=np.array([0, 0, 1, 0, 0, 0, 0, 1])))


def test_rows_and_columns_may_swap_places():
    nodes = "t = Transpose <perm=[0,1,3,2]> (x) y = Conv <strides=[2,1], pads=[1,0,0,2]> (t, w)"
    assert_reads_exactly(model(PLANES, nodes, w=noise(2, 3, 2, 3)))


@pytest.mark.parametrize("order", [[0, 1, 2], [2, 1, 0], [1]])
def test_colour_planes_keep_their_order(order):
    nodes = "g = Gather <axis=1> (x, order) y = Conv (g, w)"
    assert_reads_exactly(model(PLANES, nodes, order=np.array(order), w=noise(2, len(order), 2, 2)))


def test_the_data_settles_a_flat_or_open_input():
    flat = model(("n", 126), "y = MatMul (x, w)", w=noise(126, 3))
    assert_reads_exactly(flat, feed=lambda images: images.reshape(1, -1))
    open_ended = model(("n", 3, "h", "w"), "y = GlobalAveragePool (x)")
    assert_reads_exactly(open_ended)
    with pytest.raises(BadInput, match="size of its input open"):
        from_onnx(open_ended)


@pytest.mark.parametrize(
    ("prefix", "scale", "offset"),
    [
        ("", 1 / 256, 0),
        ("", 1 / 255, 0),
        ("", 1 / 127.5, -1),
        ("", [1 / 255, 1 / 300, 1 / 200], [-0.4, -0.5, -0.6]),
        ("scaled = Div (x, full_scale)", 1, 0),
    ],
)
def test_others_qonnx_is_exact_and_scaled_once(prefix, scale, offset):
    proto = brevitas_style(prefix, "scaled" if prefix else "x")
    images = random_images((6, 8, 3), 20)
    expected = qonnx_logits(proto, np.moveaxis(images * np.array(scale) + offset, -1, 1))
    network = from_onnx(proto, None, scale, offset)
    np.testing.assert_array_equal(reference.logits(network, images), expected)
    # What is written takes raw pixels, so reading it back must not scale them again.
    np.testing.assert_array_equal(reference.logits(from_onnx(to_onnx(network)), images), expected)
    assert len(np.unique(expected)) > 50


@pytest.mark.parametrize("mode", ["ROUND", "FLOOR"])
def test_a_float_bias_is_exact_in_few_bits(mode):
    nodes = quant("a", "x", 1, 8, 0) + "c = Conv (a, w, b)" + quant("y", "c", 2, 9, mode=mode)
    bias = np.float32([0.3, -1e-12, 1e-12, 1, -7.77])
    network = from_onnx(model((1, 1, 16, 16), nodes, w=np.ones((5, 1, 1, 1), np.float32), b=bias))
    pixels = np.arange(256).reshape(1, 16, 16, 1)
    rounded = (np.rint if mode == "ROUND" else np.floor)((pixels + np.float64(bias)) / 2) * 2
    np.testing.assert_array_equal(reference.maps(network, pixels)["make_c"], rounded)
    assert lower(network).layers[0].tail.total.bits <= 11


def test_activations_may_have_a_scale_for_each_channel():
    scales = np.float32([1, 4, 16]).reshape(3, 1, 1)
    proto = model(PLANES, quant("a", "x", "scales", 5) + "y = Flatten (a)", 126, scales=scales)
    images = random_images((7, 6, 3), 4)
    expected = qonnx_logits(proto, np.moveaxis(images, -1, 1))
    np.testing.assert_array_equal(reference.logits(from_onnx(proto), images), expected)


@pytest.mark.parametrize(
    ("nodes", "complaint"),
    [
        ("y = Sin (x)", r"'make_y' \(Sin\) has no counterpart in hardware: use"),
        ("c = Concat <axis=2> (x, x) y = Conv (c, w)", "'make_y'.*reshaped"),
        ("c = Conv (x, w) y = Concat <axis=1> (x, c)", "joins maps of different sizes"),
        ("y = Concat <axis=1> (x, w)", "joins a constant"),
        ("t = Transpose <perm=[0,3,2,1]> (x) r = Reshape (t, same) y = Mul (x, r)", "or layout"),
        ("f = Flatten (x) s = Softmax (f) y = Relu (s)", "'make_y'.*follows a softmax"),
        ("y = Softmax <axis=1> (x)", "not over all of the logits"),
        ('p = Pad <mode="reflect"> (x, pads) y = Conv (p, w)', "other than zeros"),
        ("r = Reshape (x, shape) y = Conv (r, w)", "'make_y'.*reshaped"),
        ("m = Mul (x, picture) y = Conv (m, w)", "from pixel to pixel"),
        ("y = ReduceMean <axes=[1]> (x)", "other than all rows and columns"),
        ("y = Cast <to=6> (x)", "changes the type"),
        ("y = Conv (x, missing)", "malformed"),
        ("y = Conv (x, broken)", "not finite"),
        ("y = Pad (x, huge_pads)", "past the limit"),
        ("t = Transpose (row) c = Add (t, row) y = Add (x, c)", "'make_c'.*past the limit"),
        ("c = ConstantOfShape (huge) y = Add (x, c)", "past the limit"),
        (quant("y", "x", -1, 8), "not a positive number"),
        (quant("y", "x", 2, 8, mode="HALF_UP"), "use ROUND or FLOOR"),
        (quant("y", "x", 1, 2.5), "from 1 to 32"),
        (quant("a", "x", 2, 4) + "y = Conv (a, w)", "'make_y' has weights wider than"),
    ],
)
def test_refusals_name_the_node_and_the_way_out(nodes, complaint):
    proto = model(
        PLANES,
        nodes,
        w=noise(2, 3, 3, 3),
        broken=np.full((2, 3, 3, 3), np.nan, np.float32),
        picture=noise(7, 6),
        row=noise(1, 5000),
        pads=np.array([0, 0, 1, 1, 0, 0, 1, 1]),
        huge_pads=np.array([0, 0, 0, 0, 0, 0, 30_000, 30_000]),
        shape=np.array([1, 3, 6, 7]),
        same=np.array(PLANES),
        huge=np.array([1 << 20, 1 << 20]),
    )
    with pytest.raises(BadInput, match=complaint):
        from_onnx(proto)


def test_a_huge_input_is_refused_before_memory_is_spent():
    with pytest.raises(BadInput, match="past the limit"):
        from_onnx(model((1, 3, 1 << 20, 1 << 20), "y = Relu (x)"))


def test_names_become_distinct_identifiers():
    proto = model(PLANES, "a = Conv (x, w) b = Conv (a, w) y = Conv (b, w)", w=noise(3, 3, 2, 2))
    for node, name in zip(proto.graph.node, ('/0/é "*/', "Input", "input"), strict=True):
        node.name = name
    assert [conv.name for conv in from_onnx(proto).convs[:3]] == ["layer0", "Input_2", "input_3"]


@given(st.data())
def test_a_damaged_file_is_read_or_refused(tmp_path_factory, data):
    content = bytearray(to_onnx(random_network(3)).SerializeToString())
    position = data.draw(st.integers(0, len(content) - 1))
    if cut := data.draw(st.booleans()):
        del content[position:]
    else:
        content[position] = data.draw(st.integers(0, 255))
    path = tmp_path_factory.mktemp("damaged") / "model.onnx"
    path.write_bytes(content)
    try:
        read_onnx(path)
    except BadInput as error:
        assert "model.onnx" in str(error)
    else:
        assert not cut or position > len(content) - 40


def test_weights_may_lie_beside_the_model_and_nowhere_else(tmp_path):
    path = tmp_path / "inside" / "model.onnx"
    path.parent.mkdir()
    weights = noise(2, 3, 3, 3)
    proto = model(PLANES, "y = Conv (x, w)", w=weights)
    onnx.save(proto, path, save_as_external_data=True, location="w.data", size_threshold=0)
    assert model_files(path) == [path, path.with_name("w.data")]
    np.testing.assert_array_equal(read_onnx(path).convs[0].weights, weights.transpose(2, 3, 1, 0))

    outside = path.with_name("w.data").rename(tmp_path / "w.data")
    with pytest.raises(BadInput, match="missing"):
        read_onnx(path)
    path.with_name("link.data").symlink_to(outside)
    for location in ("../w.data", str(outside), "link.data"):
        proto.graph.initializer[0].external_data[0].value = location
        path.write_bytes(proto.SerializeToString())
        with pytest.raises(BadInput, match="outside its own folder"):
            read_onnx(path)
