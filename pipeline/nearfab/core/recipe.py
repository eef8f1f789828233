"""The one recipe format: a network's layers and how to train them, for any dataset."""

from __future__ import annotations

import json
import math
from collections import Counter
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
import tomli_w
from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from nearfab.core import network as ir
from nearfab.core.errors import BadInput
from nearfab.core.files import MODELS
from nearfab.core.functions import HARD_SIGMOID, HARD_SWISH
from nearfab.core.network import INPUT, Activation, Network, Pads, Pair, Shape, Window
from nearfab.core.response_norm import response_norm
from nearfab.core.settings.section import Section, Stored
from nearfab.core.settings.train import Method

MAX_LAYERS = 200
MAX_SIZE = 65_536
"""Of a kernel, a stride, a pool or an image, in each direction."""
MAX_PADDING = 256
MAX_UNITS = 1_000_000
MAX_VALUES = 32_000_000
"""In the outputs of all layers for one image, which training holds for a whole batch."""

ACTIVATIONS = {
    "relu": ir.RELU,
    "relu6": Activation(slope=0.0, ceiling=6.0),
    "leaky_relu": Activation(slope=0.125),
    "linear": ir.LINEAR,
}
"""Those that are part of a layer. A hard-swish is a table after it."""
ActivationName = Literal["relu", "relu6", "leaky_relu", "linear"]
Extent = Annotated[int, Field(gt=0, le=MAX_SIZE)]
Size = Annotated[
    tuple[Extent, Extent],
    BeforeValidator(lambda size: (size, size) if isinstance(size, int) else size),
]
"""Rows and columns; one number stands for both."""
Padding = Literal["valid", "same"] | NonNegativeInt


class Step(Section):
    """One entry of a recipe's `layers`."""

    name: str = Field("", pattern=r"^([a-z][a-z0-9]*)?$")
    """The default counts the layers of a kind: conv1, pool1, conv2, dense1."""
    input: str | None = None
    """The earlier layer that this one reads. The default is the one before it."""
    companion: bool = False
    """Under deep supervision, put a companion classifier here. The default is after each block."""
    gamma: NonNegativeFloat | None = None
    """That companion's threshold."""

    def lower(self, source: str, shape: Shape) -> list[ir.Layer]:
        """What is left of this step after freezing, with weights that have only a shape."""
        return []


class Weighted(Step):
    units: int | None = Field(None, gt=0, le=MAX_UNITS)
    """Outputs. The classifier, which is the last layer with weights, leaves it out."""
    activation: ActivationName | Literal["hard_swish"] | None = None
    """The default is "relu", and "linear" for the classifier."""
    batch_norm: Literal["before", "after", "none"] | None = None
    """Before or after the activation. The default is "before" for a hidden conv, else "none".

    A backbone's norms are folded into its weights, so a pretrained recipe has none by default.
    """
    weight_bits: int | None = Field(None, ge=2, le=8)
    """Fixes the width of the weights, which quantize would otherwise choose."""
    activation_bits: int | None = Field(None, ge=2, le=8)
    """Fixes the width of the outputs."""

    def _lower(self, source: str, shape: Shape, window: Window, groups: int) -> list[ir.Layer]:
        assert self.units and self.activation, "Recipe.steps() fills in the defaults"
        bias = _blank(self.units)
        layers: list[ir.Layer] = [
            ir.Conv(
                name=self.name,
                inputs=(source,),
                activation=ACTIVATIONS.get(self.activation, ir.LINEAR),
                weights=_blank(*window.kernel, shape[2] // groups, self.units),
                bias=bias,
                stride=window.stride,
                pads=window.pads,
                groups=groups,
            )
        ]
        if self.activation == "hard_swish":
            name = f"{self.name}_hard_swish"
            layers.append(ir.Table.plain(name, self.name, HARD_SWISH, self.units))
        if self.batch_norm == "after":
            scale, name, last = _blank(1, 1, 1, self.units), f"{self.name}_norm", layers[-1].name
            layers.append(
                ir.Conv(name=name, inputs=(last,), weights=scale, bias=bias, groups=self.units)
            )
        return layers


class Conv(Weighted):
    type: Literal["conv"] = "conv"
    kernel: Size = (3, 3)
    stride: Size = (1, 1)
    padding: Padding = "valid"
    """Either "valid", "same", or a number of zeros on every side."""
    groups: PositiveInt = 1
    """As many groups as input channels makes it depthwise."""

    @field_validator("padding")
    @classmethod
    def _within_limit(cls, padding: str | int) -> str | int:
        if isinstance(padding, int) and padding > MAX_PADDING:
            raise ValueError(f"{padding:,} is more than the limit of {MAX_PADDING}")
        return padding

    def window(self, shape: Shape) -> Window:
        return padded_window(self.kernel, self.stride, self.padding, shape)

    def lower(self, source: str, shape: Shape) -> list[ir.Layer]:
        return self._lower(source, shape, self.window(shape), self.groups)


class Dense(Weighted):
    type: Literal["dense"] = "dense"

    def lower(self, source: str, shape: Shape) -> list[ir.Layer]:
        return self._lower(source, shape, Window(shape[:2]), groups=1)


class Pool(Step):
    type: Literal["pool"] = "pool"
    kind: Literal["max", "average"] = "max"
    size: Size | Literal["global"] = (2, 2)
    stride: Size | None = None
    """The default is the size."""
    padding: Literal["valid", "same"] = "valid"
    """An average counts padding as zeros."""

    def window(self, shape: Shape) -> Window:
        size = shape[:2] if self.size == "global" else self.size
        return padded_window(size, self.stride or size, self.padding, shape)

    def lower(self, source: str, shape: Shape) -> list[ir.Layer]:
        window = self.window(shape)
        return [ir.Pool(name=self.name, inputs=(source,), kind=self.kind, window=window)]


class Add(Step):
    type: Literal["add"] = "add"
    skip: str
    """The earlier layer whose output is added to the previous layer's."""
    activation: ActivationName = "relu"


class Excite(Step):
    """Squeeze-and-excite: scales each channel by a gate from 0 to 1, made from the map's means."""

    type: Literal["excite"] = "excite"
    units: int = Field(gt=0, le=MAX_UNITS)
    """Between the two dense layers that make the gates."""

    def lower(self, source: str, shape: Shape) -> list[ir.Layer]:
        mean, reduce, expand, gate = (
            f"{self.name}_{part}" for part in ("mean", "reduce", "expand", "gate")
        )
        channels = shape[2]
        return [
            ir.Pool(name=mean, inputs=(source,), kind="average", window=Window(shape[:2])),
            ir.Conv(
                name=reduce,
                inputs=(mean,),
                activation=ir.RELU,
                weights=_blank(1, 1, channels, self.units),
                bias=_blank(self.units),
            ),
            ir.Conv(
                name=expand,
                inputs=(reduce,),
                weights=_blank(1, 1, self.units, channels),
                bias=_blank(channels),
            ),
            ir.Table.plain(gate, expand, HARD_SIGMOID, channels),
            ir.Product(name=self.name, inputs=(source, gate)),
        ]


class Dropout(Step):
    type: Literal["dropout"] = "dropout"
    rate: float = Field(0.5, ge=0, lt=1)


class ResponseNorm(Step):
    """x / (bias + alpha * the sum of squares over `size` channels) ** beta, as in AlexNet."""

    type: Literal["lrn"] = "lrn"
    size: Literal[1, 3, 5, 7, 9, 11] = 5
    """Odd, as ONNX Runtime demands."""
    alpha: PositiveFloat = 1e-4
    beta: PositiveFloat = 0.75
    bias: PositiveFloat = 2.0

    def lower(self, source: str, shape: Shape) -> list[ir.Layer]:
        scaling = self.alpha, self.beta, self.bias
        return response_norm(self.name, source, shape[2], self.size, *scaling)


AnyStep = Annotated[
    Conv | Dense | Pool | Add | Excite | Dropout | ResponseNorm, Field(discriminator="type")
]


class Pretrained(Section):
    """A backbone. Layers that have the names of its layers start from its weights."""

    source: str = Field(min_length=1)
    """A name on the Hugging Face hub, or a folder."""
    sha256: str | None = Field(None, pattern=r"^[0-9a-f]{64}$")
    """Of its model.safetensors. Other weights are refused."""


class Recipe(Stored):
    description: str = ""
    image_size: Size | None = None
    """The size that images are brought to, for a network that needs one."""
    image_fit: Literal["stretch", "crop", "pad"] = "crop"
    """How an image of other proportions is brought to that size."""
    pretrained: Pretrained | None = None
    layers: tuple[AnyStep, ...]
    train: Method = Method()
    """Training settings that suit this network. The user's own come first."""

    @field_validator("layers", mode="before")
    @classmethod
    def _within_limit(cls, layers: Any) -> Any:
        if isinstance(layers, list | tuple) and len(layers) > MAX_LAYERS:
            raise ValueError(f"{len(layers):,} are more than the limit of {MAX_LAYERS}")
        return layers

    @model_validator(mode="after")
    def _well_formed(self) -> Self:
        weighted = [(n, step) for n, step in self._named if isinstance(step, Weighted)]
        if not weighted:
            raise ValueError("a recipe needs a conv or dense layer")
        for name, step in weighted[:-1]:
            if step.units is None:
                raise ValueError(f"layer {name!r} needs `units`; only the classifier has none")
        earlier = {INPUT}
        for name, entry in self._named:
            if name in earlier:
                raise ValueError(f"the name {name!r} is taken")
            if isinstance(entry, Add) and entry.skip not in earlier:
                raise ValueError(f"layer {name!r} adds {entry.skip!r}, which is no earlier layer")
            if entry.input is not None and entry.input not in earlier:
                raise ValueError(f"layer {name!r} reads {entry.input!r}, which is no earlier layer")
            earlier.add(name)
        read = {getattr(step, "skip", None) for step in self.layers}
        read |= {step.input for step in self.layers}
        for (name, _), (_, after) in pairwise(self._named):
            if after.input and name not in read:
                raise ValueError(f"no layer reads {name!r}")
        return self

    @property
    def _named(self) -> list[tuple[str, AnyStep]]:
        counts: Counter[str] = Counter()
        named = []
        for step in self.layers:
            counts[step.type] += 1
            named.append((step.name or f"{step.type}{counts[step.type]}", step))
        return named

    def steps(self, classes: int) -> list[AnyStep]:
        """The layers, with every name and default filled in."""
        classifier = [name for name, step in self._named if isinstance(step, Weighted)][-1]
        steps = []
        for name, step in self._named:
            filled: dict[str, Any] = {"name": name}
            if isinstance(step, Weighted):
                hidden = name != classifier
                normed = hidden and isinstance(step, Conv) and not self.pretrained
                filled["units"] = step.units or classes
                filled["activation"] = step.activation or ("relu" if hidden else "linear")
                filled["batch_norm"] = step.batch_norm or ("before" if normed else "none")
            steps.append(step.model_copy(update=filled))
        return steps

    def network(self, shape: Shape, classes: int) -> Network:
        """The frozen network's layers, with weights that have only a shape.

        A batch norm after an activation is a layer NAME_norm, unless a later layer absorbs it.
        """
        layers: list[ir.Layer] = []
        shapes, outputs, source = {INPUT: shape}, {INPUT: INPUT}, INPUT
        for step in self.steps(classes):
            source = outputs[step.input] if step.input else source
            lowered = step.lower(source, shapes[source])
            if isinstance(step, Add):
                inputs, activation = (source, outputs[step.skip]), ACTIVATIONS[step.activation]
                lowered = [ir.Add(name=step.name, inputs=inputs, activation=activation)]
            for layer in lowered:
                shapes[layer.name] = layer.output_shape([shapes[name] for name in layer.inputs])
                source = layer.name
            layers += lowered
            outputs[step.name] = source
            if (values := sum(map(math.prod, shapes.values()))) > MAX_VALUES:
                raise BadInput(
                    f"Up to {source!r}, the layers put out {values:,} values for an image, "
                    f"more than the limit of {MAX_VALUES:,}: use less padding, fewer units or "
                    "smaller images."
                )
        if math.prod(shapes[source]) != classes:
            raise BadInput(
                f"Layer {source!r} ends the recipe with {ir.format_shape(shapes[source])} outputs, "
                f'but the data has {classes} classes: end with type = "dense" and no `units`.'
            )
        network = Network(shape, tuple(layers))
        if any(layer.name.endswith("_norm") for layer in layers):
            from nearfab.core.onnx.fold import fold  # Slow to import, and seldom needed.

            return fold(network)
        return network

    @property
    def weight_bits(self) -> dict[str, int]:
        """The widths that the recipe fixes, by layer name."""
        return self._fixed("weight_bits")

    @property
    def activation_bits(self) -> dict[str, int]:
        return self._fixed("activation_bits")

    def _fixed(self, field: str) -> dict[str, int]:
        return {name: bits for name, step in self._named if (bits := getattr(step, field, None))}

    def save(self, path: Path) -> None:
        values = self.model_dump(exclude_defaults=True, exclude={"layers", "pretrained", "train"})
        text = tomli_w.dumps({"format": self.format, **values})
        text += "\nlayers = [\n" + "".join(map(_row, self.layers)) + "]\n"
        if self.pretrained:
            start = self.pretrained.model_dump(exclude_none=True)
            text += "\n" + tomli_w.dumps({"pretrained": start})
        if method := self.train.model_dump(exclude_none=True):
            text += "\n" + tomli_w.dumps({"train": method})
        path.write_text(text, encoding="utf-8")


def recipe_names() -> list[str]:
    return sorted(path.stem for path in MODELS.glob("*.toml"))


def recipe_path(name_or_path: str | Path) -> Path:
    """The file of a built-in recipe, or of the user's own."""
    if str(name_or_path) in recipe_names():
        return MODELS / f"{name_or_path}.toml"
    if not Path(name_or_path).is_file():
        raise BadInput(
            f"The model {str(name_or_path)!r} is neither a file nor one of the recipes: "
            f"{', '.join(recipe_names())}."
        )
    return Path(name_or_path)


def load_recipe(name_or_path: str | Path) -> Recipe:
    return Recipe.load(recipe_path(name_or_path))


def padded_window(kernel: Pair, stride: Pair, padding: str | int, shape: Shape) -> Window:
    """Padding "same" follows Keras: one output for each stride, and the odd zero goes last."""
    pads: Pads
    if padding == "same":
        rows, columns = (max(kernel[i] - 1 - (shape[i] - 1) % stride[i], 0) for i in (0, 1))
        pads = (rows // 2, columns // 2, rows - rows // 2, columns - columns // 2)
    else:
        pads = (padding,) * 4 if isinstance(padding, int) else (0, 0, 0, 0)
    return Window(kernel, stride, pads)


def _blank(*shape: int) -> np.ndarray:
    return np.broadcast_to(np.float32(1), shape)


def _row(step: AnyStep) -> str:
    """A layer on one line, which tomli_w cannot do. JSON spells these values as TOML does."""
    fields = {"type": step.type, **step.model_dump(exclude_defaults=True)}
    return "  { " + ", ".join(f"{key} = {json.dumps(fields[key])}" for key in fields) + " },\n"
