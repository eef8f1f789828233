"""The one description of an inference network, float or quantized.

Maps are rows x columns x channels. Every layer computes a total, applies its activation, and
rounds to its `output` format if it has one. Weights and biases are always real values: in a
quantized network they are integers times a power of two, and `core.integer` recovers the integers.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, assert_never

import numpy as np
from numpy.typing import NDArray

from nearfab.core.errors import BadInput
from nearfab.core.functions import Function, Lookup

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

    def round(self, values: NDArray[np.floating]) -> NDArray[np.floating]:
        steps = values * 2.0**-self.exponent
        (np.floor if self.rounding == "floor" else np.rint)(steps, out=steps)
        np.clip(steps, self.low, self.high, out=steps)
        steps *= 2.0**self.exponent
        return steps


PIXELS = Format(bits=8, signed=False, exponent=0)


@dataclass(frozen=True)
class Activation:
    """min(x if x >= 0 else slope * x, ceiling): the identity, ReLU, leaky ReLU or ReLU6."""

    slope: float = 1.0
    ceiling: float | None = None

    def __call__(self, values: NDArray[np.floating]) -> NDArray[np.floating]:
        if self.slope == 0:
            values = np.maximum(values, 0)
        elif self.slope != 1:
            values = np.where(values < 0, values * self.slope, values)
        return values if self.ceiling is None else np.minimum(values, self.ceiling)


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

    def areas(self, height: int, width: int) -> NDArray[np.int64]:
        """By output row and column, how many of the window's pixels are not padding."""
        lengths = []
        for axis, count in enumerate(self.positions(height, width)):
            starts = np.arange(count) * self.stride[axis] - self.pads[axis]
            ends = np.clip([starts, starts + self.kernel[axis]], 0, (height, width)[axis])
            lengths.append(ends[1] - ends[0])
        return np.outer(*lengths)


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

    @property
    def is_affine(self) -> bool:
        """Whether it is only a scale and an offset for each channel."""
        lone = self.weights.shape == (1, 1, 1, self.groups)
        return lone and self.stride == (1, 1) and not any(self.pads)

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
    """Padding never wins a maximum. An average counts it as zeros, or leaves it out."""

    kind: Literal["max", "average"]
    window: Window
    counts_padding: bool = True

    @property
    def skips_padding(self) -> bool:
        """Whether it is an average whose divisor is smaller at the borders."""
        return self.kind == "average" and not self.counts_padding and any(self.window.pads)

    def output_shape(self, shapes: list[Shape]) -> Shape:
        (shape,) = shapes
        return (*self._positions(self.window, shape), shape[2])


@dataclass(frozen=True, kw_only=True, eq=False)
class Add(BaseLayer):
    """The sum of its inputs. With one input, just an activation or a change of format."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Concat(BaseLayer):
    """The channels of its inputs, one input after another."""

    def output_shape(self, shapes: list[Shape]) -> Shape:
        if len({shape[:2] for shape in shapes}) > 1:
            return super().output_shape(shapes)
        return (*shapes[0][:2], sum(shape[2] for shape in shapes))


@dataclass(frozen=True, kw_only=True, eq=False)
class Product(BaseLayer):
    """A map times a second one of the same shape, or times a 1x1 map with as many channels."""

    def output_shape(self, shapes: list[Shape]) -> Shape:
        first, second = shapes
        return first if second == (1, 1, first[2]) else super().output_shape(shapes)


@dataclass(frozen=True, kw_only=True, eq=False)
class Table(BaseLayer):
    """Any function of one value: function(x / input gain) * output gain.

    The gains give each channel a scale of its own, although a map has one format: the layers on
    either side store and read a channel times its gain. In hardware, each distinct pair of gains
    is one table of results.
    """

    function: Function
    input_gains: NDArray[np.floating]
    output_gains: NDArray[np.floating]

    @staticmethod
    def plain(name: str, source: str, function: Function, channels: int) -> Table:
        ones = np.ones(channels)
        return Table(
            name=name, inputs=(source,), function=function, input_gains=ones, output_gains=ones
        )

    def for_channels(self, channels: NDArray[np.integer]) -> Table:
        """The layer for a map that holds only these channels."""
        return replace(
            self,
            function=self.function.for_channels(channels),
            input_gains=self.input_gains[channels],
            output_gains=self.output_gains[channels],
        )

    def kinds(self) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        """One channel of each kind that needs a table of its own, and the kind of each channel."""
        traits = [self.input_gains, self.output_gains]
        if isinstance(self.function, Lookup):
            traits.append(self.function.choice.astype(np.float64))
        _, examples, kinds = np.unique(traits, axis=1, return_index=True, return_inverse=True)
        return examples, kinds.ravel()

    def total(self, values: NDArray[np.floating]) -> NDArray[np.floating]:
        inner = self.function(values / self.input_gains.astype(values.dtype))
        return inner * self.output_gains.astype(values.dtype)

    def output_shape(self, shapes: list[Shape]) -> Shape:
        (shape,) = shapes
        if not len(self.input_gains) == len(self.output_gains) == shape[2]:
            raise BadInput(f"Layer {self.name!r} needs a gain for each of {shape[2]} channels.")
        return shape


Layer = Conv | Pool | Add | Concat | Product | Table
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
        case Add() | Concat() | Product() | Table():
            return Window((1, 1))
    assert_never(layer)


def format_shape(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape))
