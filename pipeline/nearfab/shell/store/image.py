"""weights.bin: a shared engine's program, as it lies in the flash (docs/memories.md).

Its fields come in the order in which the store needs them, because the store keeps none of them.
Every field and part is a whole number of units.
"""

import hashlib
import zlib

from nearfab.core.ports import FRAMING_BYTES, CorePorts

UNIT_BYTES = 4
VERSION = 1
MAGIC = b"NFW" + bytes([VERSION])
HEADER_BYTES = 16

CRC_POLYNOMIAL = 0x04C11DB7
CRC_START = 0xFFFFFFFF

_MIRRORED = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))


def weights_image(
    engine: bytes, ports: CorePorts, resident: bytes, streamed: bytes, table: bytes = b""
) -> bytes:
    """`engine` is the design's hash. A design with a camera has a `table` for its answers."""
    parts = b"".join(_unit(len(part) // UNIT_BYTES - 1) + part for part in (streamed, resident))
    # Two programs may differ only in what their logits mean.
    program = hashlib.sha256(b"%d %d " % (ports.classes, ports.logit_exponent) + parts).digest()
    size = FRAMING_BYTES + len(streamed) + len(resident) + len(table)
    body = MAGIC + engine + _unit(size) + parts + program[:UNIT_BYTES] + table
    return body + checksum(body)


def identity(image: bytes) -> bytes:
    """What a device reports once it has checked `image`."""
    return image[-UNIT_BYTES:]


def checksum(data: bytes) -> bytes:
    """CRC-32/MPEG-2, which takes the bits in the flash's order. zlib's is its mirror image."""
    mirrored = zlib.crc32(data.translate(_MIRRORED)) ^ CRC_START
    return mirrored.to_bytes(UNIT_BYTES, "little").translate(_MIRRORED)


def _unit(number: int) -> bytes:
    return number.to_bytes(UNIT_BYTES, "little", signed=True)
