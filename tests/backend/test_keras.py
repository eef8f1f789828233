"""Keras models through the Amaranth backend: the same function, or a refusal with a way out."""

import hls4ml
import keras
import numpy as np
import pytest
from keras import layers as L

from nearfab.backend.graph import read_graph
from nearfab.core import reference
from nearfab.core.errors import BadInput
from nearfab.core.settings.firmware import FirmwareSettings

FINE = "fixed<16,5>"


def chain(shape, *layers, seed=0):
    model, random = keras.Sequential([keras.Input(shape), *layers]), np.random.default_rng(seed)
    for weight in model.weights:
        if "alpha" not in weight.name:
            values = random.normal(0, 0.3, weight.shape)
            weight.assign(np.abs(values) + 0.5 if "variance" in weight.name else values)
    return model


def converted(model, folder, precision=FINE, **options):
    return hls4ml.converters.convert_from_keras_model(
        model,
        str(folder),
        backend="Amaranth",
        hls_config={"Model": {"Precision": precision}},
        **options,
    )


def samples(model):
    return np.random.default_rng(1).uniform(-1, 1, (6, *model.inputs[0].shape[1:])).astype("f")


def assert_same_function(model, folder, ending=lambda logits: logits):
    x, expected = samples(model), np.asarray(model(samples(model)))
    reading = read_graph(converted(model, folder))
    images = x.reshape(6, -1)[:, np.argsort(reading.input_order.ravel())]
    found = reference.logits(reading.network, images.reshape(6, *reading.network.input_shape))
    np.testing.assert_allclose(ending(found), expected.reshape(6, -1), atol=0.03)


def branches():
    image = keras.Input((4, 4, 2))
    x = L.Concatenate()([image, L.Conv2D(2, 1, kernel_initializer="ones")(image)])
    gate = L.Reshape((1, 1, 4))(L.GlobalAveragePooling2D()(x))
    return keras.Model(image, L.Multiply()([x, gate]))


TAKEN = {
    "dilation": lambda: chain((16, 2), L.Conv1D(2, 3, dilation_rate=2, padding="causal")),
    "same dilation": lambda: chain((7, 6, 2), L.Conv2D(2, 3, dilation_rate=(2, 1), padding="same")),
    "groups": lambda: chain((6, 6, 4), L.Conv2D(4, 3, groups=2), L.Flatten(), L.Dense(3)),
    "ReLU layer": lambda: chain((8,), L.Dense(4), L.ReLU(), L.Dense(3)),
    "tables": lambda: chain((8,), L.Dense(4, "tanh"), L.ELU(0.5), L.Dense(4, "silu"), L.Dense(3)),
    "sigmoids": lambda: chain((8,), L.Dense(4, "sigmoid"), L.Dense(4, "hard_sigmoid"), L.Dense(3)),
    "same average": lambda: chain((5, 5, 2), L.AveragePooling2D(3, 1, "same"), L.ReLU()),
    "branches": branches,
    "one slope": lambda: chain(
        (8,), L.Dense(4), L.PReLU(keras.initializers.Constant(0.25), shared_axes=[1]), L.Dense(3)
    ),
}


@pytest.mark.parametrize("case", TAKEN)
def test_what_the_parser_drops_or_renames_is_taken(case, tmp_path):
    assert_same_function(TAKEN[case](), tmp_path)


def test_a_final_sigmoid_is_dropped(tmp_path):
    model = chain((8,), L.Dense(4, "relu"), L.Dense(1, "sigmoid"))
    assert_same_function(model, tmp_path, lambda logits: 1 / (1 + np.exp(-logits)))


def test_an_option_that_nobody_listed_is_caught_and_named(tmp_path):
    norm = L.BatchNormalization(axis=1, name="odd")
    with pytest.raises(BadInput, match="lost an option of layer 'odd'"):
        converted(chain((4, 4), L.ReLU(), norm, L.Flatten(), L.Dense(3)), tmp_path)


def test_wide_weights_are_refused_with_a_type_that_works(tmp_path):
    model = chain((8,), L.Dense(3))
    with pytest.raises(BadInput, match=r"narrow that type in hls_config.*fixed<16,6>"):
        converted(model, tmp_path, "fixed<32,8>")
    converted(model, tmp_path, "fixed<16,6>")


def random_layer(random):
    def pick(*options):
        return options[random.integers(len(options))]

    def yes():
        return pick(True, False)

    window = pick({"strides": pick(1, 2, (2, 2))}, {"dilation_rate": pick(2, (1, 2))})
    window |= {"kernel_size": pick(1, 2, (3, 2)), "padding": pick("same", "same", "valid")}
    order = pick(*["channels_last"] * 5, "channels_first")
    pool = {"strides": pick(None, 1), "padding": pick("same", "valid"), "data_format": order}
    activation = pick(None, None, "relu", "relu", "leaky_relu", "relu6", "tanh", "softmax")
    return pick(
        lambda: L.Conv2D(4, groups=pick(1, 2), activation=activation, **window),
        lambda: L.DepthwiseConv2D(depth_multiplier=pick(1, 2), use_bias=yes(), **window),
        lambda: pick(L.MaxPooling2D, L.AveragePooling2D)(pick(2, (1, 3)), **pool),
        lambda: L.BatchNormalization(pick(-1, -1, 1, 2), center=yes(), scale=yes()),
        lambda: pick(L.ReLU(negative_slope=pick(0, 0.25)), L.ReLU(threshold=pick(0, 0.5))),
        lambda: L.ZeroPadding2D(pick(1, ((0, 1), (2, 0))), order),
        lambda: L.Dense(pick(2, 4), activation),
        lambda: pick(L.Permute((2, 1, 3)), L.Dropout(0.5), L.Cropping2D(1)),
    )()


def test_layers_with_random_options_are_exact_or_refused(tmp_path):
    taken = 0
    for seed in range(40):
        random = np.random.default_rng(seed)
        model = chain((8, 8, 4), random_layer(random), random_layer(random), seed=seed)
        try:
            assert_same_function(model, tmp_path)
            taken += 1
        except BadInput:
            pass
    assert 20 <= taken < 40


@pytest.mark.needs("c++")
def test_rounding_half_up_and_tracing(tmp_path):
    def rounded(values):
        return np.floor(np.asarray(values, float) * 8 + 0.5) / 8

    dense = L.Dense(3, name="dense")
    model = chain((6, 2), L.AveragePooling1D(3, name="pool"), L.ReLU(), L.Flatten(), dense)
    x = np.random.default_rng(0).integers(-40, 40, (30, 6, 2)) / 16
    pooled = rounded(rounded(x).reshape(30, 2, 3, 2).mean(axis=2))
    expected = rounded(pooled.clip(0).reshape(30, 4) @ rounded(dense.kernel) + rounded(dense.bias))
    logits, values = converted(model, tmp_path, "ap_fixed<8,5,AP_RND,AP_SAT>").trace(x)
    np.testing.assert_array_equal(logits, expected)
    np.testing.assert_array_equal(values["pool"], pooled)
    np.testing.assert_array_equal(values["dense"], expected)


def test_a_config_of_hls4mls_own_kind_gets_the_default_board(tmp_path):
    config = {
        "KerasModel": chain((4,), L.Dense(3)),
        "Backend": "Amaranth",
        "OutputDir": str(tmp_path),
        "Board": None,
        "HLSConfig": {"Model": {"Precision": FINE, "ReuseFactor": 1}},
    }
    graph = hls4ml.converters.convert_from_config(config)
    graph.write()
    assert graph.accelerator.board.name == "icebreaker"


def test_every_firmware_setting_reaches_the_planner():
    given = dict.fromkeys(FirmwareSettings.model_fields, 1)
    config = hls4ml.backends.get_backend("Amaranth").create_initial_config(part="any", **given)
    assert config["Firmware"] == given


def test_a_global_pool_straight_on_the_input_fits_the_default_board(tmp_path):
    converted(chain((18, 18, 6), L.GlobalAveragePooling2D()), tmp_path, "fixed<16,6>").write()
    assert (tmp_path / "core.v").exists()
