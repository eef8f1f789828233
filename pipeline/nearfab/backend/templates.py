"""How a Vitis project calls the C++ in nearfab_layers.h. Importing this registers both."""

import math
from pathlib import Path

from hls4ml.backends import get_backend
from hls4ml.backends.template import FunctionCallTemplate, LayerConfigTemplate
from hls4ml.model import layers as hls

from nearfab.backend.extensions import BorderAverage, MapProduct, TableLookup
from nearfab.core.integer import MAX_TABLE_INPUT_BITS

_HEADER = Path(__file__).with_name("nearfab_layers.h")
_FUNCTIONS = {
    TableLookup: "table_lookup",
    MapProduct: "map_product",
    BorderAverage: "border_average",
}
_WINDOW = (
    *("in_height", "in_width", "pool_height", "pool_width", "stride_height", "stride_width"),
    *("pad_top", "pad_left", "pad_bottom", "pad_right"),
)


def _inputs(node: hls.Layer) -> list[hls.TensorVariable]:
    return [node.get_input_variable(name) for name in node.inputs]


class _Config(LayerConfigTemplate):
    def __init__(self) -> None:
        super().__init__(tuple(_FUNCTIONS))

    def format(self, node: hls.Layer) -> str:
        pixels = [math.prod(source.shape[:-1]) for source in _inputs(node)]
        numbers, types = dict(zip(("n_pixels", "n_factors"), pixels, strict=False)), {}
        if isinstance(node, BorderAverage):
            numbers = {name: node.get_attr(name) for name in _WINDOW}
            types["accum_t"] = node.get_attr("accum_t").name
        elif isinstance(node, TableLookup):
            bits = MAX_TABLE_INPUT_BITS + 1
            types["grid_t"] = f"ap_fixed<{bits},{bits + node.get_attr('exponent')}>"
        members = [f"static const int {name} = {value}" for name, value in numbers.items()]
        members += [f"typedef {kind} {name}" for name, kind in types.items()]
        body = "".join(f"    {member};\n" for member in members)
        return f"struct config{node.index} {{\n{body}}};\n"


class _Call(FunctionCallTemplate):
    def __init__(self) -> None:
        super().__init__(tuple(_FUNCTIONS), include_header=[f"nnet_utils/{_HEADER.name}"])

    def format(self, node: hls.Layer) -> str:
        function = next(name for kind, name in _FUNCTIONS.items() if isinstance(node, kind))
        streams = [*_inputs(node), node.get_output_variable()]
        types = ", ".join(stream.type.name for stream in streams)
        arguments = ", ".join(each.name for each in (*streams, *node.get_weights()))
        return f"nnet::{function}<{types}, config{node.index}>({arguments});"


_backend = get_backend("Vitis")
_backend.register_template(_Config)
_backend.register_template(_Call)
_backend.register_source(_HEADER)
