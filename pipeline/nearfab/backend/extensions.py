"""Layers that hls4ml's ONNX parser lacks. Importing this registers them, through its extension API.

They have no C++, so only the Amaranth backend can build them.
"""

from typing import Any

import onnx
from hls4ml.converters import register_onnx_layer_handler
from hls4ml.converters.onnx_to_hls import get_constant_value, get_onnx_attribute
from hls4ml.model import layers as hls
from hls4ml.model.attributes import Attribute

from nearfab.core.network import Window

DOMAIN = "nearfab"


class GroupedConv(hls.Conv2D):
    """A channels-last convolution with any number of groups, and of units in each."""

    _expected_attributes = (Attribute("group"),)


def _parse_grouped_conv(
    node: onnx.NodeProto, inputs: list[str], shapes: list[list[int]], graph: onnx.GraphProto
) -> dict[str, Any]:
    weights, bias = (get_constant_value(graph, name) for name in inputs[1:])
    sizes = (tuple(get_onnx_attribute(node, key)) for key in ("kernel_shape", "strides", "pads"))
    window = Window(*sizes)
    _, rows, columns, channels = shapes[0]
    layer = {
        "name": node.name,
        "class_name": GroupedConv.__name__,
        "inputs": inputs[:1],
        "outputs": list(node.output),
        "data_format": "channels_last",
        "group": get_onnx_attribute(node, "group"),
        "n_chan": channels,
        "n_filt": len(weights),
        "weight_data": weights.transpose(1, 2, 3, 0),
        "bias_data": bias,
    }
    for prefix, (height, width) in {
        "in": (rows, columns),
        "out": window.positions(rows, columns),
        "filt": window.kernel,
        "stride": window.stride,
    }.items():
        layer |= {f"{prefix}_height": height, f"{prefix}_width": width}
    sides = ("pad_top", "pad_left", "pad_bottom", "pad_right")
    return layer | dict(zip(sides, window.pads, strict=True))


hls.register_layer(GroupedConv.__name__, GroupedConv)
register_onnx_layer_handler(GroupedConv.__name__, _parse_grouped_conv)
