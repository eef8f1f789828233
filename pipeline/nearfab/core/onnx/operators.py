"""What each ONNX operator means. To support another, add a function to OPERATORS."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import reduce
from typing import Literal

import numpy as np
import onnx
from numpy.typing import NDArray

from nearfab.core import functions
from nearfab.core.functions import Formula, X
from nearfab.core.network import RELU, Activation, Window
from nearfab.core.onnx.call import Call, Operator, number
from nearfab.core.onnx.fold import is_power_of_two
from nearfab.core.onnx.quantizers import quant
from nearfab.core.onnx.tracer import Tracer, Unsupported, View, refuse_huge

_RECIPROCAL = Formula("divide", (1.0, X))
_FUNCTIONS = {
    "Sigmoid": functions.SIGMOID,
    "Tanh": functions.TANH,
    "HardSwish": functions.HARD_SWISH,
    "Mish": functions.MISH,
    "Softplus": functions.SOFTPLUS,
    "Softsign": functions.SOFTSIGN,
    "Reciprocal": _RECIPROCAL,
    "Abs": Formula("abs", (X,)),
    "Sqrt": Formula("sqrt", (X,)),
    "Exp": Formula("exp", (X,)),
    "Log": Formula("log", (X,)),
    "Erf": Formula("erf", (X,)),
}


def _spatial(operator: Callable[[Call, View], View]) -> Operator:
    """Gives `operator` a tensor with channels first and two more axes, whatever the node has."""

    def adapted(call: Call) -> View:
        view, last = call.data, call.channels_last
        index = np.moveaxis(view.index, -1, 1) if last else view.index
        if index.ndim not in (3, 4):
            raise Unsupported(f"works in {index.ndim - 2} dimensions: use one or two")
        result = operator(call, view.moved(index[:, :, None] if index.ndim == 3 else index))
        index = result.index[:, :, 0] if index.ndim == 3 else result.index
        return result.moved(np.moveaxis(index, 1, -1) if last else index)

    return adapted


def _pair(values: list[int], filler: int) -> tuple[int, int]:
    rows, columns = [filler, *values][-2:]
    if min(rows, columns) < filler:
        raise Unsupported("has a size, stride or padding that is too small")
    return rows, columns


def _window(call: Call, view: View, kernel: tuple[int, int]) -> Window:
    stride, mode = (
        _pair(call.attributes.get("strides", [1]), 1),
        call.attributes.get("auto_pad", "NOTSET"),
    )
    pads = call.attributes.get("pads", [0, 0])
    before, after = _pair(pads[: len(pads) // 2], 0), _pair(pads[len(pads) // 2 :], 0)
    if mode.startswith("SAME"):
        sizes = np.array(view.index.shape[2:])
        needed = np.maximum((sizes - 1) // stride * stride + kernel - sizes, 0)
        before, after = (needed // 2).tolist(), (needed - needed // 2).tolist()
        before, after = (before, after) if mode == "SAME_UPPER" else (after, before)
    return Window(kernel, stride, (*before, *after))


def _weights(call: Call, unit_axis: int) -> tuple[NDArray, NDArray | None]:
    """A quantized network keeps the weights' integers, and then the scale of each unit is given."""
    weights, steps = call.constant(1), call.steps
    if steps is None or call.tracer.quantizers != "round" or is_power_of_two(steps):
        return weights, None
    by_unit = np.moveaxis(steps, unit_axis, -1).reshape(-1, steps.shape[unit_axis])
    if np.ptp(by_unit, axis=0).any():
        raise Unsupported("has weights with several scales in one unit: use one for each unit")
    integers = weights / steps
    if not np.allclose(integers, np.rint(integers), atol=0.01):
        raise Unsupported("has weights with a zero point between two integers: use a whole one")
    return np.rint(integers), by_unit[0].astype(np.float64)


@_spatial
def _conv(call: Call, view: View) -> View:
    weights, scale = _weights(call, 0)
    if call.channels_last:
        weights = np.moveaxis(weights, -1, 1)
    weights = (weights[:, :, None] if weights.ndim == 3 else weights).transpose(2, 3, 1, 0)
    rows, columns = _pair(call.attributes.get("dilations", [1]), 1)
    kernel = ((weights.shape[0] - 1) * rows + 1, (weights.shape[1] - 1) * columns + 1)
    window = _window(call, view, kernel)
    if (rows, columns) != (1, 1) and min(window.positions(*view.index.shape[2:])) > 0:
        refuse_huge(math.prod((*kernel, *weights.shape[2:])))
        packed, weights = weights, np.zeros((*kernel, *weights.shape[2:]), weights.dtype)
        weights[::rows, ::columns] = packed
    elif (rows, columns) != (1, 1):
        raise Unsupported("is dilated beyond the size of its input")
    bias, groups = call.constant(2, 0), call.attributes.get("group", 1)
    if scale is None:
        return call.tracer.conv(view, weights, bias, window, groups)
    sums = call.tracer.conv(view, weights, 0, window, groups)
    return call.tracer.scale(sums, scale.reshape(-1, 1, 1), np.reshape(bias, (-1, 1, 1)))


@_spatial
def _pool(call: Call, view: View) -> View:
    if max(call.attributes.get("dilations", [1])) > 1:
        raise Unsupported("is a dilated pool: use a plain one")
    window = _window(call, view, _pair(call.attributes["kernel_shape"], 1))
    sizes, before, after = np.array([view.index.shape[2:], window.pads[:2], window.pads[2:]])
    rounded = np.ceil if call.attributes.get("ceil_mode") else np.floor
    steps = rounded((sizes + before + after - window.kernel) / window.stride).astype(int)
    if call.attributes.get("ceil_mode"):  # No window starts beyond the input.
        steps = np.minimum(steps, (sizes + before - 1) // window.stride)
    overhang = steps * window.stride + window.kernel - sizes - before
    bottom, right = np.maximum(after, overhang).tolist()
    window = replace(window, pads=(*window.pads[:2], bottom, right))
    if call.operator == "MaxPool":
        return call.tracer.pool(view, "max", window)
    uncounted = window.pads
    if call.attributes.get("count_include_pad"):  # Even then, not what `ceil_mode` adds.
        uncounted = (0, 0, bottom - int(after[0]), right - int(after[1]))
        if any(uncounted):
            refuse_huge(view.index.shape[1] * np.prod(sizes + before + after, dtype=float))
            view = view.moved(
                np.pad(view.index, ((0, 0), (0, 0), *zip(before, after, strict=True)))
            )
            window = replace(window, pads=uncounted)
    return call.tracer.pool(view, "average", window, counts_padding=not any(uncounted))


def _global_pool(call: Call) -> View:
    kind: Literal["max", "average"] = "max" if "Max" in call.operator else "average"
    return call.tracer.reduce(call.data, kind, range(2, call.data.index.ndim))


def _reduce(call: Call) -> View:
    view, operator = call.data, call.operator
    axes = [int(axis) for axis in call.attributes.get("axes", call.constant(1, []))]
    result = call.tracer.reduce(view, "max" if operator == "ReduceMax" else "average", axes)
    if call.attributes.get("keepdims", 1):
        return result
    return result.moved(result.index.squeeze(tuple(axes)))


def _matmul(call: Call) -> View:
    matrix, scale = _weights(call, -1)
    sums = call.tracer.dense(call.data, matrix)
    return sums if scale is None else call.tracer.scale(sums, scale)


def _gemm(call: Call) -> View:
    view = call.data.moved(call.data.index.T) if call.attributes.get("transA") else call.data
    turned, alpha = call.attributes.get("transB"), call.attributes.get("alpha", 1.0)
    matrix, scale = _weights(call, 0 if turned else 1)
    product = call.tracer.dense(view, (matrix.T if turned else matrix) * alpha)
    bias = call.constant(2, 0) * call.attributes.get("beta", 1.0)
    return call.tracer.scale(product, 1.0 if scale is None else scale, bias)


def _batch_norm(call: Call) -> View:
    gamma, beta, mean, variance = (call.constant(n).astype(np.float64) for n in range(1, 5))
    if call.attributes.get("training_mode"):
        raise Unsupported("is in training mode: export the model for inference")
    scale = gamma / np.sqrt(variance + call.attributes.get("epsilon", 1e-5))
    trailing = 0 if call.channels_last else call.data.index.ndim - 2
    shape = (-1, *[1] * trailing)
    return call.tracer.scale(call.data, scale.reshape(shape), (beta - mean * scale).reshape(shape))


def _sum(call: Call) -> View:
    views, constants = call.operands()
    total = call.tracer.add(views) if len(views) > 1 else views[0]
    return call.tracer.scale(total, offset=sum(constants)) if constants else total


def _subtract(call: Call) -> View:
    left, right = call.inputs
    negated = call.tracer.scale(right, -1.0) if isinstance(right, View) else -right
    return _sum(replace(call, inputs=[left, negated]))


def _multiply(call: Call) -> View:
    views, constants = call.operands()
    product = reduce(call.tracer.multiply, views)
    return call.tracer.scale(product, math.prod(constants)) if constants else product


def _divide(call: Call) -> View:
    left, right = call.inputs
    if not isinstance(right, View):
        return call.tracer.scale(left, 1 / right.astype(np.float64))
    return _multiply(replace(call, inputs=[left, call.tracer.apply(right, _RECIPROCAL)]))


def _concat(call: Call) -> View:
    views, constants = call.operands()
    if any(constant.size for constant in constants):
        raise Unsupported("joins a constant to a map: use padding, or a bias")
    return call.tracer.concatenate(views, call.attributes["axis"])


def _clip(call: Call) -> View:
    low = call.attributes.get("min", call.constant(1, -np.inf))
    high = call.attributes.get("max", call.constant(2, np.inf))
    return call.tracer.clip(call.data, number(low), number(high))


def _limit(call: Call) -> View:
    tracer, (views, constants), sign = (
        call.tracer,
        call.operands(),
        1 - 2 * (call.operator == "Min"),
    )

    def further(a: View, b: View) -> View:
        """max(a, b) is a + relu(b - a), and min(a, b) is a - relu(a - b)."""
        if sign < 0:
            return tracer.add([a, tracer.scale(_excess(tracer, a, b), -1.0)])
        return tracer.add([a, _excess(tracer, b, a)])

    view = reduce(further, views)
    for limit in map(number, constants):
        view = tracer.clip(view, *((limit, np.inf) if sign > 0 else (-np.inf, limit)))
    return view


def _excess(tracer: Tracer, first: View, second: View) -> View:
    return tracer.activate(tracer.add([first, tracer.scale(second, -1.0)]), RELU)


def _leaky(call: Call) -> View:
    tracer, view = call.tracer, call.data
    slope = np.asarray(call.constant(1, call.attributes.get("alpha", 0.01)), np.float64)
    if not np.ptp(slope) and 0 <= slope.flat[0] <= 1:
        return tracer.activate(view, Activation(float(slope.flat[0])))
    positive = tracer.scale(tracer.activate(view, RELU), 1 - slope)
    return tracer.add([tracer.scale(view, slope), positive])


def _hard_sigmoid(call: Call) -> View:
    """As a clip it joins the layer before it, which is cheaper than a table and rounds once."""
    slope, middle = call.attributes.get("alpha", 0.2), call.attributes.get("beta", 0.5)
    return call.tracer.clip(call.tracer.scale(call.data, slope, middle), 0, 1)


def _function(call: Call) -> View:
    alpha = call.attributes.get("alpha", 1.0)
    match call.operator:
        case "Elu":
            function = functions.elu(alpha)
        case "Celu":
            function = functions.elu().of(X / alpha) * alpha
        case "Selu":
            function = functions.elu(call.attributes.get("alpha", functions.SELU_ALPHA))
            function *= call.attributes.get("gamma", functions.SELU_GAIN)
        case "Gelu":
            is_exact = call.attributes.get("approximate") != "tanh"
            function = functions.GELU if is_exact else functions.TANH_GELU
        case "Swish":
            function = X * functions.SIGMOID.of(X * alpha)
        case "Pow":
            function = Formula("power", (X, number(call.constant(1))))
        case operator:
            function = _FUNCTIONS[operator]
    return call.tracer.apply(call.data, function)


def _softmax(call: Call) -> View:
    index = call.data.index
    if index.shape[call.attributes.get("axis", np.argmax(index.shape))] != index.size:
        raise Unsupported("is not over all of the logits: flatten them first")
    return replace(call.data, ranked=True, ahead_of_sigmoid=None)


def _cast(call: Call) -> View:
    if call.attributes.get("to") not in (onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE):
        raise Unsupported("changes the type of the data: export the model in float32")
    return call.data


def _response_norm(call: Call) -> View:
    size, option = call.attributes["size"], call.attributes.get
    alpha = option("alpha", 1e-4) / size  # ONNX averages the squares.
    return call.tracer.normalise(call.data, size, alpha, option("beta", 0.75), option("bias", 1.0))


OPERATORS: dict[str, Operator] = {
    "Conv": _conv,
    "MatMul": _matmul,
    "Gemm": _gemm,
    "MaxPool": _pool,
    "AveragePool": _pool,
    "GlobalMaxPool": _global_pool,
    "GlobalAveragePool": _global_pool,
    "ReduceMax": _reduce,
    "ReduceMean": _reduce,
    "BatchNormalization": _batch_norm,
    "LRN": _response_norm,
    "Add": _sum,
    "Sum": _sum,
    "Sub": _subtract,
    "Mul": _multiply,
    "Div": _divide,
    "Concat": _concat,
    "Neg": lambda call: call.tracer.scale(call.data, -1.0),
    "Relu": lambda call: call.tracer.activate(call.data, RELU),
    "LeakyRelu": _leaky,
    "PRelu": _leaky,
    "Clip": _clip,
    "Min": _limit,
    "Max": _limit,
    "Softmax": _softmax,
    "LogSoftmax": _softmax,
    "HardSigmoid": _hard_sigmoid,
    **dict.fromkeys(("Elu", "Selu", "Celu", "Gelu", "Swish", "Pow", *_FUNCTIONS), _function),
    "Cast": _cast,
    "Dropout": lambda call: call.data,
    "Identity": lambda call: call.data,
    "Quant": quant,
    "IntQuant": quant,
    "BipolarQuant": quant,
}
