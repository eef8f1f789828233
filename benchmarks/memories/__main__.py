"""The flash and SDRAM controllers against models that other people wrote, in Icarus Verilog.

pip install --no-deps cocotbext-qspi litedram litex migen
python -m benchmarks.memories
"""

import importlib.metadata
import re
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from nearfab.board.protocol import Weights
from nearfab.core.board import load_board
from nearfab.core.files import HW
from nearfab.core.ports import LINK_VERILOG
from nearfab.shell.design import write_design
from nearfab.toolchain.loader import WEIGHTS_FILE
from tests.hardware.reading_core import FROM_FLASH, FROM_SDRAM, ReadingCore

HERE = Path(__file__).parent
_FLASH_BYTES = 2**16
_MOST_SECONDS = 600


@dataclass(frozen=True)
class Delays:
    """Nanoseconds from a clock edge to a pin, and from a pin to its register: docs/memories.md."""

    output: float
    sck: float
    input: float
    sdram_clock: float = 0


@dataclass(frozen=True)
class Case:
    core: ReadingCore
    mhz: float
    corner: str
    delays: Delays
    must_pass: bool = True


_ICE40 = {"slow": Delays(3.8, 3.8, 4.1), "fast": Delays(1, 1, 0.1)}
_ECP5 = {"slow": Delays(4.2, 13, 1.9, 0.3), "fast": Delays(2.4, 2.4, 0.5, -2.1)}
# It fills a row in each of the SDRAM's banks, and goes on to the next row.
_LARGE = replace(FROM_SDRAM, resident_words=50, streamed_words=700)
CASES = [
    *(Case(FROM_FLASH, mhz, *corner) for mhz in (16, 50) for corner in _ICE40.items()),
    *(Case(_LARGE, mhz, *corner) for mhz in (36, 125) for corner in _ECP5.items()),
    Case(FROM_FLASH, 75, "slow", _ICE40["slow"], must_pass=False),
    *(Case(_LARGE, mhz, "slow", _ECP5["slow"], must_pass=False) for mhz in (33, 160)),
]

Models = Callable[[Case, Path], list[Path]]
"""Gives the Verilog files that define flash_model and sdram_model. It may write in the folder."""


def packaged_models(case: Case, folder: Path) -> list[Path]:
    package = importlib.metadata.distribution("cocotbext-qspi")
    flash = package.locate_file("cocotbext/qspi/verilog/qspi_flash.v")
    files = [HERE / "models.v", Path(str(flash))]
    if case.core.program.streamed_from == "sdram":
        files.append(folder / "litedram.v")
        files[-1].write_text(_litedram(case.mhz))
    return files


def _litedram(mhz: float) -> str:
    from litedram.modules import MT48LC16M16
    from litedram.phy.model import SDRAM_VERBOSE_DBG, SDRAMPHYModel, get_sdram_phy_settings
    from litex.build.generic_platform import GenericPlatform
    from litex.gen.fhdl.verilog import convert
    from migen import ClockDomain

    class Part(MT48LC16M16):
        # Fewer rows take less memory to simulate.
        nrows = 2048

    settings = get_sdram_phy_settings("SDR", 16, mhz * 1e6)
    settings.read_latency = 3
    # Only beyond its debug level does it check each interval between refreshes.
    model = SDRAMPHYModel(
        Part(mhz * 1e6, "1:1"), settings, clk_freq=mhz * 1e6, verbosity=SDRAM_VERBOSE_DBG + 1
    )
    names = ["cs_n", "ras_n", "cas_n", "we_n", "bank", "address"]
    names += ["wrdata", "wrdata_mask", "rddata", "rddata_valid"]
    pins = {name: getattr(model.dfi.p0, name) for name in names}
    for name, pin in pins.items():
        pin.name_override = name
    model.clock_domains.cd_sys = clock = ClockDomain("sys")
    ports = {*pins.values(), clock.clk, clock.rst}
    # Its usual style of combinational blocks never settles in an event-driven simulator.
    return str(convert(model, ports, "litedram", GenericPlatform("", []), regular_comb=False))


def simulate(case: Case, folder: Path, models: Models) -> str:
    core, board = case.core, load_board(case.core.board)
    design = write_design(core.write(folder), board, folder)
    assert design.store is not None
    weights = (folder / WEIGHTS_FILE).read_bytes()
    (folder / "weights.hex").write_text(weights.hex("\n") + "\n")
    for name, part in zip(("resident", "streamed"), core.parts(), strict=True):
        (folder / f"{name}.hex").write_text("".join(f"{w.tobytes()[::-1].hex()}\n" for w in part))
    macros = {
        "PERIOD": 1000 / case.mhz,
        "MOST_CYCLES": 500_000,
        "ENGINE": int.from_bytes(design.spec.design[:4], "little"),
        "WORD_BITS": 8 * core.program.word_bytes,
        "RESIDENT_WORDS": core.resident_words,
        "STREAMED_WORDS": core.streamed_words,
        "FLASH_BYTES": _FLASH_BYTES,
        "FULL_RATE": int(design.store.cells.cycles_per_flash_clock == 1),
        **{f"{name.upper()}_DELAY": delay for name, delay in vars(case.delays).items()},
        **({"SDRAM": 1} if design.store.sdram else {}),
    }
    sources = [HERE / "bench.v", LINK_VERILOG, HW / "sim/spram.v", *models(case, folder)]
    options = [f"-D{name}={value}" for name, value in macros.items()]
    build = ["iverilog", "-g2005", "-s", "bench", "-o", "bench", *options, *map(str, sources)]
    subprocess.run(build, cwd=folder, check=True)
    return subprocess.check_output(["vvp", "bench"], cwd=folder, text=True, timeout=_MOST_SECONDS)


def main(models: Models = packaged_models) -> None:
    print("| Board | MHz | Delays | Verdict | Words | Wrong | Models' complaints | As expected |")
    print("|---|--:|---|---|--:|--:|---|---|")
    surprises = 0
    for case in CASES:
        with tempfile.TemporaryDirectory() as scratch:
            output = simulate(case, Path(scratch), models)
        verdict, sessions, words, wrong = re.findall(r"^result (.*)", output, re.M)[0].split()
        state = Weights(int(verdict)).name.lower() if verdict.isdigit() else "unknown"
        # LiteDRAM's sum over 64 ms has the wrong sign, and objects to refreshes that come early.
        # Its check of each interval is stricter, and counts.
        complaints = Counter(re.findall(r"(\S+) violation(?! \(64ms)", output))
        passed = (state, sessions, wrong) == ("ready", "2", "0") and not complaints
        surprises += passed != case.must_pass
        listed = ", ".join(f"{what} ({count})" for what, count in complaints.items()) or "none"
        row = (case.core.board, case.mhz, case.corner, state, words, wrong, listed)
        print("|", " | ".join(map(str, row)), "|", "yes" if passed == case.must_pass else "NO", "|")
    sys.exit(bool(surprises))


if __name__ == "__main__":
    main()
