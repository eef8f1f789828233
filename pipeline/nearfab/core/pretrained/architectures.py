"""timm's MobileNets and ResNets as recipe steps.

Widths, kernels and the number of blocks come from the tensors. Only strides and activations are
not in a file, and are listed here.
"""

import itertools
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearfab.core.recipe import Add, AnyStep, Conv, Excite, Pool

Array = NDArray[Any]
Activation = Literal["relu", "relu6", "hard_swish", "linear"]

_NORM_EPSILON = 1e-5


class Parameters(NamedTuple):
    """Of one conv, with the batch norm after it folded in."""

    kernel: Array
    """Rows x columns x inputs of one group x outputs."""
    bias: Array


@dataclass(frozen=True)
class _MobileNet:
    strides: tuple[int, ...]
    """Of each stage's first block."""
    activation: Activation
    relu_stages: int = 0
    """So many of the first stages use ReLU instead."""


_MOBILENETS = {
    r"mobilenetv2_\d+d?": _MobileNet((1, 2, 2, 2, 1, 2, 1), "relu6"),
    r"mobilenetv3_small_\d+": _MobileNet((2, 2, 2, 1, 2, 1), "hard_swish", relu_stages=2),
    r"mobilenetv3_large_\d+d?": _MobileNet((1, 2, 2, 2, 1, 2, 1), "hard_swish", relu_stages=3),
    r"mobilenetv4_conv_small(_\d+)?": _MobileNet((2, 2, 2, 2, 1), "relu"),
}
_RESNETS = r"resnet(18|34)"
SUPPORTED = (
    "mobilenetv2_*, mobilenetv3_small_*, mobilenetv3_large_*, mobilenetv4_conv_small, resnet18 "
    "and resnet34"
)


@dataclass
class Layers:
    """Collects steps. A tensor that is missing raises KeyError, and a misshapen one ValueError."""

    tensors: Mapping[str, Array]
    steps: list[AnyStep] = field(default_factory=list)
    parameters: dict[str, Parameters] = field(default_factory=dict)
    """By the name of the conv in the recipe's network."""
    cuts: list[str] = field(default_factory=list)
    """The steps that a classifier may follow: those with wide, activated maps."""
    channels: int = 3

    def has(self, conv: str) -> bool:
        return f"{conv}.weight" in self.tensors

    def conv(
        self,
        name: str,
        keys: tuple[str, str],
        activation: Activation,
        stride: int = 1,
        cut: bool = False,
        source: str | None = None,
    ) -> None:
        """`keys` name the conv's tensors and its norm's."""
        kernel = self._kernel(keys[0])
        size, _, inputs, units = kernel.shape
        scale, offset, mean, variance = (
            self._vector(f"{keys[1]}.{part}", units)
            for part in ("weight", "bias", "running_mean", "running_var")
        )
        if variance.min() < 0:
            raise ValueError(f"{keys[1]} has a negative variance")
        is_depthwise = inputs == 1 and units == self.channels
        if not (is_depthwise or source or inputs == self.channels):
            raise ValueError(f"{keys[0]} takes {inputs} channels, not {self.channels}")
        # The first conv goes unpadded, so that it can absorb the mean that pixels are less.
        padded = size > 1 and bool(self.steps)
        self.steps.append(
            Conv(
                name=name,
                input=source,
                units=units,
                kernel=(size, size),
                stride=(stride, stride),
                padding="valid" if not padded else "same" if stride == 1 else size // 2,
                groups=units if is_depthwise else 1,
                activation=None if activation == "relu" else activation,
            )
        )
        gain = scale / np.sqrt(variance + _NORM_EPSILON)
        self.parameters[name] = Parameters(kernel * gain, offset - mean * gain)
        self.cuts += [name] * cut
        self.channels = units

    def excite(self, name: str, key: str) -> None:
        channels = self.channels
        for part in "reduce", "expand":
            kernel = self._kernel(f"{key}.conv_{part}")
            if kernel.shape[:3] != (1, 1, channels):
                raise ValueError(f"{key}.conv_{part} does not take {channels} channels")
            channels = kernel.shape[3]
            bias = self._vector(f"{key}.conv_{part}.bias", channels)
            self.parameters[f"{name}_{part}"] = Parameters(kernel, bias)
        if channels != self.channels:
            raise ValueError(f"{key} makes {channels} gates for {self.channels} channels")
        self.steps.append(Excite(name=name, units=kernel.shape[2]))

    def _kernel(self, key: str) -> Array:
        weights = self._values(f"{key}.weight")
        if weights.ndim != 4 or weights.shape[2] != weights.shape[3] or not weights.shape[2] % 2:
            raise ValueError(f"{key} is not a square kernel with odd sides")
        return weights.transpose(2, 3, 1, 0)

    def _vector(self, key: str, length: int) -> Array:
        if (values := self._values(key)).shape != (length,):
            raise ValueError(f"{key} does not have {length} values")
        return values

    def _values(self, key: str) -> Array:
        values = self.tensors[key].astype(np.float32)
        if not (values.size and np.isfinite(values).all()):
            raise ValueError(f"{key} is empty, or holds NaN or infinity")
        return values


def is_supported(architecture: str) -> bool:
    return any(re.fullmatch(pattern, architecture) for pattern in (*_MOBILENETS, _RESNETS))


def read_layers(architecture: str, tensors: Mapping[str, Array]) -> Layers:
    """All that comes before the network's global pool."""
    layers = Layers(tensors)
    kinds = (kind for pattern, kind in _MOBILENETS.items() if re.fullmatch(pattern, architecture))
    if kind := next(kinds, None):
        _mobilenet(layers, kind)
    else:
        _resnet(layers)
    if not layers.cuts:
        raise ValueError("it has no blocks")
    return layers


def _blocks(layers: Layers, stages: list[str]) -> list[tuple[int, int, str]]:
    """Each block's stage, its place in the stage, and the start of its tensors' names."""

    def exists(key: str) -> bool:
        return any(name.startswith(key + ".") for name in layers.tensors)

    return [
        (stage, place, key)
        for stage, start in enumerate(stages)
        for place, key in enumerate(
            itertools.takewhile(exists, (f"{start}.{n}" for n in itertools.count()))
        )
    ]


def _mobilenet(layers: Layers, kind: _MobileNet) -> None:
    layers.conv("stem", ("conv_stem", "bn1"), kind.activation, stride=2)
    stages = [f"blocks.{stage}" for stage in range(len(kind.strides))]
    for number, (stage, place, key) in enumerate(_blocks(layers, stages), 1):
        activation = "relu" if stage < kind.relu_stages else kind.activation
        _mobile_block(
            layers, f"block{number}", key, activation, 1 if place else kind.strides[stage]
        )
    # MobileNetV2 alone has its last conv, with a norm, ahead of the pool.
    if "bn2.weight" in layers.tensors:
        layers.conv("top", ("conv_head", "bn2"), kind.activation, cut=True)


def _mobile_block(layers: Layers, name: str, key: str, activation: Activation, stride: int) -> None:
    def own(conv: str, norm: str) -> tuple[str, str]:
        return f"{key}.{conv}", f"{key}.{norm}"

    def nested(part: str) -> tuple[str, str]:
        return own(f"{part}.conv", f"{part}.bn")

    before, channels = layers.steps[-1].name, layers.channels
    if layers.has(f"{key}.conv"):
        layers.conv(name, own("conv", "bn1"), activation, stride, cut=True)
        return
    if layers.has(f"{key}.pw_exp.conv"):  # MobileNetV4's block has two optional depthwise convs.
        has_middle = layers.has(f"{key}.dw_mid.conv")
        if layers.has(f"{key}.dw_start.conv"):
            layers.conv(f"{name}start", nested("dw_start"), "linear", 1 if has_middle else stride)
        layers.conv(f"{name}expand", nested("pw_exp"), activation, cut=True)
        if has_middle:
            layers.conv(f"{name}depthwise", nested("dw_mid"), activation, stride)
        projection = nested("pw_proj")
    elif layers.has(f"{key}.conv_pwl"):
        layers.conv(f"{name}expand", own("conv_pw", "bn1"), activation, cut=True)
        layers.conv(f"{name}depthwise", own("conv_dw", "bn2"), activation, stride)
        projection = own("conv_pwl", "bn3")
    else:
        layers.conv(f"{name}depthwise", own("conv_dw", "bn1"), activation, stride)
        projection = own("conv_pw", "bn2")
    if layers.has(f"{key}.se.conv_reduce"):
        layers.excite(f"{name}excite", f"{key}.se")
    layers.conv(f"{name}project", projection, "linear")
    if stride == 1 and layers.channels == channels:
        layers.steps.append(Add(name=name, skip=before, activation="linear"))


def _resnet(layers: Layers) -> None:
    layers.conv("stem", ("conv1", "bn1"), "relu", stride=2)
    layers.steps.append(Pool(name="stempool", size=(3, 3), stride=(2, 2), padding="same"))
    stages = [f"layer{stage}" for stage in range(1, 5)]
    for number, (stage, place, key) in enumerate(_blocks(layers, stages), 1):
        name, skip = f"block{number}", layers.steps[-1].name
        stride = 2 if stage and not place else 1
        layers.conv(f"{name}first", (f"{key}.conv1", f"{key}.bn1"), "relu", stride)
        layers.conv(f"{name}second", (f"{key}.conv2", f"{key}.bn2"), "linear")
        if layers.has(f"{key}.downsample.0"):
            keys = f"{key}.downsample.0", f"{key}.downsample.1"
            layers.conv(f"{name}shortcut", keys, "linear", stride, source=skip)
            skip = f"{name}second"
        layers.steps.append(Add(name=name, skip=skip))
        layers.cuts.append(name)
