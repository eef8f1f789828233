"""Rounds one conv's weights so that its outputs, rather than its weights, change least.

Weights are rounded one at a time, and each one's error is made up by those not yet rounded, as far
as their inputs are correlated (GPTQ: Frantar and others, 2022).
"""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from nearfab.core.network import Conv, Format
from nearfab.quantize.channels import Reals

_BLOCK = 1024
"""Weights whose correlations are considered together. It bounds time and memory."""
_PANEL = 32
"""Weights that take the errors of all before them in one matrix product."""
_DAMPING = 0.01
_TRIALS = 12
_TRIAL_WEIGHTS = 1 << 20


@dataclass(frozen=True)
class Rounded:
    integers: Reals
    steps: Reals
    """The real value of one step, for each unit."""
    bias: Reals

    def applied_to(self, conv: Conv) -> Conv:
        weights = (self.integers * self.steps).astype(np.float32)
        return replace(conv, weights=weights, bias=self.bias)


def weight_format(bits: int, narrow: bool) -> Format:
    """`narrow` keeps weights off their most negative value."""
    return Format(bits, signed=True, exponent=0, narrow=narrow)


def trial_steps(conv: Conv, grid: Format, powers_of_two: bool) -> Reals:
    """Steps worth trying for each unit, from one that clips nothing downward."""
    peaks = np.abs(conv.weights).reshape(-1, conv.units).max(axis=0).astype(np.float64)
    widest = np.where(peaks > 0, peaks, peaks.max() or 1) / grid.high
    if powers_of_two:
        return 2.0 ** (np.ceil(np.log2(widest)) - np.arange(3)[:, None])
    count = int(np.clip(_TRIAL_WEIGHTS // conv.weights.size, 4, _TRIALS))
    return widest * np.geomspace(1, min(0.1 + 0.1 * grid.bits, 0.85), count)[:, None]


def round_to_nearest(conv: Conv, grid: Format, steps: Reals) -> Rounded:
    return Rounded(np.rint(conv.weights / steps).clip(grid.low, grid.high), steps, conv.bias)


def round_weights(conv: Conv, grid: Format, steps: Reals, seen: Reals, ideal: Reals) -> Rounded:
    """Keeps the best of `steps` (trial x unit) for each unit. A weight of zero stays zero.

    `ideal` holds the float network's patches, and `seen` the same patches as the quantized layers
    before this one deliver them. The result makes up for their errors too, where it can.
    """
    groups, samples, fan_in = seen.shape
    weights = conv.weights.astype(np.float64).reshape(fan_in, groups, -1).transpose(1, 0, 2)
    steps = steps.reshape(len(steps), groups, -1).transpose(1, 0, 2)
    target = ideal @ weights.astype(np.float32)
    centre = seen.mean(axis=1, keepdims=True, dtype=np.float64).astype(np.float32)
    seen = seen - centre
    residual = target - target.mean(axis=1, keepdims=True) - seen @ weights.astype(np.float32)

    # The liveliest inputs go first, while the most weights are left to make up for them.
    energy = np.einsum("gsi,gsi->gi", seen, seen).astype(np.float64)
    order = np.argsort(-energy.sum(axis=0))
    # Few samples for many weights show correlations that are not there: trust them less.
    damping = energy.mean(axis=1) * (_DAMPING + 0.25 * min(fan_in, _BLOCK) / samples) + 1e-20
    integers = np.empty_like(weights)
    for block in np.split(order, range(_BLOCK, fan_in, _BLOCK)):
        # The samples are many, so they stay in their own order and only the moments are sorted.
        columns = np.sort(block)
        inputs = seen if len(block) == fan_in else seen.take(columns, axis=2)
        rank, start = np.searchsorted(columns, block), weights[:, block]
        hessian = (inputs.mT @ inputs)[:, rank[:, None], rank]
        hessian = hessian + damping[:, None, None] * np.eye(len(block))
        wanted = start + np.linalg.solve(hessian, (inputs.mT @ residual)[:, rank])
        integers[:, block], steps = _sweep(wanted, start != 0, hessian, steps, grid)
        if len(block) < fan_in:
            change = integers[:, columns] * steps - weights[:, columns]
            residual -= inputs @ change.astype(np.float32)

    drift = target.mean(axis=1, keepdims=True, dtype=np.float64) - centre @ (integers * steps)
    kernel = integers.transpose(1, 0, 2).reshape(conv.weights.shape)
    return Rounded(kernel, steps.ravel(), conv.bias + drift.ravel())


def _sweep(
    weights: Reals, kept: NDArray[np.bool_], hessian: Reals, steps: Reals, grid: Format
) -> tuple[Reals, Reals]:
    """Rounds group x weight x unit under every trial step at once, and keeps each unit's best."""
    groups, count, units = weights.shape
    # hessian = factor @ factor.T with an upper triangular factor, so errors only flow forward.
    factor = np.linalg.cholesky(hessian[:, ::-1, ::-1])[:, ::-1, ::-1]
    cost = factor.diagonal(axis1=1, axis2=2)
    feedback = np.ascontiguousarray(factor.mT / cost[:, :, None], np.float32)

    latent = (weights[:, :, None] / steps[:, None]).reshape(groups, count, -1).astype(np.float32)
    kept = np.tile(kept, steps.shape[1])
    errors, integers = latent.copy(), np.empty_like(latent)
    for first in range(0, count, _PANEL):
        panel = slice(first, first + _PANEL)
        latent[:, panel] += feedback[:, panel, :first] @ errors[:, :first]
        for index in range(count)[panel]:
            row, near = latent[:, index], slice(first, index)
            row += (feedback[:, index, None, near] @ errors[:, near])[:, 0]
            nearest = np.minimum(np.maximum(np.rint(row), grid.low), grid.high)
            integers[:, index] = nearest * kept[:, index]
            errors[:, index] -= integers[:, index]

    loss = (np.square(cost[:, None], dtype=np.float32) @ np.square(latent - integers))[:, 0]
    loss = loss.reshape(steps.shape)
    best = (loss * steps**2).argmin(axis=1, keepdims=True)
    columns = best * units + np.arange(units)
    return np.take_along_axis(integers, columns, 2), np.take_along_axis(steps, best, 1)
