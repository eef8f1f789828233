from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nearfab.nn  # noqa: F401  (sets TensorFlow's environment)

# isort: split
import keras
import tf_keras

from nearfab.core import reference
from nearfab.core.errors import BadInput
from nearfab.core.model_kinds import model_kind
from nearfab.nn.freeze import to_network
from nearfab.nn.freeze.rules import _FUNCTIONS
from nearfab.nn.load import load_keras

L = keras.layers


def scramble(model, seed=0):
    """Random weights, with batch norms' scales of both signs."""
    random = np.random.default_rng(seed)
    for weight in model.weights:
        if np.dtype(getattr(weight.dtype, "name", weight.dtype)).kind == "f":
            values = random.normal(0, 0.4, weight.shape)
            weight.assign(np.abs(values) + 0.1 if "variance" in weight.name else values)
    return model


def assert_exact(model, shape=None, original=None, ending=lambda logits: logits):
    network = to_network(model, shape)
    images = np.random.default_rng(1).integers(0, 256, (4, *network.input_shape), np.uint8)
    inputs = images.reshape(-1, *model.inputs[0].shape[1:]).astype(np.float32)
    expected = np.asarray((original or model)(inputs, training=False)).reshape(4, -1)
    found = ending(reference.logits(network, images))
    np.testing.assert_allclose(found, expected, atol=1e-4 * np.abs(expected).max())
    return network


def chain(shape, *layers):
    return scramble(keras.Sequential([keras.Input(shape), *layers]))


def softmax(logits):
    return np.asarray(keras.ops.softmax(logits))


MAKERS = [
    lambda: L.Conv2D(4, (2, 3), strides=(2, 1), padding="same", activation="relu"),
    lambda: L.Conv2D(4, 3, padding="same", dilation_rate=2, use_bias=False),
    lambda: L.Conv2D(4, 1, groups=2, activation="leaky_relu"),
    lambda: L.DepthwiseConv2D(3, padding="same", depth_multiplier=2),
    lambda: L.SeparableConv2D(2, 2, strides=2, padding="same", activation="relu6"),
    lambda: L.MaxPooling2D(3, 2, padding="same"),
    lambda: L.MaxPooling2D(1, 2),
    lambda: keras.Sequential([L.ZeroPadding2D(((1, 0), (0, 1))), L.MaxPooling2D(2, 1)]),
    lambda: keras.Sequential([L.ZeroPadding2D(1), L.AveragePooling2D(3, 2)]),
    lambda: L.ZeroPadding2D(((0, 1), (2, 0))),
    lambda: L.GlobalAveragePooling2D(keepdims=True),
    lambda: L.Dense(2, activation=L.LeakyReLU(0.25)),
    lambda: L.ReLU(max_value=1.5, negative_slope=0.1),
    lambda: L.Rescaling(-0.5, 0.3),
    lambda: L.Dropout(0.5),
    lambda: L.AveragePooling2D(3, 1, padding="same"),
    lambda: L.Activation("hard_silu"),
    lambda: L.Conv2D(2, 1, activation="sigmoid"),
    L.BatchNormalization,
    L.ReLU,
]


@settings(max_examples=60)
@given(st.lists(st.sampled_from(MAKERS), min_size=1, max_size=5), st.booleans())
def test_any_chain_of_layers_is_exact(makers, norm_when_flat):
    tail = [L.Flatten(), *[L.BatchNormalization()] * norm_when_flat, L.Dense(3)]
    assert_exact(chain((7, 6, 2), L.Rescaling(1 / 64, -2), *(make() for make in makers), *tail))


@pytest.mark.parametrize("after", [L.MaxPooling2D, lambda: L.Conv2D(2, 3, padding="same")])
def test_a_negative_norm_after_relu_stays_a_layer_where_it_cannot_fold(after):
    model = chain(
        (6, 6, 1), L.Conv2D(8, 3, activation="relu"), L.BatchNormalization(name="norm"), after()
    )
    assert (model.get_layer("norm").gamma.numpy() < 0).any()
    assert "norm" in assert_exact(model).shapes


@pytest.mark.parametrize(("size", "stride"), [(2, 2), (3, 2), (3, 1)])
def test_a_same_average_on_7x7_is_exact_ahead_of_a_dense_layer(size, stride):
    pool = L.AveragePooling2D(size, stride, "same")
    assert_exact(chain((7, 7, 2), pool, L.Flatten(), L.Dropout(0.5), L.Dense(3)))


def test_scalings_and_norms_fold_into_their_conv():
    normalise = L.Normalization(mean=[90, 120, 140], variance=[900, 1600, 2500])
    layers = L.Conv2D(4, 3, name="conv"), L.BatchNormalization(), L.ReLU()
    network = assert_exact(chain((5, 5, 3), L.RandomFlip(), normalise, *layers))
    assert [layer.name for layer in network.layers] == ["conv"]


@pytest.mark.parametrize("shape", [(12, 3, 1), (12, 1, 3), (1, 12, 3)])
def test_signals_are_read_however_the_images_hold_them(shape):
    layers = [
        L.BatchNormalization(),
        L.Conv1D(4, 3, padding="causal", dilation_rate=2, activation="relu"),
        L.MaxPooling1D(3, 2, padding="same"),
        L.ZeroPadding1D((1, 2)),
        L.SeparableConv1D(5, 2),
        L.AveragePooling1D(2),
        L.GlobalMaxPooling1D(),
    ]
    assert_exact(chain((12, 3), *layers), shape)


@pytest.mark.parametrize("taken", [(20,), (4, 5)])
def test_images_may_come_flat_or_without_a_channel_axis(taken):
    assert_exact(chain(taken, L.Flatten(), L.Dense(4, "relu"), L.Dense(3)), (4, 5, 1))
    assert_exact(chain(taken, L.Reshape((4, 5, 1)), L.Conv2D(2, 3)), (4, 5, 1))


def residual_model(library):
    layers = library.layers
    inner = library.Input((6, 6, 4))
    block = library.Model(inner, layers.Add()([inner, layers.DepthwiseConv2D(3, 1, "same")(inner)]))
    stem = library.Sequential(
        [
            layers.SeparableConv2D(4, 3, depthwise_regularizer="l2"),
            layers.BatchNormalization(),
            layers.LeakyReLU(0.1),
        ]
    )
    image = library.Input((8, 8, 3))
    x = block(block(stem(layers.Rescaling(1 / 255, -0.5)(image))))
    x = layers.GlobalAveragePooling2D()(layers.ReLU(6.0)(layers.Subtract()([x, block(x)])))
    model = scramble(library.Model(image, layers.Dense(3, activation="softmax")(x)))
    model.compile("adam", "mse")
    return model


def mobile_model(library):
    """An Inception block, and then one of MobileNetV3's as keras.applications spells it."""
    layers, image = library.layers, library.Input((5, 6, 2))
    x = layers.Conv2D(4, 1, activation="swish")(image / 64.0 - 2.0)
    x = layers.Concatenate()([x, layers.AveragePooling2D(3, 1, "same")(x), layers.ELU(0.5)(x)])
    x = layers.Conv2D(4, 1)(x)
    x = layers.Multiply()([x, layers.ReLU(6.0)(x + 3.0) * (1 / 6)])
    gate = layers.Dense(4, "hard_sigmoid")(layers.GlobalAveragePooling2D()(x))
    x = layers.Maximum()([layers.Multiply()([x, gate]), layers.PReLU(shared_axes=[1, 2])(x)])
    x = layers.Concatenate()([layers.Flatten()(x), gate])
    return scramble(library.Model(image, layers.Dense(3, activation="softmax")(x)))


@pytest.mark.parametrize("name", sorted(_FUNCTIONS.keys() | {"hard_sigmoid", "hard_tanh"}))
def test_each_activation_is_what_keras_means_by_it(name):
    assert_exact(chain((2, 9, 1), L.Rescaling(1 / 16, -8), L.Activation(name), L.Dense(2)))


def test_a_last_sigmoid_is_built_only_on_request():
    model = chain((2, 2, 1), L.Rescaling(1 / 256), L.Flatten(), L.Dense(2, "sigmoid"))
    assert_exact(model, ending=lambda logits: 1 / (1 + np.exp(-logits)))
    assert to_network(model, keeps_sigmoid=True).layers[-1].function.name == "sigmoid"


def operator_model(library):
    image = library.Input((4, 4, 2))
    x = library.layers.Conv2D(2, 3, padding="same")(image / 127.5 - 1.0)
    x = library.layers.Flatten()(x + (1.0 - x * 0.5))
    return scramble(library.Model(image, library.layers.Dense(3, activation="softmax")(x)))


@pytest.mark.parametrize(
    ("library", "suffix", "make"),
    [
        (keras, ".keras", residual_model),
        (keras, ".keras", operator_model),
        (keras, ".keras", mobile_model),
        (tf_keras, ".h5", mobile_model),
        (keras, ".h5", residual_model),
        (tf_keras, ".h5", residual_model),
        (tf_keras, ".h5", operator_model),
        (tf_keras, ".keras", residual_model),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_files_of_both_generations_freeze_exactly(library, suffix, make, tmp_path):
    model, path = make(library), tmp_path / f"model{suffix}"
    model.save(str(path))
    assert_exact(load_keras(path), original=model, ending=softmax)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: L.UpSampling2D(name="odd"), "UpSampling2D"),
        (lambda: L.Conv2D(2, 1, activation="sparsemax", name="odd"), "sparsemax"),
        (lambda: L.Conv2D(2, 1, activation="softmax", name="odd"), "not over all"),
        (
            lambda: keras.Sequential([L.BatchNormalization(1, name="odd"), L.ReLU()]),
            "pixel to pixel",
        ),
        (lambda: L.ReLU(threshold=1.0, name="odd"), "threshold"),
        (lambda: L.MaxPooling2D(1, data_format="channels_first", name="odd"), "channels-first"),
        (lambda: keras.Sequential([L.Reshape((2, 7, 7)), L.Conv2D(1, 1, name="odd")]), "reshaped"),
    ],
)
def test_what_has_no_exact_form_is_refused_by_name(make, words):
    with pytest.raises(BadInput, match=f"'odd'.*{words}"):
        to_network(chain((7, 7, 2), make(), L.Flatten(), L.Dense(2)))


@pytest.mark.parametrize("suffix", [".keras", ".h5"])
def test_a_file_with_code_in_it_is_refused_before_keras_reads_it(suffix, tmp_path):
    path = tmp_path / f"model{suffix}"
    chain((4, 4, 1), L.Lambda(lambda x: x * 2, name="double")).save(path)
    with pytest.raises(BadInput, match="'double' is of the kind Lambda"):
        load_keras(path)


@pytest.mark.parametrize("suffix", [".keras", ".h5"])
def test_a_truncated_file_is_refused(suffix, tmp_path):
    path = tmp_path / f"model{suffix}"
    chain((4, 4, 1), L.Flatten(), L.Dense(2)).save(path)
    path.write_bytes(path.read_bytes()[:-500])
    with pytest.raises(BadInput, match="damaged"):
        load_keras(path)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("library", [keras, tf_keras])
def test_declared_sizes_are_bounded_before_keras_allocates_them(library, tmp_path):
    import h5py

    path = tmp_path / "model.h5"
    library.Sequential([library.Input((4,)), library.layers.Dense(7)]).save(str(path))
    with h5py.File(path, "r+") as file:
        text = file.attrs["model_config"]
        file.attrs["model_config"] = text.replace('"units": 7', f'"units": {10**11}')
    with pytest.raises(BadInput, match=r"declares over .* weights"):
        load_keras(path)


@pytest.mark.filterwarnings("ignore")
def test_a_model_that_keras_quantized_is_refused(tmp_path):
    model = chain((4, 4, 1), L.Flatten(), L.Dense(2, name="small"))
    model.quantize("int8")
    model.save(tmp_path / "model.keras")
    with pytest.raises(BadInput, match="'small' was quantized"):
        load_keras(tmp_path / "model.keras")


def test_weights_that_are_nan_are_refused():
    model = chain((4, 4, 1), L.Conv2D(2, 3, name="lost"))
    model.layers[0].bias.assign([0, np.nan])
    with pytest.raises(BadInput, match="'lost' has weights that are not finite"):
        to_network(model)


def test_a_mixed_precision_model_with_its_own_regulariser_loads_in_float32(tmp_path):
    class Own(keras.regularizers.L2):
        pass

    dense = L.Dense(2, kernel_regularizer=Own(), dtype="mixed_float16")
    chain((4, 4, 1), L.Flatten(), dense).save(tmp_path / "model.keras")
    (layer,) = assert_exact(load_keras(tmp_path / "model.keras")).layers
    assert (layer.weights.reshape(16, 2) == dense.kernel.numpy()).all()


@pytest.mark.filterwarnings("ignore")
def test_a_pruned_model_that_was_not_stripped_loads_from_an_hdf5_file(tmp_path):
    import tensorflow_model_optimization as tfmot

    layers = tf_keras.layers
    model = scramble(tf_keras.Sequential([layers.Flatten(input_shape=(4, 4, 1)), layers.Dense(2)]))
    tfmot.sparsity.keras.prune_low_magnitude(model).save(path := str(tmp_path / "best.hdf5"))
    assert model_kind(Path(path)) == "keras"
    assert_exact(load_keras(Path(path)), original=model)
