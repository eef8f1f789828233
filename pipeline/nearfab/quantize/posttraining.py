"""Quantization without training: one pass through the layers, in NumPy."""

import math
from dataclasses import dataclass, replace

import numpy as np

from nearfab.core.dataset import Images
from nearfab.core.integer import Grid, Span, lower_layer, shared_exponents
from nearfab.core.network import (
    INPUT,
    PIXELS,
    Activation,
    Conv,
    Format,
    Layer,
    Network,
    Pool,
)
from nearfab.core.reference import Maps
from nearfab.quantize import calibration
from nearfab.quantize.channels import Reals, rescale, scale_group, takes_any_gains, with_layers
from nearfab.quantize.pixels import pixel_layers
from nearfab.quantize.rounding import round_to_nearest, round_weights, trial_steps, weight_format
from nearfab.quantize.widths import Tensor, Widths

_SPREAD = 2
"""Between a layer's weight exponents, where rescaling channels can make up for it."""
_LARGEST_TOTAL = 2**23 / 1.5
"""In steps of the products: what a signed 24-bit sum holds, and so float32 too, less room for
rounding and training to grow the weights."""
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


def quantize(network: Network, widths: Widths, images: Images, narrow: bool = False) -> Quantized:
    """Fits each layer to the float network's, given what the layers before it deliver."""
    done = _Builder(widths, narrow)
    ideal: dict[str, Maps] = {INPUT: images.astype(np.float32)}
    seen, whole = dict(ideal), pixel_layers(network)
    for index in range(len(network.layers)):
        layer = network.layers[index]
        name, bits, signed = layer.name, done.output_bits(layer), done.is_signed(layer)
        ideal[name] = calibration.apply(layer, ideal)
        values = calibration.some_values(ideal[name])
        result, steps = layer, None

        if isinstance(layer, Conv):
            if bits is not None and _alone_has_ceiling(network, layer):
                network, factor = _fill_range(network, layer, values, bits, signed)
                layer, values = network.layers[index], values * factor
                assert isinstance(layer, Conv)
                ideal[name] *= factor
            free = takes_any_gains(network, layer)
            rounded = round_weights(
                layer,
                done.weight_format(layer),
                done.trial_steps(layer, free),
                *(calibration.patches(layer, maps[layer.inputs[0]]) for maps in (seen, ideal)),
            )
            if free:
                assert bits is not None
                steps = _snap(rounded.steps, values, bits, signed)
                gain = (steps / rounded.steps).astype(np.float32)
                rounded = replace(rounded, steps=steps, bias=rounded.bias * gain)
                network, values = rescale(network, layer, gain), values * gain
                ideal[name] *= gain
            result, steps = rounded.applied_to(layer), rounded.steps

        output = None if bits is None else calibration.fit_format(values, bits, signed)[0]
        if name in whole:
            output = PIXELS
        seen[name] = calibration.apply(done.add(result, output, steps), seen)
        ideal, seen = (calibration.still_needed(network, index, maps) for maps in (ideal, seen))
    return done.finish(network)


def round_plainly(network: Network, widths: Widths, images: Images, narrow: bool) -> Quantized:
    """The baseline that no method may lose to: nearest values, and ranges that clip nothing."""
    done = _Builder(widths, narrow)
    for layer, maps in calibration.walk(network, images):
        bits, output, steps = done.output_bits(layer), None, None
        if bits is not None:
            output = calibration.covering_format(maps[layer.name], bits, done.is_signed(layer))
        if isinstance(layer, Conv):
            steps = done.trial_steps(layer, free=False)[0]
            layer = round_to_nearest(layer, done.weight_format(layer), steps).applied_to(layer)
        done.add(layer, output, steps)
    return done.finish(network)


def with_exact_bias(conv: Conv, steps: Reals, source: Grid) -> Conv:
    """Puts each unit's bias on the grid of its products, without changing a floored output."""
    if conv.weights.any():
        # Weights that all turn out even lie on a coarser grid than they were rounded to.
        steps = np.maximum(steps, 2.0 ** shared_exponents(conv.weights.astype(np.float64)))
    grid, to_grid = steps * 2.0**source.exponent, np.floor if conv.output else np.round
    return replace(conv, bias=to_grid(conv.bias / grid) * grid)


class _Builder:
    """The quantized layers so far, and what they leave open for the next."""

    def __init__(self, widths: Widths, narrow: bool) -> None:
        self._widths, self._narrow = widths, narrow
        self._grids = {INPUT: Grid(Span(PIXELS.low, PIXELS.high), PIXELS.exponent)}
        self._layers: list[Layer] = []
        self._steps: dict[str, Reals] = {}

    def output_bits(self, layer: Layer) -> int | None:
        unrounded = _POOLED_LOGIT_BITS if _divides_inexactly(layer) else None
        return self._widths.get(Tensor(layer.name, "activation"), unrounded)

    def is_signed(self, layer: Layer) -> bool:
        return layer.activation.slope != 0 and (
            isinstance(layer, Conv) or any(self._grids[name].span.signed for name in layer.inputs)
        )

    def weight_format(self, conv: Conv) -> Format:
        return weight_format(self._widths[Tensor(conv.name, "weight")], self._narrow)

    def trial_steps(self, conv: Conv, free: bool) -> Reals:
        """The trial steps, less those that would spread the exponents or overflow the sums."""
        grid, source = self.weight_format(conv), self._grids[conv.inputs[0]]
        steps = trial_steps(conv, grid, powers_of_two=not free)
        middle = steps[len(steps) // 2].max()
        close = middle / 2 ** (_SPREAD if free else max(_SPREAD, grid.bits - 2))

        rows = conv.weights.reshape(-1, conv.units)
        up, down = rows.clip(min=0).sum(axis=0), -rows.clip(max=0).sum(axis=0)
        high, low = source.span.high, -source.span.low
        total = np.maximum(up * high + down * low, down * high + up * low)
        total = total + np.abs(conv.bias) * 2.0**-source.exponent
        leak = max(_exact(conv.activation).slope.as_integer_ratio()[0], 1)
        # The largest total binds every unit, since hardware may count it in the finest step.
        least = max(close, float(total.max()) * leak / _LARGEST_TOTAL)
        return np.maximum(steps, least if free else 2.0 ** math.ceil(math.log2(least)))

    def add(self, layer: Layer, output: Format | None, steps: Reals | None) -> Layer:
        """A conv comes with its weights rounded to `steps`."""
        activation = _exact(layer.activation)
        inputs = tuple(self._grids[name] for name in layer.inputs)
        if output and (activation.ceiling or 0) >= output.high * 2.0**output.exponent:
            activation = replace(activation, ceiling=None)
        layer = replace(layer, activation=activation, output=output)
        if isinstance(layer, Conv):
            assert steps is not None
            layer = with_exact_bias(_with_half_step(layer, steps, *inputs), steps, *inputs)
            self._steps[layer.name] = steps
        self._grids[layer.name] = lower_layer(layer, inputs).tail.result
        self._layers.append(layer)
        return layer

    def finish(self, original: Network) -> Quantized:
        network = Network(original.input_shape, tuple(self._layers), PIXELS)
        formats = {conv.name: self.weight_format(conv) for conv in network.convs}
        return Quantized(network, original, self._steps, formats)


def _with_half_step(conv: Conv, steps: Reals, source: Grid) -> Conv:
    """Outputs are floored, and so is the bias. Half a step more makes that round to nearest."""
    if conv.output is None:
        return conv
    half = np.maximum(2.0**conv.output.exponent, steps * 2.0**source.exponent) / 2
    return replace(conv, bias=conv.bias + half)


def _exact(activation: Activation) -> Activation:
    return replace(activation, slope=round(activation.slope * _SLOPE_STEPS) / _SLOPE_STEPS)


def _divides_inexactly(layer: Layer) -> bool:
    return isinstance(layer, Pool) and layer.kind == "average" and layer.window.area.bit_count() > 1


def _alone_has_ceiling(network: Network, conv: Conv) -> bool:
    group = scale_group(network, conv)
    return group is not None and list(group.ceilings) == [conv.name]


def _fill_range(
    network: Network, conv: Conv, values: Maps, bits: int, signed: bool
) -> tuple[Network, float]:
    """Scales a whole map and its ceiling, if that helps, so that saturation is the ceiling."""
    ceiling, high = conv.activation.ceiling, max(Format(bits, signed, 0).high, 1)
    if not ceiling or ceiling < 0:
        return network, 1.0
    top = high * 2.0 ** math.ceil(math.log2(ceiling / high))
    factor = top / ceiling
    plain, filled = (
        calibration.fit_format(values * f, bits, signed)[1] / f**2 for f in (1, factor)
    )
    if plain <= filled:
        return network, 1.0
    raised = replace(conv, activation=replace(conv.activation, ceiling=top))
    return rescale(with_layers(network, [raised]), raised, np.full(conv.units, factor)), factor


def _snap(steps: Reals, values: Maps, bits: int, signed: bool) -> Reals:
    """Powers of two near `steps`, under which the rescaled outputs fill their format best."""
    trials = {}
    for phase in np.arange(4) / 4:
        exponents = np.round(np.log2(steps) + phase)
        snapped = 2.0 ** np.maximum(exponents, exponents.max() - _SPREAD)
        gain = (snapped / steps).astype(np.float32)
        error = calibration.fit_format(values * gain, bits, signed)[1]
        trials[error * np.mean(gain**-2)] = snapped
    return trials[min(trials)]
