"""A pretrained network's layers and weights, and the recipes that are cut from it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from pydantic import BaseModel, PositiveFloat, ValidationError
from safetensors import SafetensorError
from safetensors.numpy import load_file

from nearfab.core import network as ir
from nearfab.core.errors import BadInput
from nearfab.core.network import Network, Shape, format_shape
from nearfab.core.pretrained.architectures import (
    SUPPORTED,
    Array,
    Parameters,
    is_supported,
    read_layers,
)
from nearfab.core.pretrained.source import locate
from nearfab.core.recipe import AnyStep, Dense, Pool, Pretrained, Recipe

STEM = "stem"
_MAX_CONFIG_BYTES = 1 << 24


class _Inputs(BaseModel, allow_inf_nan=False):
    mean: tuple[float, float, float]
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat]


class _Config(BaseModel):
    """What is needed of timm's config.json."""

    architecture: str
    pretrained_cfg: _Inputs


@dataclass(frozen=True)
class Backbone:
    source: str
    sha256: str
    licence: str | None
    steps: tuple[AnyStep, ...]
    cuts: tuple[str, ...]
    """The steps that a classifier may follow, the shallowest first."""
    parameters: dict[str, Parameters]
    mean: Array
    deviation: Array
    """Of each colour, in grey levels. The first conv takes (pixel - mean) / deviation."""

    @property
    def credit(self) -> dict[str, str | None]:
        return {"source": self.source, "sha256": self.sha256, "licence": self.licence}

    def recipe(self, cut: str, stem_stride: int = 2) -> Recipe:
        """The layers up to `cut`, a global average and a classifier.

        With a `stem_stride` of 1, later layers see the maps of an image with twice the sides.
        """
        stem, *kept = self.steps[: [step.name for step in self.steps].index(cut) + 1]
        stem = stem.model_copy(update={"stride": (stem_stride, stem_stride)})
        return Recipe(
            pretrained=Pretrained(source=self.source, sha256=self.sha256),
            layers=(stem, *kept, Pool(kind="average", size="global"), Dense()),
        )

    def weights_for(self, network: Network) -> dict[str, Parameters]:
        """For those of a recipe's convs that are the backbone's. The first takes raw pixels."""
        if network.input_shape[2] not in (1, 3):
            raise BadInput(
                f"{self.source} takes grey or colour images, not {network.input_shape[2]} channels."
            )
        known = self.parameters | {STEM: self._stem(network.input_shape[2])}
        found = {conv.name: known[conv.name] for conv in network.convs if conv.name in known}
        for conv in network.convs:
            if conv.name in found and conv.weights.shape != found[conv.name].kernel.shape:
                raise BadInput(
                    f"Layer {conv.name!r} has {format_shape(conv.weights.shape)} weights, but in "
                    f"{self.source} it has {format_shape(found[conv.name].kernel.shape)}. Give it "
                    "that shape, or another name to train it from scratch."
                )
        if network.layers[0].name != STEM:
            raise BadInput(f"A recipe that starts from {self.source} must begin with its {STEM!r}.")
        return found

    def filled(self, network: Network) -> Network:
        """A recipe's network with those weights in it."""
        weights, layers = self.weights_for(network), list(network.layers)
        for at, layer in enumerate(layers):
            if isinstance(layer, ir.Conv) and layer.name in weights:
                kernel, bias = weights[layer.name]
                layers[at] = replace(layer, weights=kernel, bias=bias)
        return replace(network, layers=tuple(layers))

    def features(self, cuts: Sequence[str], shape: Shape, stem_stride: int = 2) -> Network:
        """From raw pixels to the mean of each channel at each of `cuts`, side by side."""
        blank = self.recipe(cuts[-1], stem_stride).network(shape, classes=2)
        layers = list(self.filled(blank).layers[:-2])
        for cut in cuts:
            last = [layer.name for layer in blank.layers if layer.name.split("_")[0] == cut][-1]
            window = ir.Window(blank.shapes[last][:2])
            layers.append(ir.Pool(name=f"{cut}_all", inputs=(last,), kind="average", window=window))
        means = tuple(layer.name for layer in layers[-len(cuts) :])
        return Network(shape, (*layers, ir.Concat(name="features", inputs=means)))

    def _stem(self, channels: int) -> Parameters:
        kernel, bias = self.parameters[STEM]
        kernel = kernel / self.deviation[:, None]
        bias = bias - np.einsum("yxcu,c->u", kernel, self.mean)
        return Parameters(kernel if channels == 3 else kernel.sum(axis=2, keepdims=True), bias)


def load_backbone(source: str, sha256: str | None = None) -> Backbone:
    """From a folder, or by its name on the hub. Raises Unreachable if that cannot be had."""
    files = locate(source, sha256)
    config = _read_config(files.config)
    try:
        layers = read_layers(config.architecture, load_file(files.weights))
    except KeyError as missing:
        raise BadInput(
            f"{files.weights} is no {config.architecture}: it lacks {missing}."
        ) from None
    except (SafetensorError, OSError, TypeError, ValueError) as error:
        raise BadInput(f"Cannot read {files.weights}: {str(error).splitlines()[0]}.") from None
    inputs = config.pretrained_cfg
    mean, deviation = (255 * np.array(each, np.float32) for each in (inputs.mean, inputs.std))
    return Backbone(
        source,
        files.sha256,
        files.licence,
        tuple(layers.steps),
        tuple(layers.cuts),
        layers.parameters,
        mean,
        deviation,
    )


def _read_config(path: Path) -> _Config:
    try:
        with path.open(encoding="utf-8-sig") as file:
            config = _Config.model_validate_json(file.read(_MAX_CONFIG_BYTES))
    except ValidationError as error:
        first = error.errors()[0]
        problem = ": ".join(filter(None, (".".join(map(str, first["loc"])), first["msg"])))
        raise BadInput(f"{path} is not the config of a timm model. {problem}.") from None
    except (OSError, ValueError) as error:
        raise BadInput(f"Cannot read {path}: {error}") from None
    if not is_supported(config.architecture):
        raise BadInput(f"{path} describes a {config.architecture!r}. nearfab knows {SUPPORTED}.")
    return config
