"""The one description of an inference network, float or quantized.

Maps are rows x columns x channels. Every layer computes a total, applies its activation, and
rounds to its `output` format if it has one. Weights and biases are always real values: in a
quantized network they are integers times a power of two, and `core.integer` recovers the integers.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, assert_never

import numpy as np
from numpy.typing import NDArray

from nearfab.core.errors import BadInput

Shape = tuple[int, int, int]
Pair = tuple[int, int]
Pads = tuple[int, int, int, int]
"""Top, left, bottom, right: ONNX's order."""

INPUT = "input"
"""The name under which layers refer to the image."""


@dataclass(frozen=True)
class Format:
    """Integers of `bits` bits times 2**exponent. Values beyond the range saturate."""

    bits: int
    signed: bool
    exponent: int
    rounding: Literal["floor", "even"] = "floor"
    narrow: bool = False
    """As in QONNX: drop the lowest signed value, or the highest unsigned one."""

    @property
    def low(self) -> int:
        return -(1 << self.bits - 1) + self.narrow if self.signed else 0

    @property
    def high(self) -> int:
        return (1 << self.bits - 1) - 1 if self.signed else (1 << self.bits) - 1 - self.narrow


PIXELS = Format(bits=8, signed=False, exponent=0)


@dataclass(frozen=True)
class Activation:
    """min(x if x >= 0 else slope * x, ceiling): the identity, ReLU, leaky ReLU or ReLU6."""

    slope: float = 1.0
    ceiling: float | None = None


LINEAR = Activation()
RELU = Activation(slope=0.0)


@dataclass(frozen=True)
class Window:
    kernel: Pair
    stride: Pair = (1, 1)
    pads: Pads = (0, 0, 0, 0)

    @property
    def area(self) -> int:
        return self.kernel[0] * self.kernel[1]

    def positions(self, height: int, width: int) -> Pair:
        """Rows and columns of output; zero or less where the kernel does not fit."""
        top, left, bottom, right = self.pads
        return (
            (height + top + bottom - self.kernel[0]) // self.stride[0] + 1,
            (width + left + right - self.kernel[1]) // self.stride[1] + 1,
        )


@dataclass(frozen=True, kw_only=True, eq=False)
class BaseLayer:
    name: str
    inputs: tuple[str, ...]
    activation: Activation = LINEAR
    output: Format | None = None
    """None keeps every bit of the result: logits, max-pools, and all of a float network."""

    def output_shape(self, shapes: list[Shape]) -> Shape:
        """The shape that follows from the shapes of `inputs`."""
        if len(set(shapes)) > 1:
            sizes = " and ".join(map(format_shape, shapes))
            raise BadInput(f"Layer {self.name!r} joins maps of different sizes: {sizes}.")
        return shapes[0]

    def _positions(self, window: Window, shape: Shape) -> Pair:
        positions = window.positions(*shape[:2])
        if min(positions) < 1:
            raise BadInput(
                f"Layer {self.name!r} has a {format_shape(window.kernel)} window, but its input is "
                f"only {format_shape(shape[:2])}: pad it, or use a smaller window or fewer pools."
            )
        return positions


@dataclass(frozen=True, kw_only=True, eq=False)
class Conv(BaseLayer):
    """A zero-padded convolution.

    A dense layer is one whose kernel covers its whole input. A scale and offset for each channel
    is a 1x1 kernel with as many groups as channels.
    """

    weights: NDArray[np.floating]
    """Rows x columns x inputs of one group x outputs."""
    bias: NDArray[np.floating]
    stride: Pair = (1, 1)
    pads: Pads = (0, 0, 0, 0)
    groups: int = 1

    @property
    def window(self) -> Window:
        return Window((self.weights.shape[0], self.weights.shape[1]), self.stride, self.pads)

    @property
    def units(self) -> int:
        return self.weights.shape[3]

    def is_dense(self, shape: Shape) -> bool:
        return self.window.kernel == shape[:2] and not any(self.pads) and self.groups == 1

    def output_shape(self, shapes: list[Shape]) -> Shape:
        (shape,) = shapes
        if self.weights.shape[2] * self.groups != shape[2] or self.units % self.groups:
            raise BadInput(
                f"Layer {self.name!r} cannot map {shape[2]} channels to {self.units} in "
                f"{self.groups} group(s) of {self.weights.shape[2]} inputs."
            )
        return (*self._positions(self.window, shape), self.units)


@dataclass(frozen=True, kw_only=True, eq=False)
class Pool(BaseLayer):
    """Padding never wins a maximum. An average counts it as zeros, and divides by the area."""

    kind: Literal["max", "average"]
    window: Window

    def output_shape(self, shapes: list[Shape]) -> Shape:
        (shape,) = shapes
        return (*self._positions(self.window, shape), shape[2])


@dataclass(frozen=True, kw_only=True, eq=False)
class Add(BaseLayer):
    """The sum of its inputs. With one input, just an activation or a change of format."""


@dataclass(frozen=True, kw_only=True, eq=False)
class ResponseNorm(BaseLayer):
    """Local response normalisation, with ONNX's parameters. It has no integer form."""

    size: int
    alpha: float
    beta: float
    bias: float


Layer = Conv | Pool | Add | ResponseNorm
"""Every dispatch on a layer's kind ends in `assert_never`, so mypy lists what a new kind needs."""


@dataclass(frozen=True, eq=False)
class Network:
    """Layers in an order in which they can run. The last one's map, flattened, is the logits."""

    input_shape: Shape
    layers: tuple[Layer, ...]
    input_format: Format | None = None
    """Set exactly when the network is quantized."""

    @cached_property
    def shapes(self) -> dict[str, Shape]:
        """The output shape of each layer, and of INPUT."""
        shapes = {INPUT: self.input_shape}
        for layer in self.layers:
            shapes[layer.name] = layer.output_shape([shapes[name] for name in layer.inputs])
        return shapes

    @property
    def convs(self) -> list[Conv]:
        return [layer for layer in self.layers if isinstance(layer, Conv)]

    @property
    def classes(self) -> int:
        return math.prod(self.shapes[self.layers[-1].name])

    @property
    def weight_count(self) -> int:
        return sum(conv.weights.size for conv in self.convs)

    @property
    def macs(self) -> int:
        return sum(self.layer_macs(conv) for conv in self.convs)

    def layer_macs(self, conv: Conv) -> int:
        rows, columns, _ = self.shapes[conv.name]
        return rows * columns * conv.weights.size


def window_of(layer: Layer) -> Window:
    """The pixels that one pixel of the layer's output depends on."""
    match layer:
        case Conv() | Pool():
            return layer.window
        case Add() | ResponseNorm():
            return Window((1, 1))
    assert_never(layer)


def format_shape(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape))
