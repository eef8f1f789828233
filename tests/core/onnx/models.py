"""Small ONNX models in ONNX's own text syntax."""

import numpy as np
import onnx
import onnx.parser

from nearfab.core.onnx.builder import QUANT_DOMAIN


def model(dims, nodes, logits=None, opset=13, **constants):
    """`nodes` lead from x to y. `q.Quant` is QONNX's. Constants are float32, unless arrays."""
    inputs, outputs = ",".join(map(str, dims)), f"1,{logits}" if logits else ""
    text = f"""
        <ir_version: 8, opset_import: ["" : {opset}, "{QUANT_DOMAIN}" : 1]>
        net (float[{inputs}] x) => (float[{outputs}] y) {{ {nodes} }}
    """
    parsed = onnx.parser.parse_model(text.replace(" q.", f" {QUANT_DOMAIN}."))
    for name, values in constants.items():
        array = values if isinstance(values, np.ndarray) else np.float32(values)
        parsed.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    for node in parsed.graph.node:
        node.name = f"make_{node.output[0]}"
    return parsed


def noise(*shape):
    return np.random.default_rng(sum(shape)).normal(0, 0.5, shape).astype(np.float32)


def quant(result, source, scale, bits, signed=1, narrow=0, mode="ROUND", zero=0):
    """A Quant node with constants of its own. `scale` is a number, or a constant's name."""

    def constant(key, value):
        return f"{result}_{key} = Constant <value = float {{{float(value)!r}}}> ()\n"

    named = isinstance(scale, str)
    return (
        ("" if named else constant("s", scale))
        + constant("z", zero)
        + constant("b", bits)
        + f'{result} = q.Quant <signed={signed}, narrow={narrow}, rounding_mode="{mode}"> '
        + f"({source}, {scale if named else f'{result}_s'}, {result}_z, {result}_b)\n"
    )


def brevitas_style(prefix="", source="x"):
    """Channels first, with per-channel weight scales, a skip connection and a Gemm."""
    nodes = f"""
        {prefix}
        {quant("i", source, 2**-7, 8)}
        {quant("w1q", "w1", "channel_scales", 4, narrow=1)}
        {quant("b1q", "b1", 2**-10, 16)}
        c1 = Conv <kernel_shape=[3,3], strides=[1,1], pads=[1,1,1,1], group=1, dilations=[1,1]>
            (i, w1q, b1q)
        r1 = Relu (c1)
        {quant("a1", "r1", 2**-3, 4, signed=0, narrow=1)}
        {quant("w2q", "w2", 2**-3, 4)}
        c2 = Conv <kernel_shape=[1,1], strides=[1,1], pads=[0,0,0,0], group=1, dilations=[1,1]>
            (a1, w2q)
        {quant("a2", "c2", 2**-3, 6, mode="FLOOR")}
        sum = Add (a1, a2)
        pooled = MaxPool <kernel_shape=[2,2], strides=[2,2], pads=[0,0,0,0]> (sum)
        flat = Flatten (pooled)
        {quant("w3q", "w3", 2**-4, 5)}
        {quant("b3q", "b3", 2**-7, 12)}
        y = Gemm <transB=1> (flat, w3q, b3q)
    """
    return model(
        (1, 3, 6, 8),
        nodes,
        logits=5,
        w1=noise(4, 3, 3, 3),
        channel_scales=np.float32([2**-3, 2**-2, 2**-3, 2**-4]).reshape(4, 1, 1, 1),
        b1=noise(4),
        w2=noise(4, 4, 1, 1),
        w3=noise(5, 48),
        b3=noise(5),
        full_scale=255,
    )
