"""Float networks to quantize."""

from dataclasses import replace

import numpy as np

from nearfab.core import reference
from nearfab.core.network import INPUT, RELU, Activation, Conv, Network, Pool, Window
from tests.strategies import EXTRA_BLOCKS, random_network


def random_float_network(seed):
    """Every kind of layer, with weights and leaky slopes that lie on no grid."""
    rng = np.random.default_rng(seed)
    network, layers = random_network(seed, extra=EXTRA_BLOCKS * (seed % 2)), []
    for layer in network.layers:
        if isinstance(layer, Conv):
            jitter = rng.uniform(0.8, 1.2, layer.weights.shape)
            layer = replace(layer, weights=(layer.weights * jitter).astype(np.float32))
        if 0 < layer.activation.slope < 1:
            layer = replace(layer, activation=Activation(0.1))
        layers.append(replace(layer, output=None))
    return Network(network.input_shape, tuple(layers))


def classifier(dataset, units=(8, 12), seed=0):
    """Random features under a least-squares readout: a trained network with no TensorFlow."""
    rng = np.random.default_rng(seed)
    images, layers = dataset.train.images, []

    def maps():
        found = reference.maps(Network(dataset.shape, tuple(layers)), images)
        return found[layers[-1].name if layers else INPUT]

    for number, count in enumerate(units, 1):
        inputs = maps()
        weights = rng.normal(size=(3, 3, inputs.shape[3], count)) * rng.uniform(0.3, 3, count)
        conv = Conv(
            name=f"conv{number}",
            inputs=(layers[-1].name if layers else INPUT,),
            activation=RELU,
            weights=(weights / inputs.std()).astype(np.float32),
            bias=np.zeros(count, np.float32),
        )
        layers.append(replace(conv, bias=-reference.total(conv, [inputs]).mean(axis=(0, 1, 2))))
    layers.append(
        Pool(name="pool1", inputs=(conv.name,), kind="max", window=Window((2, 2), (2, 2)))
    )

    features = maps()
    rows = features.reshape(len(images), -1).astype(np.float64)
    centred, wanted = (
        rows - rows.mean(axis=0),
        8 * np.eye(len(dataset.classes))[dataset.train.labels],
    )
    moments = centred.T @ centred
    weights = np.linalg.solve(
        moments + np.diag(0.05 * moments.diagonal() + 1e-6), centred.T @ wanted
    )
    readout = Conv(
        name="dense1",
        inputs=("pool1",),
        weights=weights.reshape(*features.shape[1:], -1).astype(np.float32),
        bias=(-rows.mean(axis=0) @ weights).astype(np.float32),
    )
    return Network(dataset.shape, (*layers, readout))


def relative_error(logits, wanted):
    return np.linalg.norm(logits - wanted) / max(np.linalg.norm(wanted), 1e-9)
