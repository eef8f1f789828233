"""MobileNetV3-small (Howard and others, 2019) with random 8-bit weights, on calibrated scales."""

from dataclasses import replace

import numpy as np

from nearfab.core import reference
from nearfab.core.functions import HARD_SWISH
from nearfab.core.network import (
    INPUT,
    LINEAR,
    PIXELS,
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

BLOCKS = (
    (3, 16, 8, 16, 2),
    (3, 72, 0, 24, 2),
    (3, 88, 0, 24, 1),
    (5, 96, 24, 40, 2),
    (5, 240, 64, 40, 1),
    (5, 240, 64, 40, 1),
    (5, 120, 32, 48, 1),
    (5, 144, 40, 48, 1),
    (5, 288, 72, 96, 2),
    (5, 576, 144, 96, 1),
    (5, 576, 144, 96, 1),
)
"""Each one's kernel, its expanded, squeezed and output channels, and its stride."""
_RELU_BLOCKS = 3
_TABLES = 6
"""For each hard-swish, as when its channels have scales of their own."""
_HARD_SIGMOID = Activation(0, ceiling=1.0)


class _Builder:
    def __init__(self, size: int) -> None:
        self._rng = np.random.default_rng(0)
        images = self._rng.integers(0, 256, (2, size, size, 3))
        self._maps: dict[str, reference.Maps] = {INPUT: images.astype(np.float64)}
        self._exponents = {INPUT: 0}
        self.layers: list[Layer] = []

    def channels(self, name: str) -> int:
        return self._maps[name].shape[3]

    def add(self, layer: Layer) -> str:
        layer = replace(layer, name=f"{layer.name}{len(self.layers)}")
        given, signed = [self._maps[name] for name in layer.inputs], layer.activation.slope != 0
        reach = 0.999 * np.abs(reference.apply(layer, given)).max()
        exponent = self._exponents[layer.name] = int(np.frexp(reach)[1]) - 8 + signed
        self.layers.append(replace(layer, output=Format(8, signed, exponent)))
        self._maps[layer.name] = reference.apply(self.layers[-1], given)
        return layer.name

    def conv(
        self, source: str, units: int, after: Activation, kernel: int = 1, stride: int = 1
    ) -> str:
        """Past the first, a kernel larger than one pixel is depthwise."""
        groups = units if kernel > 1 and source != INPUT else 1
        size = (kernel, kernel, self.channels(source) // groups, units)
        weights = np.rint(self._rng.normal(0, 36, size)).clip(-127, 127)
        spread = 36 * np.sqrt(weights[..., 0].size * np.mean(self._maps[source] ** 2))
        exponent = 1 - int(np.frexp(spread)[1])
        bias = np.rint(self._rng.normal(0, 999, units))
        layer = Conv(
            name="depthwise" if groups > 1 else "conv",
            inputs=(source,),
            weights=np.ldexp(weights, exponent),
            bias=np.ldexp(bias, exponent + self._exponents[source]),
            stride=(stride, stride),
            pads=(kernel // 2,) * 4,
            groups=groups,
            activation=after,
        )
        return self.add(layer)

    def hard_swish(self, source: str) -> str:
        gains = 2.0 ** (self._rng.integers(0, _TABLES, self.channels(source)) / 2)
        table = Table.plain("swish", source, HARD_SWISH, len(gains))
        return self.add(replace(table, input_gains=gains, output_gains=gains))

    def mean(self, source: str) -> str:
        _, rows, columns, _ = self._maps[source].shape
        whole = Window((rows, columns))
        return self.add(Pool(name="mean", inputs=(source,), kind="average", window=whole))

    def block(self, source: str, index: int) -> str:
        kernel, expanded, squeezed, units, stride = BLOCKS[index]

        def activated(name: str, *geometry: int) -> str:
            if index < _RELU_BLOCKS:
                return self.conv(name, expanded, RELU, *geometry)
            return self.hard_swish(self.conv(name, expanded, LINEAR, *geometry))

        last = activated(activated(source) if index else source, kernel, stride)
        if squeezed:
            gate = self.conv(self.conv(self.mean(last), squeezed, RELU), expanded, _HARD_SIGMOID)
            last = self.add(Product(name="excite", inputs=(last, gate)))
        last = self.conv(last, units, LINEAR)
        if stride == 1 and units == self.channels(source):
            last = self.add(Add(name="add", inputs=(source, last)))
        return last


def mobilenet_v3(size: int, blocks: int = len(BLOCKS), head: bool = False) -> Network:
    """The first `blocks` blocks and ten classes; with `head`, the paper's 1,000 classes."""
    build = _Builder(size)
    last = build.hard_swish(build.conv(INPUT, 16, LINEAR, 3, 2))
    for index in range(blocks):
        last = build.block(last, index)
    if blocks == len(BLOCKS):
        last = build.hard_swish(build.conv(last, 576, LINEAR))
    last = build.mean(last)
    if head:
        last = build.hard_swish(build.conv(last, 1024, LINEAR))
    build.conv(last, 1000 if head else 10, LINEAR)
    *layers, logits = build.layers
    return Network((size, size, 3), (*layers, replace(logits, output=None)), PIXELS)
