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
    Concat,
    Conv,
    Format,
    Layer,
    Network,
    Pool,
    Product,
    Table,
)
from nearfab.core.reference import Maps
from nearfab.core.settings.quantize import MAX_BITS
from nearfab.quantize import calibration
from nearfab.quantize.channels import Reals, rescale, rescale_whole, scale_group, takes_any_gains
from nearfab.quantize.pixels import pixel_layers
from nearfab.quantize.rounding import round_to_nearest, round_weights, trial_steps, weight_format
from nearfab.quantize.tables import table_kinds, told_apart
from nearfab.quantize.widths import Tensor, Widths

_SPREAD = 2
"""Between a layer's weight exponents, where rescaling channels can make up for it."""
_LARGEST_TOTAL = 2**23 / 1.5
"""In steps of the products: what a signed 24-bit sum holds, and so float32 too, less room for
rounding and training to grow the weights."""
_SLOPE_STEPS = 128
_POOLED_LOGIT_BITS = 12
_WIDE_BITS = 7
"""From here up, a map's rounding matters more than its weights', so it sets the channels' gains."""
_TRIMS = np.float32(1.04) ** np.arange(-8, 19, dtype=np.float32)
_TRIM_VALUES, _TRIM_IMAGES, _TRIM_PIXELS = 1 << 18, 16, 64
_COHERENCE = 0.125
"""How much of an error that is the same all over a map adds up in the logits."""
_PHASES = 4
"""The gains that are tried between one power of two and the next."""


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
        values = told_apart(network, layer, calibration.some_values(ideal[name]))
        group, steps, gain = scale_group(network, layer), None, np.ones(1, np.float32)
        is_wide = min(bits or 0, widths.get(Tensor(name, "weight"), MAX_BITS)) >= _WIDE_BITS
        free = isinstance(layer, Conv) and takes_any_gains(network, layer) and not is_wide

        output = None
        if group and bits is not None and not free:
            gain *= _filling_factor(layer, values, bits, signed)
            network = rescale_whole(network, group, float(gain[0]))
            output = calibration.fit_format(values * gain, bits, signed)[0]
            if is_wide and not group.ceilings:
                maps = seen if isinstance(layer, Table) else ideal
                trims = _trims(network, network.layers[index], maps, output)
                network, gain = rescale(network, layer, trims), gain * trims
            layer = network.layers[index]
        if isinstance(layer, Conv):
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
                network = rescale(network, layer, gain)
            layer, steps = rounded.applied_to(layer), rounded.steps

        if bits is not None and output is None:
            output = calibration.fit_format(values * gain, bits, signed)[0]
        if name in whole:
            output = PIXELS
        elif group and output and (shift := done.shift_to_join(network, name, output)):
            network = rescale_whole(network, scale_group(network, layer) or group, 2.0**shift)
            layer, gain = _shifted(layer, network.layers[index], shift), gain * 2.0**shift
            output = replace(output, exponent=output.exponent + shift)
            steps = None if steps is None else steps * 2.0**shift
        ideal[name] *= gain
        seen[name] = calibration.apply(done.add(layer, output, steps), seen)
        ideal, seen = (calibration.still_needed(network, index, maps) for maps in (ideal, seen))
    return done.finish(network)


def round_plainly(network: Network, widths: Widths, images: Images, narrow: bool) -> Quantized:
    """The baseline that no method may lose to: nearest values, and ranges that clip nothing."""
    done = _Builder(widths, narrow)
    for layer, maps in calibration.walk(network, images):
        bits, output, steps = done.output_bits(layer), None, None
        if bits is not None:
            ends = told_apart(network, layer, calibration.ends(maps[layer.name]))
            output = calibration.covering_format(ends, bits, done.is_signed(layer))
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
        """Logits are rounded only where they have no exact form."""
        least = _POOLED_LOGIT_BITS if _divides_inexactly(layer) else None
        least = MAX_BITS if isinstance(layer, Table) else least
        return self._widths.get(Tensor(layer.name, "activation"), least)

    def is_signed(self, layer: Layer) -> bool:
        grids = [self._grids[name] for name in layer.inputs]
        if isinstance(layer, Table):
            steps = np.arange(grids[0].span.low, grids[0].span.high + 1.0)[:, None]
            return bool((layer.activation(layer.total(steps * 2.0 ** grids[0].exponent)) < 0).any())
        return layer.activation.slope != 0 and (
            isinstance(layer, Conv) or any(grid.span.signed for grid in grids)
        )

    def shift_to_join(self, network: Network, name: str, output: Format) -> int:
        """What puts a map on the step of those that it is joined to, so that none is copied."""
        joins = (c for c in network.layers if isinstance(c, Concat) and name in c.inputs)
        others = (self._grids[each] for c in joins for each in c.inputs if each in self._grids)
        return next((grid.exponent - output.exponent for grid in others), 0)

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
        if output and isinstance(layer, Table | Product):
            # No bias can add the half step here.
            output = replace(output, rounding="even")
        if output and isinstance(layer, Concat):
            joined = lower_layer(replace(layer, activation=activation), inputs).tail.result
            if output.low <= joined.span.low and joined.span.high <= output.high:
                output = replace(output, exponent=joined.exponent)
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
    if not (isinstance(layer, Pool) and layer.kind == "average"):
        return False
    return layer.skips_padding or layer.window.area.bit_count() > 1


def _shifted(rounded: Layer, rescaled: Layer, shift: int) -> Layer:
    """The float layer `rescaled` gives 2**shift times what it did. Makes its rounded form do so."""
    if not isinstance(rounded, Conv):
        return rescaled
    weights, bias = np.ldexp(rounded.weights, shift), np.ldexp(rounded.bias, shift)
    return replace(rounded, weights=weights, bias=bias, activation=rescaled.activation)


def _filling_factor(layer: Layer, values: Maps, bits: int, signed: bool) -> float:
    """The gain for a whole map under which it fills a format best.

    Under a ceiling, one choice is the gain that makes the ceiling the top of the range.
    """
    ceiling, high = layer.activation.ceiling or 0, max(Format(bits, signed, 0).high, 1)
    first = high * 2.0 ** math.ceil(math.log2(ceiling / high)) / ceiling if ceiling > 0 else 1.0
    factors = [first * 2.0 ** -(phase / _PHASES) for phase in range(_PHASES)]
    return min(factors, key=lambda f: calibration.fit_format(values * f, bits, signed)[1] / f**2)


def _trims(network: Network, layer: Layer, inputs: dict[str, Maps], grid: Format) -> Reals:
    """A gain near one for each channel, under which its rounding errors average out.

    Wherever an image is flat, a channel rests at one value. That value's rounding error is the
    same in all such pixels, so later layers add it up, where they would average noise away.
    """
    rows, columns, channels = network.shapes[layer.name]
    if rows * columns < _TRIM_PIXELS:
        return np.ones(channels, np.float32)
    count = max(_TRIM_VALUES // (rows * columns * channels), _TRIM_IMAGES)
    few = {name: inputs[name][:count] for name in layer.inputs}
    values = told_apart(network, layer, calibration.apply(layer, few)) * 2.0**-grid.exponent
    values = values.reshape(len(values), -1, channels)
    costs = []
    for trim in _TRIMS:
        steps = values * trim
        error = np.rint(steps).clip(grid.low, grid.high) - steps
        noise = np.einsum("npc,npc->c", error, error) / (len(error) * rows * columns)
        coherent = error.mean(axis=1).var(axis=0) * rows * columns * _COHERENCE
        # Other images may clip where these few do not, so a finer step alone earns nothing.
        costs.append((noise + coherent) * (trim if trim > 1 else trim**-2))
    kinds = table_kinds(network, layer)
    by_kind = np.array([np.bincount(kinds, each) for each in costs])
    return _TRIMS[by_kind.argmin(axis=0)[kinds]]


def _snap(steps: Reals, values: Maps, bits: int, signed: bool) -> Reals:
    """Powers of two near `steps`, under which the rescaled outputs fill their format best."""
    trials = {}
    for phase in np.arange(_PHASES) / _PHASES:
        exponents = np.round(np.log2(steps) + phase)
        snapped = 2.0 ** np.maximum(exponents, exponents.max() - _SPREAD)
        gain = (snapped / steps).astype(np.float32)
        error = calibration.fit_format(values * gain, bits, signed)[1]
        trials[error * np.mean(gain**-2)] = snapped
    return trials[min(trials)]
