"""The protocol's constants and packets, for host and gateware alike (docs/protocol.md).

Deployment bundles carry this module, so it imports nothing outside the standard library.
"""

import binascii
import json
import math
import re
import struct
from dataclasses import asdict, dataclass
from enum import IntEnum
from pathlib import Path
from typing import Literal, Self

from nearfab.core.errors import BadInput

FORMAT = 1
DEVICE_FILE = "device.json"

# Four neighbours, so that gateware tests six bits; and far from the greys of flat backgrounds.
END = 0xD4
ESCAPE = 0xD5
CREDIT = 0xD6
RESET = 0xD7
ESCAPE_FLIP = 0x20
# On SPI both sides send a byte whenever either does, so each needs one that means nothing.
# The device escapes all eight values from its own up to RESET.
DEVICE_IDLE = 0xD0
HOST_IDLE = CREDIT

BITS_PER_BYTE = 10
CRC_START = 0xFFFF
FRAMING_BYTES = 4
NUMBER_BITS = 6
NUMBERS = 1 << NUMBER_BITS
DESIGN_BYTES = 8
TIMER_BYTES = 4
CREDITS_PER_BUFFER = 16
IDENTITY_BYTES = 4
STATUS_BYTES = DESIGN_BYTES + TIMER_BYTES
WEIGHTS_STATUS_BYTES = IDENTITY_BYTES + 1
"""What a design that loads its weights adds to its status: their identity, and their state."""
CAMERA_STATUS_BYTES = 24
"""The whole status of a design with a camera, whether or not it loads its weights."""
CAMERA_STATUS_START = STATUS_BYTES + WEIGHTS_STATUS_BYTES
ANSWER_COUNTS = 16
CLASS_BITS = 12
MOST_FIELDS = 8

# 0xFF has one falling edge, so a receiver that has lost the byte boundaries finds them again.
RESTART = bytes([0xFF, 0xFF, RESET])

_FASTEST_SPI_MHZ = 50
_RESERVED = re.compile(b"[%c-%c]" % (END, RESET))
_ESCAPED = re.compile(b"%c(.)" % ESCAPE, re.S)


def baud_step(baud: int, clock_mhz: float, step_bits: int) -> int:
    """The fraction of a bit that passes in a cycle."""
    return round(baud / (clock_mhz * 1e6) * 2**step_bits)


def spi_hz(clock_mhz: float) -> int:
    """The fastest SCK. At half the clock, a byte has 16 cycles to cross between the two."""
    return int(min(clock_mhz / 2, _FASTEST_SPI_MHZ) * 1e6)


class Kind(IntEnum):
    IMAGE = 0
    CAPTURE = 1
    IDENTIFY = 2
    BURST = 3


class Weights(IntEnum):
    """What a device made of the weights in its flash."""

    LOADING = 0
    READY = 1
    MISSING = 2
    FOREIGN = 3
    DAMAGED = 4
    BAD_COPY = 5


class Sensor(IntEnum):
    SETTING_UP = 0
    RUNNING = 1
    MISSING = 2


@dataclass(frozen=True)
class Packet:
    kind: int
    number: int
    payload: bytes = b""

    def encode(self) -> bytes:
        body = bytes([self.kind << NUMBER_BITS | self.number]) + self.payload
        body += binascii.crc_hqx(body, CRC_START).to_bytes(2, "big")
        escaped = _RESERVED.sub(lambda byte: bytes([ESCAPE, byte[0][0] ^ ESCAPE_FLIP]), body)
        return escaped + bytes([END])

    @classmethod
    def decode(cls, wire: bytes) -> Self | None:
        """From the bytes before an END. None if they are damaged."""
        body = _ESCAPED.sub(lambda pair: bytes([pair[1][0] ^ ESCAPE_FLIP]), wire)
        if len(body) < FRAMING_BYTES - 1 or binascii.crc_hqx(body, CRC_START):
            return None
        return cls(body[0] >> NUMBER_BITS, body[0] % NUMBERS, body[1:-2])


@dataclass(frozen=True)
class CameraStatus:
    sensor: Sensor
    dropped: int
    """Frames that came while the core was busy. It wraps at 65,536."""
    broken: int
    """Frames of the wrong length, or not taken as fast as they came. It wraps at 256."""
    count: int | None
    """Answers so far, modulo 16. None if one came while this was being read."""
    label: int
    sure: bool
    whole: bool
    """Whether the frame that was captured had the right length."""


@dataclass(frozen=True)
class Status:
    """Only a design that has weights or a camera has their parts."""

    payload: bytes

    @property
    def design(self) -> str:
        return self.payload[:DESIGN_BYTES].hex()

    @property
    def cycles(self) -> int:
        return int.from_bytes(self.payload[DESIGN_BYTES:STATUS_BYTES], "little")

    @property
    def weights(self) -> str:
        return self.payload[STATUS_BYTES : STATUS_BYTES + IDENTITY_BYTES].hex()

    @property
    def weights_state(self) -> int:
        return self.payload[STATUS_BYTES + IDENTITY_BYTES]

    @property
    def camera(self) -> CameraStatus:
        flags, answer, dropped, broken, sensor = struct.unpack(
            "<BHHBB", self.payload[CAMERA_STATUS_START:]
        )
        (count_after, label), count = divmod(answer, 1 << CLASS_BITS), flags % ANSWER_COUNTS
        sure, whole = bool(flags & 0x10), bool(flags & 0x20)
        settled = count if count == count_after else None
        return CameraStatus(Sensor(sensor), dropped, broken, settled, label, sure, whole)


@dataclass(frozen=True, kw_only=True)
class DeviceInfo:
    """All that a host must know about a bitstream. It is kept beside it, as device.json."""

    format: int = FORMAT
    design: str
    """The hash that the device must identify itself by, in hexadecimal."""
    board: str
    baud: int
    clock_mhz: float
    buffer_bytes: int
    shape: tuple[int, int, int]
    sample_bytes: int
    classes: int
    logit_bytes: int
    logit_exponent: int
    latency_cycles: int = 0
    """Lengthens the driver's timeout for a slow core. 0 is unknown."""
    weights: str | None = None
    """The identity of weights.bin, in hexadecimal. None if the weights are in the bitstream."""
    host: Literal["uart", "spi"] = "uart"
    camera: str | None = None
    camera_fit: str | None = None
    """How the sensor's picture is brought to the network's shape."""
    camera_fields: int | None = None
    """How many frames it takes to bring one picture over the link, some of its rows from each."""

    @property
    def spi_hz(self) -> int:
        return spi_hz(self.clock_mhz)

    @property
    def bytes_per_second(self) -> float:
        return self.spi_hz / 8 if self.host == "spi" else self.baud / BITS_PER_BYTE

    @property
    def status_bytes(self) -> int:
        if self.camera:
            return CAMERA_STATUS_BYTES
        return STATUS_BYTES + WEIGHTS_STATUS_BYTES * bool(self.weights)

    @property
    def image_bytes(self) -> int:
        return math.prod(self.shape) * self.sample_bytes

    @property
    def credit_bytes(self) -> int:
        return self.buffer_bytes // CREDITS_PER_BUFFER

    @property
    def window_bytes(self) -> int:
        """How far a host may send ahead of what the device has taken from its buffer."""
        return self.buffer_bytes - self.credit_bytes

    @property
    def link_frames_per_second(self) -> float:
        """The most that the wire can carry, in its busier direction."""
        packet = max(self.image_bytes, self.classes * self.logit_bytes) + FRAMING_BYTES
        return self.bytes_per_second / packet

    def save(self, path: Path) -> None:
        # The driver of 0.2.0 refuses a key that it does not know.
        values = {key: value for key, value in asdict(self).items() if value is not None}
        if self.host == "uart":
            del values["host"]
        path.write_text(json.dumps(values, indent=2) + "\n")

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            values = json.loads(path.read_bytes())
            if values["format"] != FORMAT:
                raise ValueError(f"its format is {values['format']}, not {FORMAT}")
            return cls(**values | {"shape": tuple(values["shape"])})
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise BadInput(f"Cannot read {path}: {error}") from None
