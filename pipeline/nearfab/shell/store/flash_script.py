"""What the flash controller says to the flash: a ROM with one line for each period of SCK.

A block RAM holds it, so waking the flash and telling its makers apart costs almost no logic.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum

from amaranth.lib import data

from nearfab.shell.store.image import HEADER_BYTES

READ_LATENCY = 3
"""Lines from a pulse of SCK to the data that its falling edge brings."""
WINBOND, ISSI = 0xEF, 0x9D
BUSY_BIT, ISSI_QE_BIT = 0, 6
_WINBOND_QE_BIT = 1

_WRITE_STATUS, _READ_STATUS, _WRITE_ENABLE = 0x01, 0x05, 0x06
_WRITE_STATUS_2, _READ_STATUS_2, _VOLATILE_WRITE_ENABLE = 0x31, 0x35, 0x50
_READ_ID, _WAKE, _QUAD_READ = 0x9F, 0xAB, 0xEB
_DUMMY_CLOCKS = 4
# /CS must stay high for 50 ns after a write, and a line lasts 20 ns or more.
_DESELECTED_LINES = 3
# In single-line mode IO2 and IO3 are /WP and /HOLD.
_UNPROTECTED = 0b1100

# Flags above the nibble in a line's `value`.
ECHO_BIT = 4
"""IO0 also carries the top bit of the byte that was last received."""
AGAIN_BIT = 5
"""IO0 is also high on every read but the first."""


class Test(Enum):
    """If it holds, the script jumps to the next line's `value`, after one more line."""

    NEVER = 0
    WAKING = 1
    BUSY = 2
    NOT_WINBOND = 3
    NOT_ISSI = 4
    ISSI_IS_QUAD = 5
    PARKED = 6
    STREAMING = 7


LINE = data.StructLayout(
    {"value": 8, "select": 1, "drive": 1, "drive_io1": 1, "shift": 1, "test": Test}
)
LINES = 256


def flash_script(offset: int) -> list[data.Const]:
    """The first read starts at `offset`, and every later one just past the header."""
    script = _Script()
    # A continuous read, quad or dual, ends when its mode bits are all ones.
    script.send(0xFF)
    script.send(0xFF, 0xFF)
    script.send(_WAKE)
    script.stay(Test.WAKING)
    script.await_idle()

    script.ask(_READ_ID)
    # Winbond's QE bit has a volatile copy, which never wears. (To an ISSI part, 35h means QPI.)
    with script.unless(Test.NOT_WINBOND):
        script.ask(_READ_STATUS_2)
        script.send(_VOLATILE_WRITE_ENABLE)
        script.write_back(_WRITE_STATUS_2, _WINBOND_QE_BIT)
    # ISSI's is not volatile, so it is written only if it is clear: once in the part's life.
    # Writing back has filled the received byte with ones, so a Winbond part fails this test.
    with script.unless(Test.NOT_ISSI):
        script.ask(_READ_STATUS)
        with script.unless(Test.ISSI_IS_QUAD):
            script.send(_WRITE_ENABLE)
            script.write_back(_WRITE_STATUS, ISSI_QE_BIT)
            script.await_idle()

    parked = script.stay(Test.PARKED)
    script.start_quad_read(offset)
    script.stay(Test.STREAMING, select=1)
    script.jump(Test.PARKED, parked)
    return script.lines()


class _Script:
    def __init__(self) -> None:
        self._lines: dict[int, dict[str, int | Test]] = defaultdict(dict)
        self._next = 0
        self._idle(1)

    def lines(self) -> list[data.Const]:
        assert self._next <= LINES
        return [LINE.const(self._lines[at]) for at in range(self._next)]

    def send(self, *values: int) -> None:
        for byte in values:
            self._byte(byte)
        self._idle(_DESELECTED_LINES)

    def ask(self, command: int) -> None:
        """Receives one byte, on IO1."""
        self._byte(command)
        for bit in range(8):
            self._lines[self._next - 1 + READ_LATENCY + bit]["shift"] = 1
        self.send(0)

    def write_back(self, command: int, bit: int) -> None:
        """Sends the received byte with one bit set. Those that protect blocks must not change."""
        self._byte(command)
        self._byte(1 << bit, echo=True)
        self._idle(_DESELECTED_LINES)

    def await_idle(self) -> None:
        start = self._next
        self.ask(_READ_STATUS)
        self.jump(Test.BUSY, start)

    def start_quad_read(self, offset: int) -> None:
        self._byte(_QUAD_READ)
        for place in range(20, -4, -4):
            again = (HEADER_BYTES >> place & 0xF == 1) << AGAIN_BIT
            self._add(value=offset >> place & 0xF | again, select=1, drive=1, drive_io1=1)
        # These mode bits ask for no continuous read, which would keep the FPGA from booting.
        for _ in range(2):
            self._add(value=0xF, select=1, drive=1, drive_io1=1)
        # The falling edge of the last dummy clock already brings data.
        for _ in range(_DUMMY_CLOCKS - 1):
            self._add(select=1)

    def stay(self, test: Test, select: int = 0) -> int:
        """Repeats a line while `test` holds, and returns its number."""
        start = self._next
        for _ in range(3):
            self._add(value=start, test=test, select=select)
        self._add(value=start)
        self._idle(1 - select)
        return start

    def jump(self, test: Test, target: int) -> None:
        self._add(test=test)
        self._add(value=target)
        self._idle(1)

    @contextmanager
    def unless(self, test: Test) -> Iterator[None]:
        target_line = self._next + 1
        self.jump(test, 0)
        yield
        self._lines[target_line]["value"] = self._next

    def _byte(self, byte: int, echo: bool = False) -> None:
        for bit in reversed(range(8)):
            value = _UNPROTECTED | byte >> bit & 1 | echo << ECHO_BIT
            self._add(value=value, select=1, drive=1, **({"shift": 1} if echo else {}))

    def _idle(self, count: int) -> None:
        self._next += count

    def _add(self, **fields: int | Test) -> None:
        self._lines[self._next] |= fields
        self._next += 1
