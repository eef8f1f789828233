"""Builds one small accelerator for each board that open tools serve, and simulates the result.

python -m benchmarks.boards [BOARD...]
"""

import argparse
import tempfile
from pathlib import Path

from benchmarks.device import cpu_seconds
from nearfab.core.board import board_names, load_board
from nearfab.core.settings.device import DeviceSettings
from nearfab.shell.bitstream import build_bitstream
from nearfab.sim.connect import open_device
from nearfab.stages.gates import mismatches
from nearfab.toolchain.families import family_of
from nearfab.toolchain.families.base import OpenFamily
from tests.hardware import cores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("boards", nargs="*", default=board_names())
    boards = map(load_board, parser.parse_args().boards)
    images, expected = cores.vectors(100)
    print("| Board | LUTs | Planned | Fmax | Clock | Baud | Simulated | Wrong | CPU s |")
    for board in boards:
        if board.hls_only or not isinstance(family := family_of(board), OpenFamily):
            continue
        level = "bitstream" if family.simulated_from else "rtl"
        with tempfile.TemporaryDirectory() as name:
            rtl, folder, began = Path(name, "rtl"), Path(name, "bitstream"), cpu_seconds()
            planned = cores.compile_for(board, rtl).luts + board.chip.reserved_luts
            built = build_bitstream(rtl, board, folder, DeviceSettings(router_tries=1))
            seconds = cpu_seconds() - began
            wrong = mismatches(open_device(folder, board, level=level).logits(images), expected)
        print(
            f"| {board.name} | {built.luts:,} | {planned:,} | {built.fmax_mhz:.1f} | "
            f"{built.clock_mhz:.1f} | {built.baud:,} | {level} | {wrong} | {seconds:.0f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
