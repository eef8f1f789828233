"""Quantization without training: one pass through the layers, in NumPy."""

from dataclasses import dataclass, replace

import numpy as np

from nearfab.core.dataset import Images
from nearfab.core.integer import Grid, lower
from nearfab.core.network import INPUT, PIXELS, Activation, Conv, Format, Layer, Network, Pool
from nearfab.core.reference import Maps
from nearfab.quantize import calibration
from nearfab.quantize.channels import readers, rescale
from nearfab.quantize.rounding import Reals, round_weights, trial_steps
from nearfab.quantize.widths import Tensor, Widths

_SPREAD = 2
"""Between a layer's weight exponents, where rescaling channels can make up for it."""
_EXACT_STEPS = 2**24 / 1.5
"""What float32 counts exactly, less room for rounding and training to grow the weights."""
_SLOPE_STEPS = 128
_POOLED_LOGIT_BITS = 12


@dataclass(frozen=True)
class Quantized:
    network: Network
    original: Network
    """The float network, with its channels scaled as those of `network` are."""
    steps: dict[str, Reals]
    """The real value of one step of each conv's weights, by unit."""
    formats: dict[str, Format]
    """The range of each conv's integer weights."""


def weight_format(bits: int, narrow: bool) -> Format:
    return Format(bits, signed=True, exponent=0, narrow=narrow)


def quantize(network: Network, widths: Widths, images: Images, narrow: bool = False) -> Quantized:
    """`narrow` keeps weights off their most negative value."""
    done = Network(network.input_shape, (), PIXELS)
    ideal: dict[str, Maps] = {INPUT: images.astype(np.float32)}
    seen = dict(ideal)
    scales, formats = {}, {}
    for index in range(len(network.layers)):
        layer = network.layers[index]
        grids = [lower(done).grids[name] for name in layer.inputs]
        ideal[layer.name] = calibration.apply(layer, ideal)
        values = calibration.some_values(ideal[layer.name])
        bits = widths.get(Tensor(layer.name, "activation"))
        if bits is None and _divides_inexactly(layer):
            bits = _POOLED_LOGIT_BITS
        signed = layer.activation.slope != 0 and (
            isinstance(layer, Conv) or any(grid.span.signed for grid in grids)
        )
        result = replace(layer, activation=_exact(layer.activation))

        if isinstance(layer, Conv):
            grid = weight_format(widths[Tensor(layer.name, "weight")], narrow)
            free = bool(readers(network, layer))
            rounded = round_weights(
                layer,
                grid,
                _steps(layer, grid, grids[0], free),
                *(calibration.patches(layer, maps[layer.inputs[0]]) for maps in (seen, ideal)),
            )
            if free:
                assert bits is not None
                steps = _snap(rounded.steps, values, bits, signed)
                gain = steps / rounded.steps
                rounded = replace(rounded, steps=steps, bias=rounded.bias * gain)
                network, values = rescale(network, layer, gain), values * gain
                ideal[layer.name] *= gain
            scales[layer.name], formats[layer.name] = rounded.steps, grid
            result = replace(rounded.applied_to(layer), activation=result.activation)

        if bits is not None:
            result = replace(result, output=calibration.fit_format(values, bits, signed)[0])
        if isinstance(result, Conv):
            result = with_exact_bias(_with_half_step(result), scales[layer.name], grids[0])
        seen[layer.name] = calibration.apply(result, seen)
        done = replace(done, layers=(*done.layers, result))
    return Quantized(done, network, scales, formats)


def _with_half_step(conv: Conv) -> Conv:
    """Hardware floors. Half a step more in the bias makes that round to nearest."""
    half = 2.0 ** (conv.output.exponent - 1) if conv.output else 0.0
    return replace(conv, bias=conv.bias + half)


def with_exact_bias(conv: Conv, steps: Reals, source: Grid) -> Conv:
    """Puts the bias on the grid of the products."""
    grid = steps * 2.0**source.exponent
    to_grid = np.floor if conv.output else np.round
    return replace(conv, bias=to_grid(conv.bias / grid) * grid)


def _exact(activation: Activation) -> Activation:
    return replace(activation, slope=round(activation.slope * _SLOPE_STEPS) / _SLOPE_STEPS)


def _divides_inexactly(layer: Layer) -> bool:
    return isinstance(layer, Pool) and layer.kind == "average" and layer.window.area.bit_count() > 1


def _steps(conv: Conv, grid: Format, source: Grid, free: bool) -> Reals:
    """The trial steps, less those that would spread the exponents or overflow float32."""
    steps = trial_steps(conv, grid, powers_of_two=not free)
    middle = steps[len(steps) // 2].max()
    close = middle / 2 ** (_SPREAD if free else max(_SPREAD, grid.bits - 2))

    rows = conv.weights.reshape(-1, conv.units)
    up, down = rows.clip(min=0).sum(axis=0), -rows.clip(max=0).sum(axis=0)
    high, low = source.span.high, -source.span.low
    total = np.maximum(up * high + down * low, down * high + up * low)
    total = total + np.abs(conv.bias) * 2.0**-source.exponent
    leak = max(_exact(conv.activation).slope.as_integer_ratio()[0], 1)
    least = np.maximum(close, total * leak / _EXACT_STEPS)
    return np.maximum(steps, least if free else 2.0 ** np.ceil(np.log2(least)))


def _snap(steps: Reals, values: Maps, bits: int, signed: bool) -> Reals:
    """Powers of two near `steps`, under which the rescaled outputs fill their format best."""
    trials = {}
    for phase in np.arange(4) / 4:
        exponents = np.round(np.log2(steps) + phase)
        snapped = 2.0 ** np.maximum(exponents, exponents.max() - _SPREAD)
        gain = snapped / steps
        error = calibration.fit_format(values * gain, bits, signed)[1]
        trials[error * np.mean(gain**-2)] = snapped
    return trials[min(trials)]
