"""Gives a quantized network whose scales are any real numbers an integer form.

The weights keep their integers. Scales, zero points and batch norms are carried past the layers
that only sum or compare, up to the next quantizer. There they become one multiplier and one offset
for each channel, with the fewest bits that round every possible sum as the real numbers do.
"""

from dataclasses import dataclass, replace
from typing import assert_never

import numpy as np
from numpy.typing import NDArray

from nearfab.core import reference
from nearfab.core.functions import Formula
from nearfab.core.integer import MAX_WEIGHT_BITS, Grid, input_grid, lower_layer, unit_bits
from nearfab.core.network import (
    INPUT,
    LINEAR,
    Activation,
    Add,
    Concat,
    Conv,
    Format,
    Layer,
    Network,
    Pool,
    Product,
    Table,
)
from nearfab.core.onnx.chains import activated, scaling
from nearfab.core.onnx.fold import affine, compose, is_affine, is_power_of_two, with_short_slope
from nearfab.core.onnx.table_formats import bounded, with_table_formats

Reals = NDArray[np.float64]

_MULTIPLIER_BITS = MAX_WEIGHT_BITS - 1
"""Without the sign."""
_EXPONENT_SPREAD = 10
"""A far smaller multiplier than the layer's largest gets fewer bits, or it would widen the sums."""
_SEARCHED_OUTPUT_BITS = 10
_MEAN_BITS = 8
"""The fraction that an average keeps until its quantizer."""
_NOISE = 1e-6
"""Scales that should cancel were each rounded to float32."""
_TIE = 1e-4


@dataclass(frozen=True)
class _Pending:
    """A map's real values: activation(scale * source + offset), where `source` is exact."""

    source: str
    scale: Reals
    offset: Reals
    activation: Activation = LINEAR

    @property
    def gain(self) -> float | None:
        """The scale, if all channels have the same positive one."""
        largest = self.scale.max()
        return largest if largest > 0 and np.ptp(self.scale) <= _NOISE * largest else None


def with_integer_scalings(network: Network) -> Network:
    """Where 16 bits are too few to be exact, or no quantizer follows, the nearest are used."""
    scalings = (layer for layer in network.layers if is_affine(layer))
    if all(unit_bits(layer.weights).max() <= MAX_WEIGHT_BITS for layer in scalings):
        return with_table_formats(network)
    carried = _Carrier(network)
    layers, grids = carried.layers, carried.grids
    exact = (
        _thresholded(carried.real[layer.name], grids[layer.inputs[0]]) or layer
        if layer.name in carried.real
        else layer
        for layer in layers
    )
    return replace(network, layers=tuple(exact))


class _Carrier:
    def __init__(self, network: Network) -> None:
        self.layers: list[Layer] = []
        self.real: dict[str, Conv] = {}
        """The scalings ahead of quantizers, as they were before their multipliers were rounded."""
        self.grids = {INPUT: input_grid(network)}
        self._names = set(network.shapes)
        pending = {INPUT: _exact(INPUT, network.input_shape[2])}
        for layer in network.layers:
            total = self._total(layer, [pending[name] for name in layer.inputs])
            if isinstance(layer, Table):  # It has been activated and rounded.
                pending[layer.name] = total
                continue
            activation = compose(total.activation, layer.activation)
            if activation is None:
                total, activation = self._settled(total), layer.activation
            result = replace(total, activation=activation)
            if layer.output:
                result = _exact(self._scaled(result, layer.output), len(result.scale))
            pending[layer.name] = result
        self._scaled(result)

    def _total(self, layer: Layer, inputs: list[_Pending]) -> _Pending:
        x = inputs[0]
        match layer:
            case Conv():
                return self._affine(layer, x) if is_affine(layer) else self._conv(layer, x)
            case Pool():
                return self._pool(layer, x)
            case Add():
                return x if len(inputs) == 1 else self._add(layer, inputs)
            case Concat():
                return self._concat(layer, inputs)
            case Product():
                a, b = (
                    self._settled(x) if x.activation != LINEAR or x.offset.any() else x
                    for x in inputs
                )
                return _Pending(self._emit(layer, a.source, b.source), a.scale * b.scale, a.offset)
            case Table():
                return self._table(layer, x)
        assert_never(layer)

    def _affine(self, layer: Conv, x: _Pending) -> _Pending:
        scale, ceiling = layer.weights.ravel().astype(np.float64), x.activation.ceiling
        commutes = (scale > 0).all() and not layer.bias.any() and not (ceiling and np.ptp(scale))
        if x.activation != LINEAR and not commutes:
            x, ceiling = self._settled(x), None
        activation = replace(x.activation, ceiling=ceiling and float(ceiling * scale[0]))
        return _Pending(x.source, x.scale * scale, x.offset * scale + layer.bias, activation)

    def _conv(self, conv: Conv, x: _Pending) -> _Pending:
        lone = conv.weights.shape[2] == 1  # Each unit then reads a single channel.
        shared = lone or x.gain is not None
        if x.activation != LINEAR or not shared or (any(conv.pads) and x.offset.any()):
            x = self._settled(x)
        repeats = conv.units // conv.groups
        scale = x.scale.reshape(conv.groups, -1)[:, 0].repeat(repeats)
        offsets = x.offset.reshape(conv.groups, -1).T.repeat(repeats, axis=1)
        offset = (conv.weights * offsets).sum(axis=(0, 1, 2)) + conv.bias
        return _Pending(self._emit(replace(conv, bias=conv.bias * 0), x.source), scale, offset)

    def _pool(self, pool: Pool, x: _Pending) -> _Pending:
        if pool.kind == "max":
            x = x if (x.scale >= 0).all() else self._settled(x)
            return replace(x, source=self._emit(pool, x.source))
        if x.activation != LINEAR or (
            any(pool.window.pads) and pool.counts_padding and x.offset.any()
        ):
            x = self._settled(x)
        grid = self.grids[x.source]
        bits = max(grid.span.bits, 2) + _MEAN_BITS
        mean = Format(bits, grid.span.signed, grid.exponent - _MEAN_BITS, "even")
        return replace(x, source=self._emit(pool, x.source, output=mean))

    def _add(self, add: Add, inputs: list[_Pending]) -> _Pending:
        inputs = [x if x.activation == LINEAR else self._settled(x) for x in inputs]
        scale = np.abs([x.scale for x in inputs]).max(axis=0)
        scale[scale == 0] = 1
        terms = (self._scaled(_Pending(x.source, x.scale / scale, 0 * scale)) for x in inputs)
        return _Pending(self._emit(add, *terms), scale, np.sum([x.offset for x in inputs], axis=0))

    def _concat(self, concat: Concat, inputs: list[_Pending]) -> _Pending:
        if len({x.activation for x in inputs}) > 1:
            inputs = [x if x.activation == LINEAR else self._settled(x) for x in inputs]
        scale, offset = np.concatenate([(x.scale, x.offset) for x in inputs], axis=1)
        source = self._emit(concat, *(x.source for x in inputs))
        return _Pending(source, scale, offset, inputs[0].activation)

    def _table(self, table: Table, x: _Pending) -> _Pending:
        """The table takes in a scaling that all channels share, and so rounds nothing twice."""
        source, function = x.source, table.function
        plain = isinstance(function, Formula) and (table.input_gains == 1).all()
        if isinstance(function, Formula) and plain and not (np.ptp(x.scale) or np.ptp(x.offset)):
            function = function.of(activated(scaling(x.scale[0], x.offset[0]), x.activation))
        else:
            source = self._scaled(x)
        table = replace(table, inputs=(source,), function=function)
        for layer in bounded(table, self.grids[source], self._unused(f"{table.name}_input")):
            self._append(layer)
        return _exact(table.name, len(x.scale))

    def _settled(self, x: _Pending) -> _Pending:
        """The same values with only a common gain still to come."""
        gain, ceiling = np.abs(x.scale).max() or 1.0, x.activation.ceiling
        activation = replace(x.activation, ceiling=ceiling and ceiling / gain)
        source = self._scaled(_Pending(x.source, x.scale / gain, x.offset / gain, activation))
        return _Pending(source, np.full_like(x.scale, gain), np.zeros_like(x.scale))

    def _scaled(self, x: _Pending, output: Format | None = None) -> str:
        """Makes a layer of what is pending."""
        name = self._unused(f"{x.source}_scaled")
        real = affine(name, x.source, x.scale, x.offset, len(x.scale))
        real = replace(real, activation=x.activation, output=output)
        steps = _steps(x.scale, _MULTIPLIER_BITS)
        scale, finest = np.rint(x.scale / steps) * steps, steps.min()
        ceiling = x.activation.ceiling and float(np.rint(x.activation.ceiling / finest) * finest)
        nearest = replace(
            real,
            weights=scale.reshape(real.weights.shape),
            bias=_offsets(x, scale, finest),
            activation=replace(with_short_slope(x.activation), ceiling=ceiling),
        )
        if output and not (is_power_of_two(scale) and np.allclose(scale, x.scale, _NOISE, 0)):
            self.real[name] = real
        idle = (scale == 1).all() and not nearest.bias.any()
        ending = {"activation": nearest.activation, "output": output}
        self._append(Add(name=name, inputs=real.inputs, **ending) if idle else nearest)  # type: ignore[arg-type]
        return name

    def _emit(self, layer: Layer, *inputs: str, output: Format | None = None) -> str:
        self._append(replace(layer, inputs=inputs, activation=LINEAR, output=output))
        return layer.name

    def _append(self, layer: Layer) -> None:
        inputs = tuple(self.grids[name] for name in layer.inputs)
        self.grids[layer.name] = lower_layer(layer, inputs).tail.result
        self.layers.append(layer)

    def _unused(self, stem: str) -> str:
        names = (f"{stem}{number or ''}" for number in range(len(self._names) + 1))
        name = next(name for name in names if name not in self._names)
        self._names.add(name)
        return name


def _exact(source: str, channels: int) -> _Pending:
    return _Pending(source, np.ones(channels), np.zeros(channels))


def _offsets(x: _Pending, scale: Reals, step: float) -> Reals:
    """The offsets, in `step`s, that go with the rounded multipliers in `scale`.

    Those that only zero points set apart stay whole multipliers apart, so that ties stay ties.
    """
    if x.gain and not np.ptp(scale):
        halves = 2 * (x.offset - x.offset[0]) / x.gain
        if halves.any() and np.allclose(halves, np.rint(halves), rtol=0, atol=_TIE):
            first = np.rint(x.offset[0] * scale[0] / x.gain / step) * step
            return first + np.rint(halves) * scale / 2
    return np.rint(x.offset / step) * step


def _steps(scale: Reals, bits: int) -> Reals:
    """For each channel, the grid on which its multiplier has `bits` bits."""
    largest = np.frexp(np.abs(scale).max())[1]
    tops = np.where(scale == 0, largest, np.frexp(scale)[1]).clip(largest - _EXPONENT_SPREAD)
    return np.exp2(tops - bits).astype(np.float64)


def _thresholded(real: Conv, source: Grid) -> Conv | None:
    """`real` with multipliers that step to each output level at the same sums as it does.

    With the first sum t of each level k, a multiplier m is exact if one offset b has both
    m * t + b >= k and m * (t - 1) + b < k for all of them.
    """
    output, activation = real.output, real.activation
    assert output
    if output.bits > _SEARCHED_OUTPUT_BITS or activation.slope not in (0, 1):
        return None
    # The span was found with the nearest multipliers upstream, which may differ by a level.
    end, unit = 2 * max(-source.span.low, source.span.high, 1), 2.0**source.exponent
    step, scale = 2.0**output.exponent, real.weights.ravel()
    sign, gain = np.where(scale < 0, -1.0, 1.0), np.abs(scale) * unit

    def level(totals: Reals) -> Reals:
        return np.asarray(
            reference.round_to(output, reference.activate(activation, totals)) / step, np.float64
        )

    lowest, highest = level(np.array([-1e30, 1e30]))
    levels = np.arange(lowest + 1, highest + 1)[:, None]
    if not len(levels):
        return None
    below, first = (np.full((len(levels), len(scale)), n, float) for n in (-end - 1, end + 1))
    while (first - below > 1).any():
        middle = np.floor((below + first) / 2)
        reached = (level(gain * middle + real.bias) >= levels) & (middle > below)
        below, first = np.where(reached, below, middle), np.where(reached, middle, first)

    multipliers, offsets = np.zeros((2, len(scale)))
    found = np.zeros(len(scale), bool)
    for bits in range(1, _MULTIPLIER_BITS + 1):
        steps = _steps(gain, bits)
        nearest = np.rint(gain / steps)
        for tried in (nearest + np.sign(gain / steps - nearest)) * steps, nearest * steps:
            least = np.where(first <= end, levels * step - tried * first, -np.inf).max(axis=0)
            bound = np.where(below >= -end, levels * step - tried * below, np.inf).min(axis=0)
            last_try = bits == _MULTIPLIER_BITS and np.array_equal(tried, nearest * steps)
            taken = ~found & ((least < bound) | last_try)
            chosen = np.where(least < bound, least, (least + bound) / 2)
            multipliers[taken], offsets[taken] = tried[taken], chosen[taken]
            found |= taken
    never = np.isinf(offsets)  # The channel stays at the lowest level.
    multipliers[never], offsets[never] = 0, lowest * step
    return replace(
        real,
        weights=(sign * multipliers / unit).reshape(real.weights.shape),
        bias=offsets,
        activation=Activation(activation.slope, activation.ceiling and float(highest * step)),
        output=replace(output, rounding="floor"),
    )
