"""The scalings that models are usually trained with, and how one becomes part of a network."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from nearfab.core.dataset import Dataset, Images
from nearfab.core.errors import BadInput
from nearfab.core.network import INPUT, Conv, Network
from nearfab.core.onnx.fold import affine, fold
from nearfab.core.settings.train import TrainSettings

_MEANS_AND_SPREADS: dict[str, tuple[Any, Any]] = {
    "raw": (0, 1),
    "0..1": (0, 255),
    "-1..1": (127.5, 127.5),
    # The "torch" and "caffe" modes of keras.applications. Caffe's is in BGR order.
    "imagenet": ([123.675, 116.28, 103.53], [58.395, 57.12, 57.375]),
    "caffe": ([103.939, 116.779, 123.68], 1),
}
_NEAR = 0.1
_SAMPLE_VALUES = 1 << 24


@dataclass(frozen=True)
class Scaling:
    """A model's input is scale * pixels + offset: one number each, or one for each channel."""

    scale: NDArray[np.float64]
    offset: NDArray[np.float64]
    reverse: bool
    """Whether the channels are reversed first, from RGB to BGR."""

    @classmethod
    def of(
        cls,
        settings: TrainSettings,
        dataset: Dataset | None = None,
        input_range: tuple[float, float] | None = None,
    ) -> Self:
        """`input_range` is that of an int8 model's input. It and `dataset` serve the default."""
        if settings.scaling:
            mean, spread = map(np.array, _MEANS_AND_SPREADS[settings.scaling])
        else:
            plain = (settings.scaling_mean, settings.scaling_std) == (0, 1)
            mean, spread = _default(dataset, input_range if plain else None)
        then_mean, then_spread = np.array(settings.scaling_mean), np.array(settings.scaling_std)
        if len({mean.size, then_mean.size, then_spread.size} - {1}) > 1:
            raise BadInput("train.scaling, scaling_mean and scaling_std differ in their channels.")
        scale, offset = 1 / spread / then_spread, (-mean / spread - then_mean) / then_spread
        scale, offset = np.broadcast_arrays(scale, offset)
        return cls(scale, offset, settings.scaling == "caffe")

    def __call__(self, images: Images) -> NDArray[np.float32]:
        images = images[..., ::-1] if self.reverse else images
        return (images * self.scale + self.offset).astype(np.float32)

    def ahead_of(self, network: Network) -> Network:
        """`network` as a function of raw pixels."""
        if (self.scale == 1).all() and not self.offset.any():
            return network
        channels, name = network.input_shape[2], "scaling"
        if self.scale.size not in (1, channels):
            raise BadInput(
                f"train.scaling is for {self.scale.size} channels, but the model takes {channels}."
            )
        while name in network.shapes:
            name += "_"
        first = affine(name, INPUT, self.scale, self.offset, channels)
        if self.reverse:
            weights = np.diag(self.scale)[None, None, ::-1]
            first = Conv(name=name, inputs=(INPUT,), weights=weights, bias=self.offset)
        layers = [
            replace(layer, inputs=tuple(name if each == INPUT else each for each in layer.inputs))
            for layer in network.layers
        ]
        return fold(replace(network, layers=(first, *layers)))


def _default(
    dataset: Dataset | None, input_range: tuple[float, float] | None
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """The data's own values. For 8-bit data, an int8 model's input range says what it expects."""
    preparation = getattr(dataset, "preparation", None)
    if preparation and preparation.ranges:
        scale, offset = preparation.to_values()
        return -offset / scale, 1 / scale
    low, high = input_range or (0, 255)
    for usual in (0, 255), (0, 1), (-1, 1):  # Calibration may have missed the very ends.
        if np.allclose((low, high), usual, rtol=0, atol=_NEAR * (usual[1] - usual[0])):
            low, high = usual
    spread = np.array(255 / (high - low or 255))
    return -low * spread, spread


def usual_scalings(images: Images) -> list[dict[str, Any]]:
    """The settings for each one that suits these training images. The last standardises them."""
    channels = images.shape[3]
    sample = images[:: max(images.size // _SAMPLE_VALUES, 1)].reshape(-1, channels) / 255
    named = [n for n, (mean, _) in _MEANS_AND_SPREADS.items() if np.size(mean) in (1, channels)]
    standard = {
        "scaling": "0..1",
        "scaling_mean": sample.mean(axis=0).round(4).tolist(),
        "scaling_std": sample.std(axis=0).round(4).clip(1e-4).tolist(),
    }
    return [*({"scaling": name} for name in named), standard]
