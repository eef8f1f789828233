"""Chooses, from the training data, which values become pixels 0 and 255."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from nearfab.core.preparation import Preparation, Ranges, batches, extremes, is_whole

Limits = tuple[float, float]

EIGHT_BIT_RANGES = ((0, 1), (0, 255), (-1, 1), (0, 65535))
"""Those that 8-bit pictures are commonly converted to."""

_SAMPLED_VALUES, _LEAST_SAMPLED = 2**21, 64
_WILD_SHARE = 0.05
# How many times the span of the other values a gap must be, for what lies beyond it to be wild.
_GAP, _GAP_TO_ONE_VALUE = 32, 8
_HEADROOM = 1 / 8
_OVERSHOOT = 0.05


def choose_ranges(samples: NDArray[Any]) -> Ranges:
    """For samples x height x width x channels. A few wild values do not widen a range."""
    if samples.dtype == np.uint8:
        return ()
    least, most = extremes(samples)
    some = _some(samples).astype(np.float64)
    fractional = samples.dtype.kind in "fb"
    if exact := _exact_range(some, least, most, fractional):
        return (exact,)

    channels = range(samples.shape[3])
    found = [_ordinary_limits(samples[..., at], _fences(some[..., at])) for at in channels]
    lows, highs = np.array([limits for limits, _ in found]).T
    ordinary = some[(some >= lows) & (some <= highs)]
    if exact := _exact_range(ordinary, lows.min(), highs.max(), fractional):
        return (exact,)
    whole = bool(is_whole(ordinary).all())
    if samples.shape[1] > 1 and (usual := _picture_range(lows, highs, whole)):
        return (usual,)
    ranges = tuple(_with_headroom(limits, overall) for limits, overall in found)
    return ranges[:1] if len(set(ranges)) == 1 else ranges


def clipped_count(samples: NDArray[Any], preparation: Preparation) -> int:
    """How many values lie outside the ranges."""
    if samples.dtype == np.uint8:
        return 0
    ends = np.array(extremes(samples)).reshape(1, 1, 2, 1)
    if len(preparation.ranges) == 1 and np.abs(preparation.levels(ends) - 127.5).max() <= 128:
        return 0
    parts = (preparation.levels(samples[rows]) for rows in batches(samples))
    return sum(int(np.count_nonzero(np.abs(levels - 127.5) > 128)) for levels in parts)


def peak(samples: NDArray[Any], preparation: Preparation) -> int:
    """The highest grey level, if it is so low that 0-255 must be other units, as for 0-16."""
    highest = preparation.levels(np.full((1, 1, 1, samples.shape[3]), samples.max())).max()
    return max(round(float(highest)), 0) if highest < 64 else 255


def least_spread(samples: NDArray[Any], preparation: Preparation) -> tuple[float, ...]:
    """For each channel, the fewest grey levels that a sample spans, flat ones aside."""
    if not preparation.ranges:
        return ()
    least = []
    for channel, (low, high) in zip(
        range(samples.shape[3]), preparation.ranges * samples.shape[3], strict=False
    ):
        plane = samples[..., channel]
        spreads = plane.max(axis=(1, 2)).astype(np.float64) - plane.min(axis=(1, 2))
        spread = spreads[spreads > 0].min() if spreads.any() else 0
        least.append(float(f"{min(spread * 255 / (high - low), 255):.3g}"))
    return tuple(least)


def _some(samples: NDArray[Any]) -> NDArray[Any]:
    wanted = max(_SAMPLED_VALUES // samples[0].size, _LEAST_SAMPLED)
    return samples[:: max(1, len(samples) // wanted)]


def _exact_range(values: NDArray[Any], least: float, most: float, floats: bool) -> Limits | None:
    """The range that loses nothing, where the values were 8-bit pixels once."""
    for low, high in EIGHT_BIT_RANGES:
        if (floats or high > 1) and low <= least and most <= high:
            levels = (values - low) * (255 / (high - low))
            if (np.abs(levels - levels.round()) < 1e-3).all():
                return low, high
    return None


def _picture_range(lows: NDArray[Any], highs: NDArray[Any], whole: bool) -> Limits | None:
    """A range that pictures usually have, if every channel makes fair use of it."""
    bits = max(int(max(highs.max(), 0)).bit_length(), 8)  # as many as the camera has
    candidates = [(0, 1, 0.25), (0, 255, 0.25), (-1, 1, 0.9)]
    candidates += [(0, 2**bits - 1, 0.25)] * bool(whole and bits <= 16)
    for low, high, least_used in candidates:
        slack = 0 if whole else _OVERSHOOT * (high - low)
        used = (highs - lows)[highs > lows] / (high - low)
        if low - slack <= lows.min() and highs.max() <= high + slack and (used >= least_used).all():
            return low, high
    return None


def _fences(plane: NDArray[np.float64]) -> Limits:
    """The bounds of one channel's ordinary values.

    Values are wild if they lie beyond a wide gap, as a stuck pixel's or a code such as -9999 do, or
    far beyond what all but a few samples reach. A peak that a whole class has is neither.
    """
    ordered = np.sort(plane, axis=None)
    tail = int(_WILD_SHARE * len(ordered))
    bottom, top = ordered[tail], ordered[-1 - tail]
    low, high = -_end_of_tail(-ordered[tail::-1], -top), _end_of_tail(ordered[-1 - tail :], bottom)
    tame = np.where((plane < low) | (plane > high), ordered[len(ordered) // 2], plane)
    spared = max(1, int(_WILD_SHARE * len(plane))) if len(plane) > 8 else 0
    usual_low = np.sort(tame.min(axis=(1, 2)))[spared]
    usual_high = np.sort(tame.max(axis=(1, 2)))[-1 - spared]
    if not (span := usual_high - usual_low):
        return -np.inf, np.inf
    return usual_low - 1.5 * span, usual_high + 1.5 * span


def _end_of_tail(rising: NDArray[np.float64], other_end: float) -> float:
    """The last value before a gap that sets the rest apart."""
    distinct = np.unique(rising)
    spans, gaps = distinct[:-1] - other_end, np.diff(distinct)
    beyond = np.arange(len(gaps), 0, -1)
    apart = (spans > 0) & (gaps > spans * np.where(beyond <= 2, _GAP_TO_ONE_VALUE, _GAP))
    return float(distinct[apart.argmax()] if apart.any() else distinct[-1])


def _ordinary_limits(plane: NDArray[Any], fences: Limits) -> tuple[Limits, Limits]:
    """The extremes within the fences, and those of all values."""
    overall = extremes(plane)
    if fences[0] <= overall[0] and overall[1] <= fences[1]:
        return overall, overall
    parts = (plane[rows] for rows in batches(plane))
    inside = (part[(part >= fences[0]) & (part <= fences[1])] for part in parts)
    lows, highs = zip(*(extremes(part) for part in inside if part.size), strict=True)
    return (min(lows), max(highs)), overall


def _with_headroom(limits: Limits, overall: Limits) -> Limits:
    """Leaves a little room where values are clipped, so that they still stand out."""
    low, high = limits
    room = _HEADROOM * (high - low)
    return (max(low - room, overall[0]), min(high + room, overall[1])) if room else (low, low + 1)
