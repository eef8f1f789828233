"""A small real accelerator, with DSPs and a narrow table of weights in block RAM."""

import subprocess
from functools import cache

from nearfab.accelerator.planner import find_plan
from nearfab.core import reference
from nearfab.core.settings.firmware import FirmwareSettings
from nearfab.sim.test_bench import write_test_bench
from tests.strategies import random_images, random_network


@cache
def network():
    return random_network(7, blocks=2)


def vectors(count=8):
    images = random_images(network().input_shape, count)
    return images, reference.logits(network(), images)


def compile_for(board, folder):
    plan = find_plan(network(), board.chip, FirmwareSettings(max_multipliers=10))
    plan.write(folder)
    write_test_bench(folder, *vectors())
    return plan


def flip_weight_bit(bitstream, scratch):
    """Clears one bit of a table in block RAM, and leaves the bitstream's checksum valid."""
    text = scratch / "flipped.asc"
    subprocess.run(["iceunpack", bitstream, text], check=True)
    lines = text.read_text().splitlines()
    rows = [at + 1 for at, line in enumerate(lines) if line.startswith(".ram_data")]
    row = max(rows, key=lambda at: int(lines[at], 16).bit_count())
    word = int(lines[row], 16)
    lines[row] = f"{word & word - 1:064x}"
    assert word
    text.write_text("\n".join(lines) + "\n")
    subprocess.run(["icepack", text, bitstream], check=True)
