"""Layers that hls4ml's ONNX parser lacks. Importing this registers them, through its extension API.

All have their channels last. `templates` gives them C++, apart from GroupedConv.
"""

from typing import Any

import onnx
from hls4ml.converters import register_onnx_layer_handler
from hls4ml.converters.onnx_to_hls import get_constant_value, get_onnx_attribute
from hls4ml.model import layers as hls
from hls4ml.model.attributes import Attribute, TypeAttribute, WeightAttribute
from onnx import numpy_helper

from nearfab.core.network import Window

DOMAIN = "nearfab"


class GroupedConv(hls.Conv2D):
    """A convolution with any number of groups, and of units in each."""

    _expected_attributes = (Attribute("group"),)


class TableLookup(hls.Layer):
    """table[starts[channel] + x / 2**exponent], where the table's rows begin at `first`."""

    _expected_attributes = (
        *(Attribute(name) for name in ("first", "exponent")),
        *(kind(name) for kind in (WeightAttribute, TypeAttribute) for name in ("table", "starts")),
    )

    def initialize(self) -> None:
        self.add_output_variable(self.get_input_variable().shape)
        self.add_weights_variable("table")
        self.add_weights_variable("starts")


class MapProduct(hls.Layer):
    """A map times another of the same shape, or of one pixel."""

    def initialize(self) -> None:
        self.add_output_variable(self.get_input_variable(self.inputs[0]).shape)


class BorderAverage(hls.Layer):
    """An average pool that leaves its padding out."""

    _expected_attributes = (TypeAttribute("accum"),)

    def initialize(self) -> None:
        sizes = ("out_height", "out_width", "n_chan")
        self.add_output_variable([self.get_attr(name) for name in sizes])


def _parse(
    node: onnx.NodeProto, inputs: list[str], shapes: list[list[int]], graph: onnx.GraphProto
) -> dict[str, Any]:
    layer = {
        "name": node.name,
        "class_name": node.op_type,
        "inputs": inputs,
        "outputs": list(node.output),
        "data_format": "channels_last",
        "n_chan": shapes[0][-1],
    }
    match node.op_type:
        case GroupedConv.__name__:
            weights, bias = (get_constant_value(graph, name) for name in inputs[1:])
            layer |= _window(node, shapes[0], "filt") | {
                "inputs": inputs[:1],
                "group": get_onnx_attribute(node, "group"),
                "n_filt": len(weights),
                "weight_data": weights.transpose(1, 2, 3, 0),
                "bias_data": bias,
            }
        case TableLookup.__name__:
            layer |= {key: get_onnx_attribute(node, key) for key in ("first", "exponent", "label")}
            for key in ("table", "starts"):
                layer[f"{key}_data"] = numpy_helper.to_array(get_onnx_attribute(node, key))
        case BorderAverage.__name__:
            layer |= _window(node, shapes[0], "pool")
    return layer


def _window(node: onnx.NodeProto, shape: list[int], kernel_prefix: str) -> dict[str, Any]:
    sizes = (tuple(get_onnx_attribute(node, key)) for key in ("kernel_shape", "strides", "pads"))
    window, (_, rows, columns, _) = Window(*sizes), shape
    sides = ("pad_top", "pad_left", "pad_bottom", "pad_right")
    attributes = dict(zip(sides, window.pads, strict=True))
    for prefix, (height, width) in {
        "in": (rows, columns),
        "out": window.positions(rows, columns),
        kernel_prefix: window.kernel,
        "stride": window.stride,
    }.items():
        attributes |= {f"{prefix}_height": height, f"{prefix}_width": width}
    return attributes


for _kind in GroupedConv, TableLookup, MapProduct, BorderAverage:
    hls.register_layer(_kind.__name__, _kind)
    register_onnx_layer_handler(_kind.__name__, _parse)
