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
from nearfab.quantize import calibration, range_fitting
from nearfab.quantize.bounds import Bounds
from nearfab.quantize.channels import (
    Reals,
    ScaleGroup,
    rescale,
    rescale_whole,
    scale_group,
    takes_any_gains,
)
from nearfab.quantize.pixels import pixel_layers
from nearfab.quantize.range_fitting import SPREAD
from nearfab.quantize.rounding import round_to_nearest, round_weights, trial_steps, weight_format
from nearfab.quantize.tables import gated_product, told_apart
from nearfab.quantize.widths import Tensor, Widths

_LARGEST_TOTAL = 2**23 / 1.5
"""In steps of the products: what a signed 24-bit sum holds, and so float32 too, less room for
rounding and training to grow the weights."""
_SLOPE_STEPS = 128
_POOLED_LOGIT_BITS = 12
_WIDE_BITS = 7
"""From here up, a map's rounding matters more than its weights', so it sets the channels' gains."""


@dataclass(frozen=True)
class Quantized:
    network: Network
    original: Network
    """The float network, with its channels scaled as those of `network` are."""
    steps: dict[str, Reals]
    """The real value of one step of each conv's weights, by unit."""
    formats: dict[str, Format]
    """The range of each conv's integer weights."""


def quantize(
    network: Network,
    widths: Widths,
    images: Images,
    narrow: bool = False,
    reach: Bounds | None = None,
) -> Quantized:
    """Fits each layer to the float network's, given what the layers before it deliver.

    `reach` is for images that are unlike real ones: formats then cover it, whatever they show.
    """
    return _Fitter(network, _Builder(widths, narrow), images, reach or {}).run()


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


class _Fitter:
    """Quantizes a float network in order, and rescales its channels to suit on the way."""

    def __init__(self, network: Network, done: "_Builder", images: Images, reach: Bounds) -> None:
        self._network, self._done, self._reach = network, done, dict(reach)
        self._ideal: dict[str, Maps] = {INPUT: images.astype(np.float32)}
        """The float network's maps."""
        self._seen = dict(self._ideal)
        """The quantized layers' maps."""
        self._index = 0
        self._gain: Reals = np.ones(1, np.float32)
        """What the current layer's channels have been multiplied by."""

    def run(self) -> Quantized:
        whole = pixel_layers(self._network)
        for index, name in enumerate(layer.name for layer in self._network.layers):
            self._index, self._gain = index, np.ones(1, np.float32)
            self._ideal[name] = calibration.apply(self._layer, self._ideal)
            layer, output, steps = self._quantized()
            self._ideal[name] *= self._gain
            layer = self._done.add(layer, PIXELS if name in whole else output, steps)
            self._seen[name] = calibration.apply(layer, self._seen)
            self._ideal, self._seen = (
                calibration.still_needed(self._network, index, maps)
                for maps in (self._ideal, self._seen)
            )
        return self._done.finish(self._network)

    @property
    def _layer(self) -> Layer:
        return self._network.layers[self._index]

    def _quantized(self) -> tuple[Layer, Format | None, Reals | None]:
        """The current layer with its weights rounded, its format, and its weights' steps."""
        done, layer = self._done, self._layer
        bits, signed = done.output_bits(layer), done.is_signed(layer)
        group = scale_group(self._network, layer) if bits else None
        values = told_apart(self._network, layer, calibration.some_values(self._ideal[layer.name]))
        free = isinstance(layer, Conv) and takes_any_gains(self._network, layer)
        free = free and not (done.is_wide(layer) or self._reach)

        output, rounded = None, None
        if bits and self._reach:
            output = self._cover(group, bits, signed)
        elif group and bits and not free:
            output = self._fill(group, values, bits, signed)
        if isinstance(conv := self._layer, Conv):
            # Making up for earlier layers' errors suits only images like these.
            seen = self._ideal if self._reach else self._seen
            patches = (calibration.patches(conv, m[conv.inputs[0]]) for m in (seen, self._ideal))
            steps = done.trial_steps(conv, free)
            rounded = round_weights(conv, done.weight_format(conv), steps, *patches)
            if free and bits:
                steps = range_fitting.snapped_steps(rounded.steps, values, bits, signed)
                self._rescale(steps / rounded.steps)
                rounded = replace(rounded, steps=steps, bias=rounded.bias * self._gain)
        if bits and not output:
            output = calibration.fit_format(values * self._gain, bits, signed)[0]
        if group and output and (shift := done.shift_to_join(self._network, layer.name, output)):
            self._rescale_whole(2.0**shift)
            output = replace(output, exponent=output.exponent + shift)
            if rounded:
                steps, bias = np.ldexp([rounded.steps, rounded.bias], shift)
                rounded = replace(rounded, steps=steps, bias=bias)
        if rounded and isinstance(conv := self._layer, Conv):
            return rounded.applied_to(conv), output, rounded.steps
        return self._layer, output, None

    def _fill(self, group: ScaleGroup, values: Maps, bits: int, signed: bool) -> Format:
        """Rescales the current layer's map to suit a format, which it returns."""
        done, layer = self._done, self._layer
        is_alone = all(isinstance(each, Pool) for each in group.layers[1:])
        if done.is_wide(layer) and is_alone and not (group.ceilings or group.touches_table):
            self._rescale(range_fitting.levelled(self._ideal[layer.name]))
            values = values * self._gain
        product = gated_product(self._network, layer.name)
        if product and product.inputs[0] in self._ideal and (width := done.output_bits(product)):
            # A product has no gain of its own, and needs the bits more than its gate does.
            products = calibration.some_values(calibration.apply(product, self._ideal))
            factor = range_fitting.filling_factor(product, products, width, products.min() < 0)
        else:
            factor = range_fitting.filling_factor(layer, values, bits, signed)
        self._rescale_whole(factor)
        output = calibration.fit_format(values * factor, bits, signed)[0]
        if done.is_wide(layer) and not group.ceilings:
            # A conv's bias will make up for the mean error of its inputs, but a table cannot.
            maps = self._seen if isinstance(layer, Table) else self._ideal
            self._rescale(range_fitting.trims(self._network, self._layer, maps, output))
        return output

    def _cover(self, group: ScaleGroup | None, bits: int, signed: bool) -> Format:
        """Rescales the current layer's group so that its maps' reach wastes least of a format."""
        if group:
            maps = [
                (self._reach[layer.name], width)
                for layer in group.layers
                if (width := self._done.output_bits(layer))
            ]
            self._rescale_whole(range_fitting.covering_factor(maps))
        ends = told_apart(self._network, self._layer, self._reach[self._layer.name])
        output = calibration.covering_format(ends, bits, signed)
        # A later bias mends the mean error of a floor, but only for images like those it has seen.
        return output if isinstance(self._layer, Conv) else replace(output, rounding="even")

    def _rescale(self, gain: Reals) -> None:
        gain = gain.astype(np.float32)
        self._network, self._gain = rescale(self._network, self._layer, gain), self._gain * gain

    def _rescale_whole(self, factor: float) -> None:
        self._network = rescale_whole(self._network, self._layer, factor)
        self._gain = self._gain * np.float32(factor)
        if self._reach and (group := scale_group(self._network, self._layer)):
            gains = group.spread(np.full(self._network.shapes[self._layer.name][2], factor))
            self._reach |= {name: self._reach[name] * gain for name, gain in gains.items()}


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

    def is_wide(self, layer: Layer) -> bool:
        weight_bits = self._widths.get(Tensor(layer.name, "weight"), MAX_BITS)
        return min(self.output_bits(layer) or 0, weight_bits) >= _WIDE_BITS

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
        close = middle / 2 ** (SPREAD if free else max(SPREAD, grid.bits - 2))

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
