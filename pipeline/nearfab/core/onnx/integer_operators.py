"""The operators that ONNX Runtime's quantizers write, as the float operators that they stand for.

That covers its three forms: QDQ, QOperator and dynamic.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from nearfab.core.onnx.call import Call, Operator, number
from nearfab.core.onnx.operators import OPERATORS
from nearfab.core.onnx.quantizers import along, dequantized, integer_format, requantized
from nearfab.core.onnx.tracer import Unsupported, View


def _kind(call: Call, zero: NDArray | None) -> np.dtype:
    named = call.attributes.get("output_dtype") or onnx.TensorProto.UINT8
    return onnx.helper.tensor_dtype_to_np_dtype(named) if zero is None else zero.dtype


def _axis(call: Call) -> tuple[int, int]:
    return call.attributes.get("axis", 1), call.attributes.get("block_size", 0)


def quantize_constant(call: Call) -> NDArray:
    values, kind = call.constant(0), _kind(call, call.constant(2))
    scale, zero = (along(call.constant(n, 0), values, *_axis(call)) for n in (1, 2))
    grid = integer_format(kind)
    return (np.rint(values / scale) + zero).clip(grid.low, grid.high).astype(kind)


def dequantize_constant(call: Call) -> tuple[NDArray, NDArray]:
    return dequantized(call.constant(0), call.constant(1), call.constant(2, 0), *_axis(call))


def _stored(call: Call, view: View, position: int) -> View:
    """`view` as integers, whose scale is the input at `position` and whose zero point is next."""
    scale, zero = call.constant(position), call.constant(position + 1)
    if scale is None:
        return view
    call.tracer.holds_integers = True
    middle = 0 if zero is None else int(number(zero.astype(np.float32)))
    return requantized(call.tracer, view, number(scale), middle, _kind(call, zero))


def _real(call: Call, position: int, axis: int = 0) -> tuple[Any, NDArray | None]:
    """The input at `position`, which its scale and zero point follow, and a constant's steps."""
    value, scale, zero = call.inputs[position], *(call.constant(position + n, 0) for n in (1, 2))
    if not isinstance(value, View):
        return dequantized(value, scale, zero, axis)
    if call.tracer.holds_integers:
        return value, None
    # No quantizer came before, so the model's input itself is integers.
    call.tracer.holds_integers = True
    return call.tracer.scale(value, number(scale), -number(scale) * number(zero)), None


def _as(call: Call, operator: str, *inputs: Any, steps: NDArray | None = None) -> View:
    last = bool(call.attributes.get("channels_last"))
    return OPERATORS[operator](
        replace(call, operator=operator, inputs=list(inputs), steps=steps, channels_last=last)
    )


def _bias(call: Call, position: int) -> Any:
    """Its scale is that of the products."""
    return call.constant(position, 0) * call.constant(1).astype(float) * call.constant(4)


def _conv(call: Call) -> View:
    weights, steps = _real(call, 3)
    return _stored(
        call, _as(call, "Conv", _real(call, 0)[0], weights, _bias(call, 8), steps=steps), 6
    )


def _matmul(call: Call) -> View:
    weights, steps = _real(call, 3, -1)
    return _stored(call, _as(call, "MatMul", _real(call, 0)[0], weights, steps=steps), 6)


def _gemm(call: Call) -> View:
    weights, steps = _real(call, 3, 0 if call.attributes.get("transB") else 1)
    bias = _bias(call, 6) * call.attributes.get("alpha", 1.0)
    return _stored(call, _as(call, "Gemm", _real(call, 0)[0], weights, bias, steps=steps), 7)


def _elementwise(operands: int) -> Operator:
    def read(call: Call) -> View:
        inputs = (_real(call, 3 * n)[0] for n in range(operands))
        return _stored(
            call, _as(call, call.operator.removeprefix("QLinear"), *inputs), 3 * operands
        )

    return read


def _concat(call: Call) -> View:
    parts = (_real(call, position)[0] for position in range(2, len(call.inputs), 3))
    return _stored(call, _as(call, "Concat", *parts), 0)


def _dynamic_product(call: Call) -> View:
    """Its input is at a scale of 1 here, and the model multiplies by the weights' scale next."""
    if not isinstance(call.inputs[0], View) or np.any(call.constant(2, 0)):
        raise Unsupported("does not follow DynamicQuantizeLinear: give nearfab the float model")
    operator = call.operator.removesuffix("Integer")
    weights, _ = dequantized(
        call.constant(1), 1, call.constant(3, 0), 0 if operator == "Conv" else -1
    )
    return _as(call, operator, call.data, weights)


INTEGER_OPERATORS: dict[str, Operator] = {
    "QuantizeLinear": lambda call: _stored(call, call.data, 1),
    "DequantizeLinear": lambda call: _real(call, 0)[0],
    "DynamicQuantizeLinear": lambda call: call.data,
    "ConvInteger": _dynamic_product,
    "MatMulInteger": _dynamic_product,
    "QLinearConv": _conv,
    "QLinearMatMul": _matmul,
    "QLinearConcat": _concat,
    "QGemm": _gemm,
    **{f"QLinear{name}": _elementwise(2) for name in ("Add", "Mul")},
    **{
        f"QLinear{name}": _elementwise(1)
        for name in ("AveragePool", "GlobalAveragePool", "LeakyRelu", "Sigmoid", "Softmax")
    },
}
