"""Bytes to and from a board: over a serial port, or over SPI.

Deployment bundles carry this module, so it needs nothing but pyserial. A pipe that breaks raises
OSError.
"""

import contextlib
import ctypes
import os
import struct
import time
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

import serial

from nearfab.board import protocol
from nearfab.core.errors import BadInput

# From linux/spi/spidev.h, with the ioctl numbers of x86, ARM and RISC-V.
SPI_IOC_MESSAGE_1 = 0x40206B00
SPI_IOC_WR_MODE = 0x40016B01
SPI_IOC_TRANSFER = struct.Struct("=QQIIHB5x")
"""The buffer to send, the one to fill, their length, the rate, a delay, and the bits in a word."""
SPIDEV_BUFFER_BYTES = 4096
_POLL = bytes([protocol.HOST_IDLE]) * 256


class Pipe(Protocol):
    def write(self, data: bytes) -> None: ...

    def read(self) -> bytes:
        """Whatever has arrived, after a brief wait at most."""

    def now(self) -> float:
        """Seconds, on the clock that the board lives by."""

    def close(self) -> None: ...


class SerialPipe:
    def __init__(self, port: str, baud: int, write_timeout: float) -> None:
        try:
            self._port = serial.Serial(
                None, baud, timeout=0.02, write_timeout=write_timeout, exclusive=True
            )
            # Some boards wire these two to the FPGA, or to the reset of a chip beside it.
            self._port.dtr = self._port.rts = False
            self._port.port = port
            self._port.open()
        except (OSError, ValueError) as error:
            raise BadInput(f"Cannot open {port} at {baud} baud: {error}") from None
        # FTDI bridges otherwise sit on a short reply for 16 ms. Only Linux has this call.
        with contextlib.suppress(ValueError, AttributeError, NotImplementedError):
            self._port.set_low_latency_mode(True)

    def write(self, data: bytes) -> None:
        self._port.write(data)

    def read(self) -> bytes:
        return self._port.read(max(1, self._port.in_waiting))

    def now(self) -> float:
        return time.monotonic()

    def close(self) -> None:
        self._port.close()


class SpiPipe:
    """`transfer` selects the board, exchanges the bytes, and deselects it."""

    def __init__(
        self,
        transfer: Callable[[bytes], bytes],
        now: Callable[[], float] = time.monotonic,
        close: Callable[[], None] = lambda: None,
    ) -> None:
        self._transfer, self._now, self._close = transfer, now, close
        self._received = bytearray()

    def write(self, data: bytes) -> None:
        for start in range(0, len(data), SPIDEV_BUFFER_BYTES):
            received = self._transfer(data[start : start + SPIDEV_BUFFER_BYTES])
            self._received += received.replace(bytes([protocol.DEVICE_IDLE]), b"")

    def read(self) -> bytes:
        if not self._received:
            self.write(_POLL)
        received, self._received = self._received, bytearray()
        return bytes(received)

    def now(self) -> float:
        return self._now()

    def close(self) -> None:
        self._close()


class Spidev:
    """One of Linux's /dev/spidevB.C, in mode 0."""

    def __init__(self, path: str, hz: int) -> None:
        import fcntl  # Windows has none, and needs the rest of this module.

        self._ioctl, self._hz = fcntl.ioctl, hz
        with contextlib.ExitStack() as undo:
            try:
                self._file = os.open(path, os.O_RDWR)
                undo.callback(os.close, self._file)
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                self._ioctl(self._file, SPI_IOC_WR_MODE, bytes(1))
            except OSError as error:
                raise BadInput(f"Cannot open {path} as an SPI device: {error}") from None
            self.close = undo.pop_all().close

    def transfer(self, data: bytes) -> bytes:
        buffer = ctypes.create_string_buffer(data, len(data))
        # The kernel copies it out before it copies the answer in.
        address = ctypes.addressof(buffer)
        request = SPI_IOC_TRANSFER.pack(address, address, len(data), self._hz, 0, 8)
        self._ioctl(self._file, SPI_IOC_MESSAGE_1, request)
        return buffer.raw


def is_spi(port: str) -> bool:
    return "spidev" in Path(port).name


def open_spi(port: str, fastest_hz: int) -> tuple[SpiPipe, int]:
    """`port` is a path, with @MHZ after it for a slower clock. Also gives the rate."""
    path, has_rate, mhz = port.partition("@")
    try:
        hz = round(float(mhz) * 1e6) if has_rate else fastest_hz
    except (ValueError, OverflowError):
        hz = 0
    if not 0 < hz <= fastest_hz:
        raise BadInput(f"After the @ in {port} comes a rate in MHz, up to {fastest_hz / 1e6:g}.")
    device = Spidev(path, hz)
    return SpiPipe(device.transfer, close=device.close), hz
