"""What each kind of Keras layer does to the tracer. A new kind needs one `@_rule` here.

Where ONNX has an operator for the same thing, a rule only puts the layer's options in its terms.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from nearfab.core import functions
from nearfab.core.errors import BadInput
from nearfab.core.functions import Formula, X
from nearfab.core.network import LINEAR, RELU, Activation
from nearfab.core.onnx.call import Call
from nearfab.core.onnx.importer import USUAL_ADVICE, blamed
from nearfab.core.onnx.operators import OPERATORS
from nearfab.core.onnx.tracer import Tracer, Unsupported, View, refuse_huge

_KERAS_2_OPERATIONS = {
    "__operators__.add": "Add",
    "math.add": "Add",
    "math.subtract": "Subtract",
    "math.multiply": "Multiply",
    "math.truediv": "TrueDivide",
    "nn.relu": "Relu",
    "nn.relu6": "Relu6",
    "math.sigmoid": "Sigmoid",
    "math.tanh": "Tanh",
    "nn.silu": "Silu",
    "math.maximum": "Maximum",
    "math.minimum": "Minimum",
}
_ARITHMETIC = {
    "Add": "Sum",
    "Average": "Sum",
    "Subtract": "Sub",
    "Multiply": "Mul",
    "TrueDivide": "Div",
    "Divide": "Div",
    "Maximum": "Max",
    "Minimum": "Min",
}
_ENDINGS = {"softmax": "Softmax", "log_softmax": "LogSoftmax"}
_RECTIFIERS = {
    "linear": LINEAR,
    "relu": RELU,
    "relu6": Activation(slope=0.0, ceiling=6.0),
    "leaky_relu": Activation(slope=0.2),
}
_FUNCTIONS = {
    "sigmoid": functions.SIGMOID,
    "tanh": functions.TANH,
    "silu": functions.SILU,
    "swish": functions.SILU,
    "hard_silu": functions.HARD_SWISH,
    "gelu": functions.GELU,
    "elu": functions.elu(),
    "celu": functions.elu(),
    "selu": functions.SELU,
    "mish": functions.MISH,
    "softplus": functions.SOFTPLUS,
    "softsign": functions.SOFTSIGN,
    "exponential": Formula("exp", (X,)),
    "log_sigmoid": functions.SOFTPLUS.of(X * -1.0) * -1.0,
    "tanh_shrink": X - functions.TANH,
}
_OPERATIONS = {
    "HardSilu": "hard_silu",
    "HardSigmoid": "hard_sigmoid",
    **{kind: kind.lower() for kind in ("Relu", "Relu6", "Softmax", "Sigmoid", "Tanh", "Silu")},
}
"""Those of `keras.ops` that are an activation by another name."""


@dataclass(frozen=True)
class Step:
    """One call of a layer."""

    layer: Any
    operands: list[Any]
    """Views and constants."""
    output_shape: tuple[int, ...]
    """As Keras sees it, without the batch axis."""
    tracer: Tracer

    def onnx(self, operator: str, *inputs: Any, **attributes: Any) -> View:
        return OPERATORS[operator](Call(operator, list(inputs), attributes, self.tracer, True))

    def by_channel(self, x: View) -> View:
        return self.tracer.by_channel(x) if x.index.ndim > 2 else x


Rule = Callable[[Step, View], View]
RULES: dict[str, Rule] = {}


def convert(step: Step) -> View:
    kind = kind_of(step.layer)
    step.tracer.name = step.layer.name
    with blamed(f"Layer {step.layer.name!r} ({kind})"):
        if getattr(step.layer, "data_format", None) == "channels_first":
            raise Unsupported("is channels-first; save the model with channels last")
        return RULES[kind](step, next(each for each in step.operands if isinstance(each, View)))


def kind_of(layer: Any) -> str:
    """A layer's class, or the Keras 3 name of the operation that a Keras 2 layer wraps."""
    kind = type(layer)
    if kind.__module__.partition(".")[0] not in ("keras", "tf_keras", "nearfab"):
        return f"{kind.__module__}.{kind.__name__}"
    return operation_kind(layer.symbol) if kind.__name__ == "TFOpLambda" else kind.__name__


def operation_kind(symbol: str) -> str:
    return _KERAS_2_OPERATIONS.get(symbol, f"tf.{symbol}")


def unsupported(name: str, kind: str) -> BadInput:
    way_out = f"Rebuild the model, and {USUAL_ADVICE}."
    if kind.startswith("Quantize"):
        way_out = "Convert it with tf.lite.TFLiteConverter, and give nearfab the .tflite file."
    elif kind[0] == "Q" and kind[1:2].isupper():
        way_out = "Convert it with qonnx.converters.from_keras, and give nearfab the .onnx file."
    return BadInput(
        f"Layer {name!r} is of the kind {kind}, which nearfab cannot convert. {way_out}"
    )


def _rule(*kinds: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(kinds, rule))
        return rule

    return register


def _array(variable: Any) -> np.ndarray:
    return np.asarray(variable.numpy() if hasattr(variable, "numpy") else variable)


def _bias(layer: Any) -> np.ndarray | None:
    return _array(layer.bias) if layer.use_bias else None


def _activated(step: Step, x: View, function: Any) -> View:
    """`function` is an Activation, a name, or what Keras keeps in a layer's `activation`."""
    if not isinstance(function, Activation) and kind_of(function) in RULES:
        return convert(replace(step, layer=function, operands=[x]))
    name = getattr(function, "__name__", function)
    if name in _ENDINGS:
        return step.onnx(_ENDINGS[name], x, axis=getattr(step.layer, "axis", -1))
    if name == "hard_sigmoid":  # Keras 3 changed its slope.
        is_keras_2 = type(step.layer).__module__.startswith("tf_keras")
        return step.onnx("HardSigmoid", x, alpha=0.2 if is_keras_2 else 1 / 6)
    if name == "hard_tanh":
        return step.tracer.clip(x, -1, 1)
    if name in _FUNCTIONS:
        if hasattr(step.layer, "use_bias"):  # The layer's own name is taken.
            step.tracer.name = f"{step.layer.name}_{name}"
        return step.tracer.apply(x, _FUNCTIONS[name])
    activation = _RECTIFIERS.get(name, name)
    if not isinstance(activation, Activation):
        known = ", ".join([*_RECTIFIERS, *_FUNCTIONS, "hard_sigmoid", "hard_tanh"])
        raise Unsupported(f"has the activation {name}; retrain with one of {known}")
    return x if activation == LINEAR else step.tracer.activate(x, activation)


@_rule("Identity", "Dropout", "SpatialDropout1D", "SpatialDropout2D", "AlphaDropout")
@_rule("GaussianDropout", "GaussianNoise", "ActivityRegularization", "RandomFlip", "RandomZoom")
@_rule("RandomRotation", "RandomTranslation", "RandomContrast", "RandomBrightness", "RandomShear")
def _identity(step: Step, x: View) -> View:
    return x


@_rule("Resizing")
def _resizing(step: Step, x: View) -> View:
    if x.index.shape[1:] != step.output_shape:
        raise Unsupported("changes the images' size; remove it, since data.size does that")
    return x


@_rule("Flatten", "Reshape")
def _reshape(step: Step, x: View) -> View:
    x = step.tracer.with_padding(x)  # A batch norm may yet add to the zeros.
    return x.moved(x.index.reshape(1, *step.output_shape))


@_rule("Permute")
def _permute(step: Step, x: View) -> View:
    return x.moved(x.index.transpose(0, *step.layer.dims))


@_rule("ZeroPadding1D", "ZeroPadding2D")
def _padding(step: Step, x: View) -> View:
    refuse_huge(np.prod(step.output_shape, dtype=float))
    x, amounts = step.by_channel(x), np.reshape(step.layer.padding, (-1, 2))
    return x.moved(np.pad(x.index, [(0, 0), *amounts, (0, 0)]))


@_rule("Dense")
def _dense(step: Step, x: View) -> View:
    x = step.by_channel(x) if x.index.size > x.index.shape[-1] else x
    y = step.tracer.dense(x, _array(step.layer.kernel))
    y = step.tracer.scale(y, offset=_array(step.layer.bias)) if step.layer.use_bias else y
    return _activated(step, y, step.layer.activation)


@_rule("Conv1D", "Conv2D")
def _conv(step: Step, x: View) -> View:
    layer = step.layer
    y = _convolved(step, x, _array(layer.kernel), _bias(layer), layer.groups)
    return _activated(step, y, layer.activation)


@_rule("DepthwiseConv1D", "DepthwiseConv2D", "SeparableConv1D", "SeparableConv2D")
def _depthwise(step: Step, x: View) -> View:
    layer, (kernel, *others) = step.layer, step.layer.get_weights()
    kernel, channels = kernel.reshape(*kernel.shape[:-2], 1, -1), x.index.shape[-1]
    if kind_of(layer).startswith("Depthwise"):
        y = _convolved(step, x, kernel, _bias(layer), channels)
    else:
        step.tracer.name = f"{layer.name}_dw"
        y = _convolved(step, x, kernel, None, channels)
        step.tracer.name = layer.name
        y = step.onnx("Conv", y, np.moveaxis(others[0], -1, 0), _bias(layer))
    return _activated(step, y, layer.activation)


def _convolved(step: Step, x: View, kernel: np.ndarray, bias: Any, groups: int) -> View:
    rates, window = step.layer.dilation_rate, _window(step.layer)
    if step.layer.padding == "causal":
        window["pads"] = [(len(kernel) - 1) * rates[0], 0]
    inputs = step.by_channel(x), np.moveaxis(kernel, -1, 0), bias
    return step.onnx("Conv", *inputs, group=groups, dilations=rates, **window)


def _window(layer: Any) -> dict[str, Any]:
    return {"strides": layer.strides, "auto_pad": "SAME_UPPER" if layer.padding == "same" else ""}


@_rule("MaxPooling1D", "MaxPooling2D", "AveragePooling1D", "AveragePooling2D")
def _pool(step: Step, x: View) -> View:
    operator = "MaxPool" if "Max" in kind_of(step.layer) else "AveragePool"
    size = step.layer.pool_size
    return step.onnx(operator, step.by_channel(x), kernel_shape=size, **_window(step.layer))


@_rule("GlobalMaxPooling1D", "GlobalMaxPooling2D")
@_rule("GlobalAveragePooling1D", "GlobalAveragePooling2D")
def _global_pool(step: Step, x: View) -> View:
    operator = "ReduceMax" if "Max" in kind_of(step.layer) else "ReduceMean"
    return _reshape(step, step.onnx(operator, step.by_channel(x), axes=range(1, x.index.ndim - 1)))


def _scaled(step: Step, x: View, scale: Any, offset: Any) -> View:
    by_channel = max(np.shape(scale)[-1:] + np.shape(offset)[-1:], default=1) > 1
    return step.tracer.scale(step.by_channel(x) if by_channel else x, scale, offset)


@_rule("BatchNormalization")
def _batch_norm(step: Step, x: View) -> View:
    norm, axes = step.layer, np.ravel(step.layer.axis) % x.index.ndim
    spread = np.sqrt(_array(norm.moving_variance).astype(float) + norm.epsilon)
    scale = (_array(norm.gamma) if norm.scale else 1) / spread
    offset = (_array(norm.beta) if norm.center else 0) - _array(norm.moving_mean) * scale
    shape = [size if axis in axes else 1 for axis, size in enumerate(x.index.shape)]
    return _scaled(step, x, scale.reshape(shape), offset.reshape(shape))


@_rule("Normalization")
def _normalization(step: Step, x: View) -> View:
    mean, spread = _array(step.layer.mean), np.maximum(np.sqrt(_array(step.layer.variance)), 1e-7)
    return _scaled(
        step, x, *((spread, mean) if step.layer.invert else (1 / spread, -mean / spread))
    )


@_rule("Rescaling")
def _rescaling(step: Step, x: View) -> View:
    return _scaled(step, x, step.layer.scale, step.layer.offset)


@_rule(*_ARITHMETIC)
def _arithmetic(step: Step, x: View) -> View:
    kind = kind_of(step.layer)
    operands = [each if isinstance(each, View) else _array(each) for each in step.operands]
    if any(not isinstance(each, View) and each.size > 1 for each in operands):
        operands = [step.by_channel(each) if isinstance(each, View) else each for each in operands]
    y = step.onnx(_ARITHMETIC[kind], *operands)
    return step.tracer.scale(y, 1 / len(operands)) if kind == "Average" else y


@_rule("Activation")
def _activation(step: Step, x: View) -> View:
    return _activated(step, x, step.layer.activation)


@_rule(*_OPERATIONS)
def _named_activation(step: Step, x: View) -> View:
    return _activated(step, x, _OPERATIONS[kind_of(step.layer)])


@_rule("ELU", "Elu")
def _elu(step: Step, x: View) -> View:
    return step.onnx("Elu", x, alpha=float(step.layer.alpha))


@_rule("Gelu")
def _gelu(step: Step, x: View) -> View:
    return step.onnx("Gelu", x, approximate="tanh" if step.layer.approximate else "none")


@_rule("Concatenate")
def _concatenate(step: Step, x: View) -> View:
    parts = [step.by_channel(each) if isinstance(each, View) else each for each in step.operands]
    return step.onnx("Concat", *parts, axis=step.layer.axis)


@_rule("ReLU", "LeakyReLU")
def _relu(step: Step, x: View) -> View:
    config = step.layer.get_config()
    if config.get("threshold"):
        raise Unsupported("has a threshold other than zero")
    slope, ceiling = config.get("negative_slope", config.get("alpha")), config.get("max_value")
    activation = Activation(float(slope), None if ceiling is None else float(ceiling))
    return _activated(step, x, activation)


@_rule("PReLU")
def _parametric_relu(step: Step, x: View) -> View:
    return step.onnx("PRelu", x, _array(step.layer.alpha))


@_rule("ResponseNorm")
def _response_norm(step: Step, x: View) -> View:
    own, planes = step.layer, x.moved(np.moveaxis(x.index, -1, 1))
    y = step.tracer.normalise(planes, own.size, own.alpha, own.beta, own.bias)
    return y.moved(np.moveaxis(y.index, 1, -1))
