"""The one cost model. The estimator, the quantizer and the compiler all ask it."""

import math

from nearfab.accelerator.plan import Plan
from nearfab.accelerator.streaming import search as streaming
from nearfab.core.chip import Chip
from nearfab.core.network import Conv, Network
from nearfab.core.settings.firmware import FirmwareSettings
from nearfab.toolchain.families import fabric_of


def find_plan(network: Network, chip: Chip, goal: FirmwareSettings | None = None) -> Plan:
    """The fastest plan that fits, or the smallest that reaches the goal's frame rate."""
    return streaming.find_plan(network, chip, goal)


def most_weight_bits(chip: Chip) -> int:
    """A bound far beyond any plan, for a first cut: all memory and all logic full of weights."""
    return chip.brams * math.prod(fabric_of(chip).bram_shapes[0]) + 4 * chip.luts


def most_macs_per_second(chip: Chip) -> float:
    """A bound far beyond any plan, for a first cut: 16 LUTs for a multiplier."""
    return (2 * chip.dsps + chip.luts / 16) * chip.clock_mhz * 1e6


def wants_narrow_weights(chip: Chip) -> bool:
    """Weights share a wide DSP only if they keep off their most negative value."""
    return not fabric_of(chip).dual_multiplier


def trend(network: Network, conv: Conv, weight_bits: int, value_bits: int) -> tuple[float, float]:
    """How a conv's logic and memory grow with its widths, on arbitrary scales.

    Plans move in jumps. This is smooth, so it can order changes for `find_plan` to judge.
    """
    # A multiplier in logic takes its weight two bits at a time.
    rows = 0.75 * math.ceil(weight_bits / 2) + 0.25 * weight_bits / 2
    _, columns, channels = network.shapes[conv.inputs[0]]
    buffered = conv.window.kernel[0] * columns * channels
    return (
        network.layer_macs(conv) * rows * (2 * value_bits + 5),
        conv.weights.size * weight_bits + buffered * value_bits,
    )
