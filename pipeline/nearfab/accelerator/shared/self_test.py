"""A small network that takes an engine through all that it can do.

The synthesised netlist is checked with this, and not with the user's model. It runs in moments
however large that is, and it also covers what only the next model on this engine will use.
"""

from dataclasses import replace

import numpy as np

from nearfab.accelerator.shared.spec import EngineSpec
from nearfab.core import reference
from nearfab.core.functions import HARD_SWISH
from nearfab.core.integer import Integers, lower
from nearfab.core.network import (
    INPUT,
    LINEAR,
    RELU,
    Activation,
    Add,
    Conv,
    Format,
    Layer,
    Network,
    Pool,
    Product,
    Table,
    Window,
)

_SIDE, _IMAGES = 4, 2


def self_test(spec: EngineSpec, samples: Format) -> tuple[Network, Integers]:
    """The network, and images for it."""
    rng = np.random.default_rng(0)
    rows, columns, inputs = spec.image
    images = rng.integers(samples.low, samples.high + 1, (_IMAGES, *spec.image))
    network = Network(spec.image, (), samples)
    maps = {INPUT: np.ldexp(images, samples.exponent)}

    def add(layer: Layer, rounds: bool = True) -> None:
        """With a format that a few of its values overflow."""
        nonlocal network
        given = [maps[name] for name in layer.inputs]
        if rounds:
            signed = layer.activation.slope != 0
            reach = np.quantile(np.abs(reference.apply(layer, given)), 0.95)
            exponent = int(np.frexp(reach)[1]) - 8 + signed
            even = spec.widths.rounds_to_even and signed
            layer = replace(layer, output=Format(8, signed, exponent, "even" if even else "floor"))
        maps[layer.name] = reference.apply(layer, given)
        network = replace(network, layers=(*network.layers, layer))

    def conv(name: str, source: str, size: tuple[int, ...], activation: Activation) -> Conv:
        exponent = lower(network).grids[source].exponent
        weights = rng.integers(-128, 128, size) >> rng.integers(0, 3, size[-1])
        bias = np.ldexp(rng.integers(-999, 999, size[-1]), exponent)
        return Conv(
            name=name, inputs=(source,), weights=weights * 1.0, bias=bias, activation=activation
        )

    units, padded = spec.units, (1, 1, 1, 1)
    stride = (-(-rows // _SIDE), -(-columns // _SIDE))
    add(replace(conv("first", INPUT, (1, 1, inputs, units), Activation(3 / 8)), stride=stride))
    add(replace(conv("plain", "first", (3, 3, units, units), LINEAR), pads=padded))
    add(replace(conv("depthwise", "plain", (3, 3, 1, units), LINEAR), pads=padded, groups=units))
    branch = "depthwise"
    if spec.lookup_slots:
        # Each channel's sums are scaled into the curved part of a table of its own.
        gains = np.abs(maps[branch]).max() / (3 + np.arange(units) % spec.lookup_slots)
        table = Table.plain("table", branch, HARD_SWISH, units)
        add(replace(table, input_gains=gains, output_gains=gains))
        branch = "table"
    if spec.widths.has_gates:
        whole = Window((maps[branch].shape[1], maps[branch].shape[2]))
        add(Pool(name="gate", inputs=("plain",), kind="max", window=whole, activation=RELU))
        add(Product(name="excited", inputs=(branch, "gate")))
        add(Product(name="product", inputs=("excited", "first")))
        add(conv(branch := "mixed", "product", (1, 1, units, units), LINEAR))
    # The two terms are brought to one scale, so that both count.
    gain = 2.0 ** (lower(network).grids["plain"].exponent - lower(network).grids[branch].exponent)
    ones = np.full((1, 1, 1, units), gain)
    add(Conv(name="scaled", inputs=(branch,), weights=ones, bias=np.zeros(units), groups=units))
    add(Add(name="sum", inputs=("plain", "scaled"), activation=RELU))
    add(
        Pool(name="max", inputs=("sum",), kind="max", window=Window((2, 2), pads=(1, 1, 0, 0))),
        False,
    )
    add(
        Pool(
            name="mean",
            inputs=("max",),
            kind="average",
            window=Window((1, 3), (2, 2), (0, 1, 0, 1)),
        )
    )
    add(conv("logits", "mean", (*maps["mean"].shape[1:], units), LINEAR), rounds=False)
    return network, images
