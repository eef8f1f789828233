"""The quantizers of QONNX, ONNX and TFLite: on constants, and on tensors.

A tensor's View always holds real values, also where the model holds the integers for them.
"""

import math
from dataclasses import replace
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from nearfab.core.network import RELU, Activation, Format
from nearfab.core.onnx.call import Call, number
from nearfab.core.onnx.fold import is_power_of_two
from nearfab.core.onnx.ranges import Range
from nearfab.core.onnx.tracer import Tracer, Unsupported, View

_ROUNDINGS: dict[str, Literal["floor", "even"]] = {
    "FLOOR": "floor",
    "ROUND": "even",
    "HALF_EVEN": "even",
}
_RELU6_TOP = 6.0


def quant(call: Call) -> View:
    """QONNX's Quant, IntQuant and BipolarQuant."""
    scale, zero = _positive(call.constant(1)), call.constant(2, 0)
    bits, signed = number(call.constant(3, 1)), bool(call.attributes.get("signed", 1))
    tracer, mode = call.tracer, call.attributes.get("rounding_mode", "ROUND")
    if signed and bits == 1:  # -1 or +1, as 2 * b - 1. Adding 1 makes every value from 0 up a 1.
        bit = tracer.quantize(tracer.scale(call.data, offset=1 + zero * scale), Format(1, False, 0))
        return tracer.scale(bit, 2 * scale, -scale * (1 + zero))
    if mode.upper() not in _ROUNDINGS:
        raise Unsupported(f"rounds by {mode}: use ROUND or FLOOR")
    if bits not in range(1, 33):
        raise Unsupported(f"has a width of {bits:g}: use whole bits, from 1 to 32")
    narrow = bool(call.attributes.get("narrow", 1))
    grid = Format(int(bits), signed, 0, _ROUNDINGS[mode.upper()], narrow)
    return _rounded(tracer, call.data, scale, zero, grid)


def quant_range(
    parameters: list[NDArray], attributes: dict[str, Any]
) -> tuple[float, float] | None:
    """The ends of a Quant's grid, if it has 8 bits at most and is the same for all channels."""
    scale, zero, bits = (np.unique(values) for values in parameters)
    if len(scale) > 1 or len(zero) > 1 or not 2 <= bits.item() <= 8:
        return None
    grid = Format(int(bits.item()), bool(attributes.get("signed", 1)), 0)
    return (grid.low - zero.item()) * scale.item(), (grid.high - zero.item()) * scale.item()


def requantized(tracer: Tracer, view: View, scale: float, zero: int, kind: np.dtype) -> View:
    """A tensor that ONNX or TFLite stores as integers of `kind`. See `Tracer.quantizers`."""
    stored = _requantized(tracer, view, scale, zero, kind)
    return replace(stored, ahead_of_sigmoid=view.ahead_of_sigmoid)


def _requantized(tracer: Tracer, view: View, scale: float, zero: int, kind: np.dtype) -> View:
    grid, scale = integer_format(kind), float(_positive(scale))
    low, high = (grid.low - zero) * scale, (grid.high - zero) * scale
    if view.ranked or (view.scaling is not None and tracer.quantizers != "round"):
        return view
    if tracer.quantizers == "round":
        return _rounded(tracer, view, np.array(scale), zero, grid)
    if not tracer.is_computed(view):
        return view
    if tracer.quantizers == "ranges":
        marker = Range(grid.bits, low < 0, 0, ends=(low, high))
        return tracer.quantize(_implied(tracer, view, low, high), marker)
    if tracer.quantizers == "clip":
        return tracer.clip(view, 0 if tracer.is_never_negative(view) else low, high)
    return _implied(tracer, view, low, high)


def _implied(tracer: Tracer, view: View, low: float, high: float) -> View:
    """Converters remove a ReLU or a ReLU6 whose work the range does."""
    if low == 0 and math.isclose(high, _RELU6_TOP, rel_tol=1e-3):
        return tracer.activate(view, Activation(0.0, _RELU6_TOP))
    return tracer.activate(view, RELU) if low == 0 and not tracer.is_never_negative(view) else view


def integer_format(kind: np.dtype) -> Format:
    bits = kind.name.removeprefix("u").removeprefix("int")
    if not bits.isdigit():
        raise Unsupported(
            f"quantizes to {kind.name}: use integers, or give nearfab the float model"
        )
    return Format(int(bits), not kind.name.startswith("u"), 0, "even")


def _positive(scale: ArrayLike) -> NDArray[np.float64]:
    values = np.asarray(scale, np.float64)
    if not (np.isfinite(values) & (values > 0)).all():
        raise Unsupported("has a scale that is not a positive number: export it again")
    return values


def _rounded(tracer: Tracer, view: View, scale: NDArray, zero: ArrayLike, grid: Format) -> View:
    """(x / scale + zero), rounded to `grid`, and taken back to real values."""
    if is_power_of_two(scale) and not (np.ptp(scale) or np.any(zero)):
        return tracer.quantize(view, replace(grid, exponent=int(math.log2(scale.flat[0]))))
    if grid.signed and not grid.narrow and np.all(zero == grid.low):
        grid, zero = replace(grid, signed=False), 0
    steps = tracer.quantize(tracer.scale(view, 1 / scale, zero), grid)
    return tracer.scale(steps, scale, -scale * zero)


def quant_of_constant(call: Call) -> NDArray:
    from qonnx.custom_op.general.intquant import int_quant

    values, scale = call.inputs[:2]
    if call.operator == "BipolarQuant":
        return np.where(values >= 0, scale, -scale)
    modes = (call.attributes.get(name, 1) for name in ("signed", "narrow"))
    rounding = call.attributes.get("rounding_mode", "ROUND")
    return np.asarray(int_quant(values, scale, *call.inputs[2:4], *modes, rounding), np.float32)


def along(parameter: ArrayLike, like: NDArray, axis: int, block: int = 0) -> NDArray[np.float32]:
    """A scale or a zero point, shaped to broadcast against `like`."""
    values = np.asarray(parameter).astype(np.float32)
    if values.size == 1:
        return values.reshape(())
    if block:
        return values.take(np.arange(like.shape[axis]) // block, axis)
    return values.reshape(-1, *[1] * (like.ndim - 1 - axis % like.ndim))


def dequantized(
    integers: NDArray, scale: ArrayLike, zero: ArrayLike, axis: int, block: int = 0
) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """The real values, and the step of each."""
    steps, zeros = (along(each, integers, axis, block) for each in (scale, zero))
    values = (integers.astype(np.float32) - zeros) * steps
    return values, np.broadcast_to(steps, integers.shape)
