"""Starts a Keras model from a backbone's weights, and a classifier that already fits them."""

from dataclasses import replace

import keras
import numpy as np

from nearfab.core.dataset import Dataset
from nearfab.core.neighbours import class_by_class
from nearfab.core.network import Network
from nearfab.core.onnx.execute import network_outputs
from nearfab.core.pretrained import load_backbone
from nearfab.core.probe import fit_probe
from nearfab.core.recipe import Recipe

_PROBE_IMAGES = 1_500


def start(model: keras.Model, recipe: Recipe, dataset: Dataset, share: float) -> list[str]:
    """Sets the weights that need not be random, and returns the names of their layers.

    Of the backbone's layers, only the last `share` are left to be trained.
    """
    if not recipe.pretrained:
        return []
    network = recipe.network(dataset.shape, len(dataset.classes))
    backbone = load_backbone(recipe.pretrained.source, recipe.pretrained.sha256)
    borrowed = backbone.weights_for(network)
    scaling, frozen = model.get_layer("input_scale"), round((1 - share) * len(borrowed))
    for number, (name, (kernel, bias)) in enumerate(borrowed.items()):
        if not number:  # It takes scale * pixel + offset.
            kernel = kernel / scaling.scale
            bias = bias - scaling.offset * kernel.sum(axis=(0, 1, 2))
        layer = model.get_layer(name)
        # Keras lays a depthwise kernel out with its last two axes swapped.
        layer.set_weights([kernel.reshape(layer.kernel.shape), bias][: 1 + layer.use_bias])
        layer.trainable = number >= frozen
    *hidden, last = network.convs
    classifier = model.get_layer(last.name)
    is_linear = isinstance(classifier, keras.layers.Dense) and last is network.layers[-1]
    if not (is_linear and classifier.use_bias and all(conv.name in borrowed for conv in hidden)):
        return list(borrowed)
    features = replace(network, layers=backbone.filled(network).layers[:-1])
    _fit_classifier(classifier, features, dataset)
    return [*borrowed, last.name]


def _fit_classifier(classifier: keras.layers.Dense, network: Network, dataset: Dataset) -> None:
    """The large first errors of a random classifier would spoil the features."""
    rows = np.sort(class_by_class(dataset.train.labels, np.random.default_rng(0))[:_PROBE_IMAGES])
    features = network_outputs(network, dataset.train.images[rows])
    probe = fit_probe(features, dataset.train.labels[rows], len(dataset.classes))
    classifier.set_weights([probe.kernel, probe.bias])
