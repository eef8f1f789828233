"""Hands a quantized network to hls4ml, as channels-last QONNX with every type spelt out.

qonnx's own conversion to channels last leaves average pools behind, and the types that hls4ml
infers lose bits in pools and activations.
"""

import itertools
from collections.abc import Mapping
from typing import Any, assert_never

import hls4ml
import numpy as np
from hls4ml.model import ModelGraph
from onnx import numpy_helper

from nearfab.backend import (
    extensions,
    templates,  # noqa: F401  (registers the C++)
)
from nearfab.backend.plugin import NAME
from nearfab.backend.rewrites import is_depthwise, without_groups
from nearfab.core.integer import Grid, IntegerLayer, IntegerTable, Span, lower, with_stored_tables
from nearfab.core.network import (
    INPUT,
    Add,
    Concat,
    Conv,
    Format,
    Layer,
    Network,
    Pool,
    Product,
    Table,
)
from nearfab.core.onnx.builder import CHANNELS_LAST, GraphBuilder, exact_format
from nearfab.core.onnx.write import window_attributes

IMAGE = "image"
"""hls4ml keeps the name "input" for itself."""


def convert(
    network: Network, backend: str, reuse: Mapping[str, int] | None = None, **options: Any
) -> ModelGraph:
    """`network` has been through `rewrites`. `reuse` has cycles per output pixel, by layer."""
    if writes_cpp := backend.lower() != NAME.lower():
        network = without_groups(network)
    writer = _Writer(with_stored_tables(network), reuse or {}, writes_cpp)
    model = writer.graph.model(writer.write())
    # Nothing may fall back on the default type. This one spoils every logit if anything does.
    config = {"Model": {"Strategy": "Resource", "Precision": "int<1>"}, "LayerName": writer.nodes}
    return hls4ml.converters.convert_from_onnx_model(
        model,
        backend=backend,
        hls_config=config,
        io_type="io_stream",
        image_shape=network.input_shape,
        check_source=False,  # Nothing here is lost on the way, and qonnx cannot run these nodes.
        **options,
    )


def _holding(grid: Grid) -> str:
    """The type that holds every value of `grid`. It has no logic to round or saturate."""
    bits = max(grid.span.bits, 2)
    return f"{'' if grid.span.signed else 'u'}fixed<{bits},{bits + grid.exponent}>"


def _rounding(grid: Format) -> str:
    modes = f"{'TRN' if grid.rounding == 'floor' else 'RND_CONV'},SAT{'_SYM' * grid.narrow}"
    return f"{'' if grid.signed else 'u'}fixed<{grid.bits},{grid.bits + grid.exponent},{modes}>"


def _constant_type(values: np.ndarray) -> str:
    grid = exact_format(values)
    return f"fixed<{grid.bits},{grid.bits + grid.exponent}>"


def _valid_reuse(conv: Conv, wanted: int | None) -> int:
    """hls4ml corrects a factor that its code cannot handle, but forgets to for a 1x1 kernel."""
    inputs = conv.weights[..., 0].size
    valid = [n for n in range(1, inputs) if inputs % n == 0]
    valid += [inputs * n for n in range(1, conv.units + 1) if conv.units % n == 0]
    return max(factor for factor in valid if factor <= (wanted or inputs))


def _total(step: IntegerLayer) -> Grid:
    """The layer's values before its activation."""
    tail = step.tail
    return Grid(tail.total, tail.result.exponent - tail.shift + tail.positive_gain.bit_length() - 1)


class _Writer:
    def __init__(self, network: Network, reuse: Mapping[str, int], writes_cpp: bool) -> None:
        self.network, self.reuse, self.writes_cpp = network, reuse, writes_cpp
        self.graph = GraphBuilder(IMAGE, network.input_shape, 1)
        self.nodes: dict[str, dict[str, Any]] = {}
        """hls4ml's settings, by node."""
        self.tensors: dict[str, str] = {}
        # Going back from a flat stream to a map is fragile, so only the last layers are MatMuls.
        self.flat = {layer.name for layer in itertools.takewhile(self._dense, network.layers[::-1])}

    def write(self) -> str:
        steps = lower(self.network).layers
        self.tensors[INPUT] = self._rounded("image_quant", IMAGE, self.network.input_format)
        for step in steps:
            layer = step.layer
            total = self._compute(step)
            tensor = self.graph.activation(layer.name, total, layer.activation)
            if tensor != total:
                slope = np.array([layer.activation.slope])
                self._type(tensor, result=_holding(step.tail.result), param=_constant_type(slope))
            # ap_fixed aborts if rounding drops more bits than a value has, as a fine input's may.
            apart = isinstance(layer, Concat) and tensor == total
            tensor = self._rounded(f"{layer.name}_quant", tensor, layer.output, apart)
            self.tensors[layer.name] = tensor
        return tensor

    def _dense(self, layer: Layer) -> bool:
        return isinstance(layer, Conv) and layer.is_dense(self.network.shapes[layer.inputs[0]])

    def _type(self, node: str, **types: str) -> None:
        self.nodes.setdefault(node, {}).setdefault("Precision", {}).update(types)

    def _rounded(self, name: str, tensor: str, grid: Format | None, apart: bool = False) -> str:
        """hls4ml drops a Quant whose input already has its type, which saves a stage.

        `apart` keeps that stage.
        """
        if grid is None:
            return tensor
        if not (apart or tensor in self.tensors.values()):  # The latter is another layer's output.
            self._type(tensor, result=_rounding(grid))
        node = self.graph.quant(name, tensor, grid)
        self._type(node, result=_rounding(grid))
        return node

    def _compute(self, step: IntegerLayer) -> str:
        layer, total = step.layer, _holding(_total(step))
        first, *others = (self.tensors[name] for name in layer.inputs)
        match layer:
            case Conv():
                return self._conv(layer, first, total)
            case Pool():
                return self._pool(layer, first, step.inputs[0])
            case Add():
                for term in others:
                    first = self.graph.node("Add", layer.name, [first, term])
                    self._type(first, result=total)
                return first
            case Concat():
                for number, part in enumerate(others, 1):  # hls4ml joins two at a time.
                    name = layer.name if number == len(others) else f"{layer.name}__part"
                    *size, channels = self.graph.dims[first]
                    dims = (*size, channels + self.graph.dims[part][-1])
                    first = self.graph.node("Concat", name, [first, part], dims, axis=3)
                    self._type(first, result=total)
                return first
            case Product():
                node = self._extension(extensions.MapProduct, layer, [first, *others])
                self._type(node, result=total)
                return node
            case Table():
                assert isinstance(step, IntegerTable)
                return self._table(step, first, total)
        assert_never(layer)

    def _extension(self, kind: type, layer: Layer, inputs: list[str], **attributes: Any) -> str:
        dims = self.network.shapes[layer.name]
        return self.graph.node(
            kind.__name__, layer.name, inputs, dims, domain=extensions.DOMAIN, **attributes
        )

    def _table(self, step: IntegerTable, source: str, total: str) -> str:
        lookup = step.lookup
        node = self._extension(
            extensions.TableLookup,
            step.layer,
            [source],
            table=numpy_helper.from_array(lookup.values),
            starts=numpy_helper.from_array(lookup.starts),
            first=lookup.first,
            exponent=lookup.exponent,
            label=lookup.name,
        )
        entries = Grid(Span(0, lookup.values.size), 0)
        self._type(node, result=total, table=total, starts=_holding(entries))
        return node

    def _conv(self, conv: Conv, source: str, total: str) -> str:
        graph, name = self.graph, conv.name
        bias = graph.constant(f"{name}_bias", conv.bias, np.float64)
        if name in self.flat:
            if len(graph.dims[source]) > 1:
                size = (conv.weights[..., 0].size,)
                source = graph.node("Flatten", f"{name}_flat", [source], size)
                self._type(source, result="auto")
            weights = graph.constant(f"{name}_weights", conv.weights.reshape(-1, conv.units))
            node = graph.node("MatMul", name, [source, weights], (conv.units,))
            tensor = graph.node("Add", f"{name}_biased", [node, bias])
            # Only a result that is left open lets hls4ml take the bias into the dense layer.
            self._type(node, result="auto")
            self._type(tensor, result=total)
        else:
            weights = graph.constant(f"{name}_weights", conv.weights.transpose(3, 0, 1, 2))
            stock = conv.groups == 1 or is_depthwise(conv)
            node = tensor = graph.node(
                "Conv" if stock else extensions.GroupedConv.__name__,
                name,
                [source, weights, bias],
                self.network.shapes[name],
                domain=CHANNELS_LAST if stock else extensions.DOMAIN,
                group=conv.groups,
                dilations=(1, 1),
                **window_attributes(conv.window),
            )
            self._type(node, result=total)
        self._type(
            node, weight=_constant_type(conv.weights), bias=_constant_type(conv.bias), accum=total
        )
        self.nodes[node]["ReuseFactor"] = _valid_reuse(conv, self.reuse.get(name))
        if is_depthwise(conv):  # hls4ml's Resource strategy puts their weights in the wrong order.
            self.nodes[node] |= {"Strategy": "Latency", "ReuseFactor": self.reuse.get(name, 1)}
        return tensor

    def _pool(self, pool: Pool, source: str, grid: Grid) -> str:
        graph, window = self.graph, window_attributes(pool.window)
        top, left, bottom, right = pool.window.pads
        # hls4ml's C++ pads no pool itself. `rewrites` has seen to it that zeros lose any maximum.
        explicit = not pool.skips_padding if pool.kind == "average" else self.writes_cpp
        if any(pool.window.pads) and explicit:
            rows, columns, channels = graph.dims[source]
            widths = (0, top, left, 0, 0, bottom, right, 0)
            pads = graph.constant(f"{pool.name}_pads", widths, np.int64)
            dims = (top + rows + bottom, left + columns + right, channels)
            source = graph.node("Pad", f"{pool.name}_padded", [source, pads], dims)
            window["pads"] = (0, 0, 0, 0)
        if pool.kind == "average":
            # Enough spare bits that a truncated mean never crosses a point where rounding changes.
            coarser = max(grid.exponent - (pool.output or grid).exponent, 0)
            spare = coarser + pool.window.area.bit_length() + 1
            grid = Grid(grid.span * (pool.window.area << spare), grid.exponent - spare)
        if pool.skips_padding:
            node = self._extension(extensions.BorderAverage, pool, [source], **window)
        else:
            operator, dims = f"{pool.kind.title()}Pool", self.network.shapes[pool.name]
            node = graph.node(operator, pool.name, [source], dims, domain=CHANNELS_LAST, **window)
        self._type(node, accum=_holding(grid), result=_holding(grid))
        return node
