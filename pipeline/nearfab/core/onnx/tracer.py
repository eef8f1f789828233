"""Builds a Network from tensor operations, whatever order their tensors keep their axes in.

A tensor is a View: for each of its elements, which value of which layer's map that is. Transposes,
reshapes and padding only move those numbers around, and cost no layer. An operation that computes
checks that the numbers lie as it needs them, so a layout is never guessed.
"""

import math
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from nearfab.core.errors import BadInput
from nearfab.core.functions import SIGMOID, Formula, Lookup
from nearfab.core.network import (
    INPUT,
    LINEAR,
    RELU,
    Activation,
    Add,
    Concat,
    Conv,
    Format,
    Layer,
    Network,
    Pool,
    Product,
    Shape,
    Table,
    Window,
    format_shape,
)
from nearfab.core.onnx.fold import affine, is_affine
from nearfab.core.response_norm import response_norm

MAX_MAP_VALUES = 1 << 24
MAX_TOTAL_VALUES = 1 << 29
_NAME_LENGTH = 48
_SCRAMBLED = (
    "reads a map that was cropped, reshaped or reordered on its way: only zero padding and "
    "a change between channels first and last can come between layers"
)

Index = NDArray[np.int32]
Result = TypeVar("Result")
Quantizers = Literal["ignore", "clip", "round", "ranges"]
_PIXEL_SCALING = "differs in scale from pixel to pixel: scale each channel as a whole"


class Unsupported(BadInput):
    """The rest of a sentence that starts with the name of a node."""


@dataclass(frozen=True)
class View:
    layer: str
    index: Index
    """Positions in the layer's flattened map, from 1; padding is 0. The first axis is the batch."""
    scaling: NDArray[np.float64] | None = None
    """A scale and an offset for each position, waiting for a dense layer to absorb them."""
    cause: str = ""
    """Which layer left that scaling, and the way out if no dense layer follows."""
    ranked: bool = False
    """A softmax has been dropped, so only the order of the values is still right."""
    ahead_of_sigmoid: str | None = None
    """If these values are a sigmoid's, rounded or not, the layer that it was applied to."""

    def moved(self, index: Index) -> "View":
        return replace(self, index=index)

    def values(self, maps: NDArray) -> NDArray:
        """The tensor for each of the layer's `maps`."""
        flat = np.pad(maps.reshape(len(maps), -1), ((0, 0), (1, 0)))
        if self.scaling is not None:
            flat = flat * self.scaling[0] + self.scaling[1]
        return flat[:, self.index[0]]


class Tracer:
    def __init__(self, input_shape: Shape) -> None:
        self.name = "layer"
        """What to name the next layers after."""
        self.quantizers: Quantizers = "ignore"
        """What becomes of the ranges of an int8 model's tensors. "ignore" keeps only the ReLUs that
        they stand for, "clip" keeps their limits, "round" keeps their integers, and "ranges"
        marks them on the layers for `split_ranges`. Only "round" makes a quantized network."""
        self.holds_integers = False
        """Whether the model has quantized a tensor yet."""
        self.layers: list[Layer] = []
        self._shapes = {INPUT: _limited(input_shape)}
        self._never_negative = set[str]()
        self._scaled_pixels = {INPUT}
        self._values = 0
        self._exponents: dict[str, int] = {}
        """For the layers whose values are known to be whole multiples of a power of two."""

    def pixels(self, layer: str = INPUT) -> View:
        """A layer's output, channels last."""
        shape = self._shapes[layer]
        return View(layer, np.arange(1, math.prod(shape) + 1, dtype=np.int32).reshape(1, *shape))

    def planes(self, layer: str = INPUT) -> View:
        """A layer's output, channels first."""
        return View(layer, self.pixels(layer).index.transpose(0, 3, 1, 2))

    def is_never_negative(self, view: View) -> bool:
        return view.layer in self._never_negative and view.scaling is None

    def is_computed(self, view: View) -> bool:
        """Whether more than a scaling lies between the pixels and `view`."""
        return view.layer not in self._scaled_pixels

    def by_channel(self, view: View) -> View:
        """Gives a signal that came as a grey image, one row for each step, its channels back."""
        _, columns, channels = self._shapes[view.layer]
        as_stored = np.array_equal(view.index.ravel(), self.pixels(view.layer).index.ravel())
        if not (as_stored and channels == 1 < columns == view.index.shape[-1]):
            return view
        weights = np.eye(columns).reshape(1, columns, 1, columns)
        layer = self._add(Conv(**self._named(view), weights=weights, bias=np.zeros(columns))).layer
        return View(layer, self.pixels(layer).index.reshape(view.index.shape))

    def network(
        self, logits: View, input_format: Format | None, keeps_sigmoid: bool = False
    ) -> Network:
        """Ends with a layer whose map, flattened, is in the order of `logits`."""
        if logits.ahead_of_sigmoid and not keeps_sigmoid:
            logits = View(logits.ahead_of_sigmoid, logits.index)
        view = replace(logits, index=logits.index.reshape(1, -1), ranked=False)
        in_order = np.array_equal(view.index.ravel(), self.pixels(view.layer).index.ravel())
        self.name = "logits"
        if view.scaling is not None or not in_order:
            _limited((view.index.size, view.index.size, 1))
            view = self.dense(view, np.eye(view.index.size, dtype=np.float32))
        self._each(view, Add)
        return Network(self._shapes[INPUT], tuple(self.layers), input_format)

    def conv(
        self, view: View, weights: NDArray, bias: ArrayLike, window: Window, groups: int = 1
    ) -> View:
        """`view` is channels first, with two more axes. `weights` are laid out as in Conv."""
        window, channels, turned = self._place(view, window)
        count = self._shapes[view.layer][2]
        if not np.array_equal(channels, np.arange(count)):
            if groups > 1 or len(set(channels)) != weights.shape[2]:
                raise Unsupported(_SCRAMBLED)
            picked, weights = weights, np.zeros((*weights.shape[:2], count, weights.shape[3]))
            weights[:, :, channels] = picked
        conv = Conv(
            **self._named(view),
            weights=weights.swapaxes(0, 1) if turned else weights,
            bias=np.full(weights.shape[3], bias, weights.dtype),
            stride=window.stride,
            pads=window.pads,
            groups=groups,
        )
        return self._turn(self._add(conv), turned)

    def pool(
        self,
        view: View,
        kind: Literal["max", "average"],
        window: Window,
        counts_padding: bool = True,
    ) -> View:
        """`counts_padding` is about the window's own. Explicit zeros always count."""
        if kind == "max" and not view.index.all():
            view = self._zero_bordered(view, window)
        elif not counts_padding:
            view = self.with_padding(view)
        window, channels, turned = self._place(view, window)
        pool = Pool(**self._named(view), kind=kind, window=window, counts_padding=counts_padding)
        result = self._turn(self._add(pool), turned)
        return result.moved(result.index[:, channels])

    def reduce(self, view: View, kind: Literal["max", "average"], axes: Iterable[int]) -> View:
        """Pools over all rows and columns, and keeps those axes at a size of one."""
        axes = [axis % view.index.ndim for axis in axes]
        kept = [1 if axis in axes else size for axis, size in enumerate(view.index.shape)]
        rows = np.moveaxis(view.index, axes, range(-len(axes), 0)).reshape(math.prod(kept), -1)
        if not view.index.all():
            return self.reduce(self.with_padding(view), kind, axes)
        planes = self.planes(view.layer)
        if not np.array_equal(np.sort(rows), planes.index.reshape(planes.index.shape[1], -1)):
            raise Unsupported("pools over something other than all rows and columns: pool those")
        window = Window(self._shapes[view.layer][:2])
        result = self.pool(view.moved(planes.index), kind, window)
        return result.moved(result.index.reshape(kept))

    def dense(self, view: View, matrix: NDArray) -> View:
        """Multiplies the last axis by `matrix`."""
        outer, (inputs, units) = view.index.shape[:-1], matrix.shape
        if view.index.shape[-1] != inputs:
            raise Unsupported(f"takes {inputs} values, but is given {view.index.shape[-1]}")
        if math.prod(outer) > 1:
            view = self.with_padding(view)
            rows, columns, _ = self._shapes[view.layer]
            if math.prod(outer) != rows * columns:
                raise Unsupported(_SCRAMBLED)
            planes = np.moveaxis(view.index.reshape(1, rows, columns, inputs), -1, 1)
            result = self.conv(view.moved(planes), matrix[None, None], 0, Window((1, 1)))
            return result.moved(np.moveaxis(result.index, 1, -1).reshape(*outer, units))
        shape, positions = self._shapes[view.layer], view.index.ravel()
        if np.bincount(positions)[1:].max() > 1:
            raise Unsupported(_SCRAMBLED)
        weights = np.zeros((math.prod(shape) + 1, units), matrix.dtype)
        weights[positions] = matrix
        bias = np.zeros(units, matrix.dtype)
        if view.scaling is not None:
            weights, bias = weights * view.scaling[0, :, None], view.scaling[1] @ weights
        named = self._named(replace(view, scaling=None))
        result = self._add(Conv(**named, weights=weights[1:].reshape(*shape, units), bias=bias))
        return result.moved(result.index.reshape(*outer, units))

    def scale(
        self,
        view: View,
        scale: ArrayLike = 1.0,
        offset: ArrayLike = 0.0,
        cause: str = _PIXEL_SCALING,
    ) -> View:
        """scale * x + offset, broadcast as NumPy does."""
        if math.prod(np.broadcast_shapes(*map(np.shape, (view.index, scale, offset)))) > (
            view.index.size
        ):
            raise Unsupported("spreads a tensor over a larger constant: use a dense layer")
        index, scale, offset = np.broadcast_arrays(view.index, scale, offset)
        if offset[index == 0].any():
            return self.scale(self.with_padding(view), scale, offset, cause)
        channels = self._shapes[view.layer][2]
        real, pairs = index > 0, np.stack([scale, offset]).astype(np.float64)
        channel = (index[real] - 1) % channels
        by_channel = np.zeros((2, channels))
        by_channel[:, channel] = pairs[:, real]
        if view.scaling is None and np.array_equal(by_channel[:, channel], pairs[:, real], True):
            named = self._named(view)
            layer = affine(named["name"], view.layer, by_channel[0], by_channel[1], channels)
            return self._add(layer).moved(index)
        scaling = np.zeros((2, math.prod(self._shapes[view.layer]) + 1))
        scaling[:, index] = pairs
        if view.scaling is not None:
            scaling = np.stack(
                [view.scaling[0] * scaling[0], view.scaling[1] * scaling[0] + scaling[1]]
            )
        cause = view.cause or f"{self.name!r}, which {cause}"
        return View(view.layer, index, scaling, cause, view.ranked)

    def activate(self, view: View, activation: Activation) -> View:
        return self._each(view, Add, activation=activation)

    def apply(self, view: View, function: Formula) -> View:
        """The same function of each value."""
        if view.scaling is not None and view.index.size == view.index.shape[-1]:
            view = self._as_vector(view)
        if function(np.zeros(1))[0] != 0:
            view = self.with_padding(view)
        result = self._table(view, function)
        return replace(result, ahead_of_sigmoid=view.layer) if function == SIGMOID else result

    def look_up(self, view: View, lookup: Lookup) -> View:
        """`view` has its channels first."""
        return self._table(self._as_planes(view), lookup)

    def _table(self, view: View, function: Formula | Lookup) -> View:
        name, channels = self._named(view)["name"], self._shapes[view.layer][2]
        return self._add(Table.plain(name, view.layer, function, channels)).moved(view.index)

    def clip(self, view: View, low: float, high: float) -> View:
        ceiling = None if high >= np.finfo(np.float32).max else high
        if low <= np.finfo(np.float32).min and high > 0:
            return self.activate(view, Activation(1.0, ceiling))
        if low <= np.finfo(np.float32).min < high:
            return self.scale(self.activate(self.scale(view, -1.0, high), RELU), -1.0, high)
        if not -np.inf < low < high:
            raise Unsupported(f"clips to {low:g}..{high:g}: use ReLU or ReLU6")
        if low == 0:
            return self.activate(view, Activation(0.0, ceiling))
        raised = self.clip(self.scale(view, offset=-low), 0, high - low)
        return self.scale(raised, offset=low)

    def quantize(self, view: View, grid: Format, half_up: bool = False) -> View:
        """`half_up` adds half a step first, for a `grid` that truncates."""
        if half_up and self._exponents.get(view.layer, -math.inf) < grid.exponent:
            if any(isinstance(each, Pool) and each.name == view.layer for each in self.layers):
                # An average must be rounded at once. One more bit is all that the half needs.
                finer = replace(grid, bits=grid.bits + 1, exponent=grid.exponent - 1, narrow=False)
                view = self._each(view, Add, output=finer)
            view = self.scale(view, offset=2.0**grid.exponent / 2)
        return self._each(view, Add, output=grid)

    def add(self, views: list[View]) -> View:
        if any(not np.array_equal(view.index, views[0].index) for view in views):
            views = [self.with_padding(view) for view in views]
        first = views[0]
        for view in views:
            self._named(view)
            same_map = self._shapes[view.layer] == self._shapes[first.layer]
            if not (same_map and np.array_equal(view.index, first.index)):
                raise Unsupported(
                    "adds maps that differ in size or layout: match them with a 1x1 convolution"
                )
        inputs = tuple(view.layer for view in views)
        return self._add(Add(name=self._named(first)["name"], inputs=inputs)).moved(first.index)

    def multiply(self, first: View, second: View) -> View:
        """Either may be broadcast: one value for each channel, or one for each pixel."""
        views = map(self.with_padding, (first, second))
        first, second = sorted(views, key=lambda view: -math.prod(self._shapes[view.layer]))
        self._named(second)
        shape, other = self._shapes[first.layer], self._shapes[second.layer]
        refuse_huge(math.prod(np.broadcast_shapes(first.index.shape, second.index.shape)))
        index, factors = np.broadcast_arrays(first.index, second.index)
        pixel, channel = np.divmod(index - 1, shape[2])
        if other[2] == 1 < shape[2]:
            spread = np.ones((1, 1, 1, shape[2]))
            second = self.conv(self.planes(second.layer), spread, 0, Window((1, 1)))
            other, factors = self._shapes[second.layer], (factors - 1) * shape[2] + channel + 1
        wanted = pixel * shape[2] + channel if other == shape else channel
        if other not in (shape, (1, 1, shape[2])) or not np.array_equal(factors - 1, wanted):
            raise Unsupported(
                "multiplies maps that differ in size or layout: give both the same shape, or one "
                "of them a single value for each channel"
            )
        product = Product(name=self._named(first)["name"], inputs=(first.layer, second.layer))
        return self._add(product).moved(index)

    def concatenate(self, views: list[View], axis: int) -> View:
        """Joins the maps' channels. Whatever reads the result checks that `axis` meant those."""
        refuse_huge(sum(view.index.size for view in views))
        views = [self.with_padding(view) for view in views]
        if len({self._shapes[view.layer][:2] for view in views}) > 1:
            if any(view.index.size > view.index.shape[-1] for view in views):
                raise Unsupported("joins maps of different sizes: join them along their channels")
            views = [self._as_vector(view) for view in views]
        for view in views:
            named = self._named(view)
        counts = [self._shapes[view.layer][2] for view in views]
        parts, start = [], 0
        for view, count in zip(views, counts, strict=True):
            pixel, channel = np.divmod(view.index - 1, count)
            parts.append(pixel * sum(counts) + start + channel + 1)
            start += count
        concat = Concat(name=named["name"], inputs=tuple(view.layer for view in views))
        return self._add(concat).moved(np.concatenate(parts, axis))

    def _as_vector(self, view: View) -> View:
        """The same flat tensor, held by a map of one pixel."""
        if self._shapes[view.layer][:2] == (1, 1) and view.scaling is None:
            return view
        _limited((view.index.size, view.index.size, 1))
        return self.dense(view, np.eye(view.index.size, dtype=np.float32))

    def normalise(self, view: View, size: int, alpha: float, beta: float, bias: float) -> View:
        """Local response normalisation over the second axis. `alpha` scales the sum of squares."""
        view = self._as_planes(view)
        channels, names = self._shapes[view.layer][2], {view.layer: view.layer}
        refuse_huge(channels**2)
        stem = self.name
        for layer in response_norm("", view.layer, channels, size, alpha, beta, bias):
            self.name = stem + layer.name
            names[layer.name] = name = self._named(view)["name"]
            result = self._add(
                replace(layer, name=name, inputs=tuple(map(names.__getitem__, layer.inputs)))
            )
        return result

    def _as_planes(self, view: View) -> View:
        view = self.with_padding(view)
        if not np.array_equal(view.index, self.planes(view.layer).index):
            raise Unsupported(_SCRAMBLED)
        return view

    def _each(self, view: View, kind: Callable[..., Layer], **fields: Any) -> View:
        return self._add(kind(**self._named(view), **fields)).moved(view.index)

    def _named(self, view: View) -> dict[str, Any]:
        """The name and input of a new layer. Names are identifiers, for C++ and Verilog."""
        if view.ranked:
            raise Unsupported("follows a softmax, which can only end the model: remove that")
        if view.scaling is not None:
            raise Unsupported(f"is no dense layer, yet follows {view.cause}")
        stem = re.sub(r"[^A-Za-z0-9]+", "_", self.name)[-_NAME_LENGTH:].strip("_")
        stem = stem if stem[:1].isalpha() else f"layer{stem}"
        taken = {name.lower() for name in self._shapes}
        names = (f"{stem}_{n}" if n > 1 else stem for n in range(1, len(taken) + 2))
        return {"name": next(n for n in names if n.lower() not in taken), "inputs": (view.layer,)}

    def _add(self, layer: Layer) -> View:
        shape = layer.output_shape([self._shapes[name] for name in layer.inputs])
        self._shapes[layer.name] = _limited(shape)
        self._values += math.prod(shape) + (layer.weights.size if isinstance(layer, Conv) else 0)
        if self._values > MAX_TOTAL_VALUES:
            raise Unsupported(
                f"takes the maps and weights past the limit of {MAX_TOTAL_VALUES:,} values in all"
            )
        self.layers.append(layer)
        if is_affine(layer) and layer.inputs[0] in self._scaled_pixels:
            self._scaled_pixels.add(layer.name)
        inherited = _keeps_sign(layer) and self._never_negative.issuperset(layer.inputs)
        if inherited or layer.activation.slope == 0 or (layer.output and not layer.output.signed):
            self._never_negative.add(layer.name)
        picks = isinstance(layer, Add | Concat) or (isinstance(layer, Pool) and layer.kind == "max")
        if layer.output:
            self._exponents[layer.name] = layer.output.exponent
        elif (
            picks
            and layer.activation in (LINEAR, RELU)
            and self._exponents.keys() >= {*layer.inputs}
        ):
            self._exponents[layer.name] = min(self._exponents[name] for name in layer.inputs)
        return self.planes(layer.name)

    def _place(self, view: View, window: Window) -> tuple[Window, Index, bool]:
        """`window` on the map behind `view`: which channels it sees, and whether it is turned."""
        planes = self.planes(view.layer).index[0]
        if view.index.ndim != 4 or len(view.index) != 1:
            raise Unsupported(_SCRAMBLED)
        for turned in (False, True):
            index = (view.index.swapaxes(2, 3) if turned else view.index)[0]
            rows, columns = np.flatnonzero(index.any((0, 2))), np.flatnonzero(index.any((0, 1)))
            inside = index[:, rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
            channels = (inside[:, 0, 0] - 1) % len(planes)
            if np.array_equal(inside, planes[channels]):
                kernel, stride, (top, left, bottom, right) = (
                    window.kernel,
                    window.stride,
                    window.pads,
                )
                if turned:
                    kernel, stride = kernel[::-1], stride[::-1]
                    top, left, bottom, right = left, top, right, bottom
                top, bottom = top + rows[0], bottom + index.shape[1] - 1 - rows[-1]
                left, right = left + columns[0], right + index.shape[2] - 1 - columns[-1]
                pads = int(top), int(left), int(bottom), int(right)
                return Window(kernel, stride, pads), channels, turned
        raise Unsupported(_SCRAMBLED)

    def _zero_bordered(self, view: View, window: Window) -> View:
        """Explicit zeros can win a maximum, where a pool's own padding cannot."""
        placed = self._place(view, window)[0]
        reach = all(pad < placed.kernel[side % 2] for side, pad in enumerate(placed.pads))
        if view.layer in self._never_negative and reach:
            return view
        channels = view.index.shape[1]
        return self.conv(view, np.ones((1, 1, 1, channels)), 0, Window((1, 1)), channels)

    def with_padding(self, view: View) -> View:
        """The same tensor, with its explicit zeros written into a map."""
        if view.index.all():
            return view
        channels, rank = self._shapes[view.layer][2], view.index.ndim
        for axis in (rank - 1, 1) if rank in (3, 4) else ():
            planes = np.moveaxis(view.index, axis, 1)
            if planes.shape[1] == channels:
                padded = view.moved(planes if rank == 4 else planes[:, :, None])
                with suppress(Unsupported):
                    ones = np.ones((1, 1, 1, channels))
                    copy = self.conv(padded, ones, 0, Window((1, 1)), channels)
                    return copy.moved(np.moveaxis(copy.index.reshape(planes.shape), 1, axis))
        raise Unsupported("works on explicit padding that was reshaped: pad after it instead")

    @staticmethod
    def _turn(view: View, turned: bool) -> View:
        return view.moved(view.index.swapaxes(2, 3)) if turned else view


def trace_any_layout(
    dims: tuple[int, ...], hint: Shape | None, trace: Callable[[Tracer, View], Result]
) -> Result:
    """Calls `trace` on each image that an input of `dims` could hold, until one makes sense.

    `hint` is the data's shape. It settles what the model leaves open, as a flat input does.
    """
    failures: list[tuple[int, BadInput]] = []
    for shape, first in _layouts(dims, hint):
        tracer = Tracer(shape)
        view = tracer.planes() if first else tracer.pixels()
        try:
            return trace(tracer, view.moved(view.index.reshape(1, *dims)))
        except BadInput as error:
            failures.append((len(tracer.layers), error))
    # The layout that got furthest is the one that was meant.
    raise max(failures, key=lambda failure: (failure[0], _SCRAMBLED not in str(failure[1])))[1]


def _layouts(dims: tuple[int, ...], hint: Shape | None) -> list[tuple[Shape, bool]]:
    """Image shapes, each with whether its channels come first. The likeliest leads."""
    match dims:
        case (a, b, c):
            layouts = [((a, b, c), False), ((b, c, a), True)]
        case (a, b):
            layouts = [((1, a, b), False), ((1, b, a), True), ((a, b, 1), False)]
        case (size,):
            layouts = [(hint, False)] if hint and math.prod(hint) == size else []
            layouts += [((1, size, 1), False), ((1, 1, size), False)]
            for channels in (1, 3):  # The model may reshape its input to a square picture.
                side = math.isqrt(size // channels)
                if side * side * channels == size:
                    layouts[-2:-2] = [((side, side, channels), first) for first in (False, True)]
            return layouts
        case _:
            raise BadInput(
                f"The model's input has {len(dims) + 1} axes; images and signals have 2 to 4."
            )
    return sorted(layouts, key=lambda layout: (layout[0] != hint, layout[0][2]))


def _keeps_sign(layer: Layer) -> bool:
    """Whether its result is never negative if its inputs are not."""
    if isinstance(layer, Conv):
        return layer.is_affine and layer.weights.min() >= 0 and layer.bias.min() >= 0
    return not isinstance(layer, Table)


def refuse_huge(values: float) -> None:
    if values > MAX_MAP_VALUES:
        raise Unsupported(f"makes a tensor past the limit of {MAX_MAP_VALUES:,} values")


def _limited(shape: Shape) -> Shape:
    if math.prod(shape) > MAX_MAP_VALUES:
        raise Unsupported(
            f"has a {format_shape(shape)} map, past the limit of {MAX_MAP_VALUES:,} values"
        )
    return shape
