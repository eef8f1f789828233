"""Loads a bitstream and its weights onto a board, through openFPGALoader.

A bundle carries this module, so it needs nothing but Python's own library.
"""

import json
import re
import shlex
import shutil
import subprocess
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal, Self

from nearfab.core.errors import BadInput, NearfabError

LOADER = "openFPGALoader"
ADVICE = "Install it: `apt install openfpgaloader`, or `brew install openfpgaloader`."
LOADER_FILE = "loader.json"
WEIGHTS_FILE = "weights.bin"
Target = Literal["ram", "flash"]

# On iCE40 and Gowin, and through DFU, openFPGALoader exits 0 after a failure, and only prints it.
_FAILURE = re.compile(r"\b(fail(s|ed)?|error|flash overflow)\b", re.I)
# A DFU bootloader that has the whole file may start it before the loader's last question.
_LEFT_EARLY = re.compile(r"Error: fail to get status -\d+\s+\w+")
_HEAD_BYTES = 4096


@dataclass(frozen=True)
class LoadPlan:
    """All that it takes to load one design's files."""

    board: str
    options: list[str]
    """Those that tell openFPGALoader the board and the cable."""
    bitstream: str
    ram: bool
    """Whether the FPGA can be loaded without writing its flash."""
    weights_offset: int | None = None
    """None for a design whose weights are in its bitstream."""
    bootloader_bytes: int = 0
    """Where the bitstream goes, if the flash starts with a bootloader."""
    plain_bitstream: str | None = None
    """A regular expression for the start of a flash, in hex, whose design is no bootloader."""
    note: str = ""
    format: int = 1

    def to_json(self) -> str:
        return json.dumps(asdict(self), indent=2) + "\n"

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            return cls(**json.loads(path.read_bytes()))
        except (OSError, ValueError, TypeError) as error:
            raise BadInput(f"Cannot read {path}: {error}") from None

    def load(self, folder: Path, target: Target | None = None) -> str:
        """The default target is RAM, where the board allows it. Returns what was done."""
        if target == "ram" and not self.ram:
            raise BadInput(f"{self.board} can be loaded only through its flash: use --to flash.")
        bitstream, weights = ((folder / name).absolute() for name in (self.bitstream, WEIGHTS_FILE))
        for needed in (bitstream, weights) if self.weights_offset else (bitstream,):
            if not needed.is_file():
                raise BadInput(f"{needed} is missing, so nothing was loaded.")
        if self.ram and target != "flash":
            return self._load_ram(bitstream, weights)
        return self._load_flash(bitstream, weights)

    def _load_ram(self, bitstream: Path, weights: Path) -> str:
        # Writing the flash clears the FPGA, so the weights go first.
        written = self._write_weights(weights, must_boot=False)
        self._check(self._run("--write-sram", bitstream))
        return f"Loaded {bitstream.name} into {self.board}'s RAM, until it loses power.{written}"

    def _load_flash(self, bitstream: Path, weights: Path) -> str:
        offset, place = self._bitstream_offset()
        if self.weights_offset and offset + bitstream.stat().st_size > self.weights_offset:
            raise BadInput(
                f"At {offset:#x}, {bitstream.name} would reach the weights. Raise "
                "flash.weights_offset in the board file, and build again."
            )
        # The FPGA restarts after each write. In this order it always has a bitstream to start, and
        # its last start finds the new weights. In between, it refuses the old ones.
        self._check(self._write(bitstream, offset))
        written = self._write_weights(weights, must_boot=True)
        return f"Wrote {bitstream.name} to {self.board}'s flash{place}.{written}"

    def _bitstream_offset(self) -> tuple[int, str]:
        """The start of the flash only if that is seen to hold no bootloader. Also, why."""
        if not self.bootloader_bytes:
            return 0, ""
        with tempfile.TemporaryDirectory() as folder:
            dump = Path(folder, "head.bin")
            # This fails after a good read too, if the flash holds nothing to start.
            self._run("--dump-flash", "--file-size", str(_HEAD_BYTES), dump)
            head = dump.read_bytes() if dump.exists() else b""
        behind = f" at {self.bootloader_bytes:#x}"
        if len(head) < _HEAD_BYTES:
            return self.bootloader_bytes, (
                f"{behind}, where only a bootloader starts it: the flash could not be read, so "
                "it may have one"
            )
        plain = self.plain_bitstream and re.search(self.plain_bitstream, head.hex())
        if plain or not head.strip(b"\xff"):
            return 0, ""
        return self.bootloader_bytes, f"{behind}, behind what looks like a bootloader"

    def _write_weights(self, weights: Path, must_boot: bool) -> str:
        if not self.weights_offset:
            return ""
        done = self._write(weights, self.weights_offset)
        before, restarted, _ = done.stdout.partition("Refresh:")
        if not must_boot and restarted and "Verifying write" in before:
            done.stdout, done.returncode = before, 0
        self._check(done)
        return f" Wrote {weights.name} to its flash at {self.weights_offset:#x}."

    def _write(self, file: Path, offset: int) -> subprocess.CompletedProcess[str]:
        place = ("--offset", f"{offset:#x}") if offset else ()
        return self._run("--verify", *place, "--write-flash", file)

    def _run(self, *arguments: str | Path) -> subprocess.CompletedProcess[str]:
        """The last argument is a file."""
        command = [LOADER, *self.options, *map(str, arguments)]
        if not shutil.which(LOADER):
            raise BadInput(
                f"{LOADER} is not installed. {ADVICE} The first command is: {shlex.join(command)}"
            )
        done = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
        # A folder's name must not be read as a complaint.
        done.stdout = done.stdout.replace(command[-1], Path(command[-1]).name)
        return done

    def _check(self, done: subprocess.CompletedProcess[str]) -> None:
        lines = [line for line in _LEFT_EARLY.sub("", done.stdout).splitlines() if line.strip()]
        failures = [at for at, line in enumerate(lines) if _FAILURE.search(line)]
        if failures or done.returncode:
            # A bare "Fail" follows the line that names the step.
            said = lines[max(failures[0] - 1, 0) :][:4] if failures else lines[-3:]
            file, complaint = Path(done.args[-1]).name, " ".join(map(str.strip, said))
            advice = f"Check that the board is plugged in, and run `nearfab doctor`. {self.note}"
            raise NearfabError(f"{LOADER} failed on {file}: {complaint} {advice}".rstrip())
