"""Gains that make a map's values suit a format, whose step can only be a power of two."""

import math

import numpy as np

from nearfab.core.network import Format, Layer, Network
from nearfab.core.reference import Maps
from nearfab.quantize import calibration
from nearfab.quantize.channels import Reals
from nearfab.quantize.tables import table_kinds, told_apart

SPREAD = 2
"""Between a layer's weight exponents, where rescaling channels can make up for it."""
_LEVELLING = 3.0
_PHASES = 4
"""The gains that are tried between one power of two and the next."""
_TRIMS = np.float32(1.04) ** np.arange(-8, 19, dtype=np.float32)
_TRIM_VALUES, _TRIM_IMAGES, _TRIM_PIXELS = 1 << 18, 16, 64
_COHERENCE = 0.125
"""How much of an error that is the same all over a map adds up in the logits."""


def filling_factor(layer: Layer, values: Maps, bits: int, signed: bool) -> float:
    """The gain for a whole map under which it fills a format best.

    Under a ceiling, one choice is the gain that makes the ceiling the top of the range.
    """
    ceiling, high = layer.activation.ceiling or 0, max(Format(bits, signed, 0).high, 1)
    first = high * 2.0 ** math.ceil(math.log2(ceiling / high)) / ceiling if ceiling > 0 else 1.0
    factors = [first * 2.0 ** -(phase / _PHASES) for phase in range(_PHASES)]
    return min(factors, key=lambda f: calibration.fit_format(values * f, bits, signed)[1] / f**2)


def levelled(values: Maps) -> Reals:
    """Gains that bring weak channels nearer the strongest, at the cost of their readers' bits."""
    peaks = calibration.peaks(values)
    top = peaks.max() or 1.0
    return top / np.where(peaks > 0, peaks, top).clip(min=top / _LEVELLING)


def covering_factor(maps: list[tuple[Reals, int]]) -> float:
    """The gain under which maps, each given by its ends and its bits, get the finest steps."""
    least = np.array(
        [np.abs(ends).max() / max(Format(bits, ends.min() < 0, 0).high, 1) for ends, bits in maps]
    )
    exponents = np.log2(least[least > 0])
    # A hair under the gain that fills a map's format, so that rounding cannot tip it over.
    shifts = np.ceil(exponents) - exponents - 1e-5
    errors = [np.sum(4.0 ** (np.ceil(exponents + each) - exponents - each)) for each in shifts]
    return float(2.0 ** shifts[np.argmin(errors)]) if errors else 1.0


def snapped_steps(steps: Reals, values: Maps, bits: int, signed: bool) -> Reals:
    """Powers of two near a conv's `steps`, under which its rescaled outputs fill a format best."""
    trials = {}
    for phase in np.arange(_PHASES) / _PHASES:
        exponents = np.round(np.log2(steps) + phase)
        snapped = 2.0 ** np.maximum(exponents, exponents.max() - SPREAD)
        gain = (snapped / steps).astype(np.float32)
        error = calibration.fit_format(values * gain, bits, signed)[1]
        trials[error * np.mean(gain**-2)] = snapped
    return trials[min(trials)]


def trims(network: Network, layer: Layer, inputs: dict[str, Maps], grid: Format) -> Reals:
    """A gain near one for each channel, under which its rounding errors average out.

    Wherever an image is flat, a channel rests at one value. That value's rounding error is the
    same in all such pixels, so later layers add it up, where they would average noise away.
    """
    rows, columns, channels = network.shapes[layer.name]
    if (pixels := rows * columns) < _TRIM_PIXELS:
        return np.ones(channels, np.float32)
    count = max(_TRIM_VALUES // (pixels * channels), _TRIM_IMAGES)
    few = {name: inputs[name][:count] for name in layer.inputs}
    values = told_apart(network, layer, calibration.apply(layer, few)) * 2.0**-grid.exponent
    by_channel = np.ascontiguousarray(values.reshape(-1, pixels, channels).transpose(2, 0, 1))
    kinds, costs = table_kinds(network, layer), []
    for trim in _TRIMS:
        steps = by_channel * trim
        error = np.rint(steps).clip(grid.low, grid.high) - steps
        noise = np.einsum("cnp,cnp->c", error, error) / error[0].size
        coherent = error.mean(axis=2).var(axis=1) * pixels * _COHERENCE
        # Other images may clip where these few do not, so a finer step alone earns nothing.
        costs.append(np.bincount(kinds, noise + coherent) * (trim if trim > 1 else trim**-2))
    return _TRIMS[np.argmin(costs, axis=0)[kinds]]
