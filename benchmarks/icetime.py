"""Compares the clocks of small iCE40 designs with what IceStorm's icetime allows them.

python -m benchmarks.icetime [RUN_FOLDER...]
"""

import argparse
import tempfile
from collections.abc import Iterator
from pathlib import Path

from nearfab.core.board import Board, load_board
from nearfab.core.settings.device import DeviceSettings
from nearfab.shell.bitstream import build_bitstream
from nearfab.toolchain.routing import reported_mhz
from tests.hardware.cores import compile_for
from tests.hardware.icetime import icetime_mhz, write_slow_core


def cores(board: Board, scratch: Path) -> Iterator[tuple[str, Path]]:
    for bits in (16, 32, 64):
        yield f"a DSP into a {bits}-bit adder", write_slow_core(scratch / f"slow{bits}", bits)
    compile_for(board, scratch / "small")
    yield "a small network", scratch / "small"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="*", type=Path, help="route these runs' cores instead")
    runs, board = parser.parse_args().runs, load_board("icebreaker")
    print("| Design | Logic cells | nextpnr | nearfab | icetime | Clock | Passes |")
    with tempfile.TemporaryDirectory() as scratch:
        for name, rtl in [(str(run), run / "rtl") for run in runs] or cores(board, Path(scratch)):
            folder = Path(tempfile.mkdtemp(dir=scratch))
            built = build_bitstream(rtl, board, folder, DeviceSettings(router_tries=1))
            reported = reported_mhz((folder / "route-1.log").read_text())
            theirs = icetime_mhz(built.path)
            print(
                f"| {name} | {built.luts:,} | {reported:.2f} | {built.fmax_mhz:.2f} | {theirs:.2f} "
                f"| {built.clock_mhz:g} | {'yes' if built.clock_mhz <= theirs else 'no'} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
