"""A fast path for JPEGs that need no turning or resizing.

Pillow spends far longer on a small JPEG's header and on copies than libjpeg-turbo does on decoding.
"""

import os

import simplejpeg

from nearfab.core.preparation import Pixels

_COLOUR_SPACES = {b"\1": "GRAY", b"\3": "RGB"}
_HARMLESS_SEGMENTS = (b"\xff\xe0", b"\xff\xdb", b"\xff\xfe")  # JFIF, quantization, comment
_BASELINE_FRAME, _EXIF = b"\xff\xc0", b"\xff\xe1"


def decode_plain(path: str, height: int, width: int) -> tuple[Pixels, bytes] | None:
    """The pixels and bytes of a baseline JPEG of this size; None for any other or damaged file."""
    try:
        file = os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0))
        try:
            content = os.read(file, most := 4096 + 4 * height * width)
        finally:
            os.close(file)
        at = 2
        while content[at : at + 2] in _HARMLESS_SEGMENTS:
            at += 2 + int.from_bytes(content[at + 2 : at + 4])
        frame = content[at : at + 10]
        sized = int.from_bytes(frame[5:9]) == height << 16 | width
        if frame[:2] != _BASELINE_FRAME or not sized or len(content) == most or _EXIF in content:
            return None
        return simplejpeg.decode_jpeg(content, _COLOUR_SPACES[frame[9:]]), content
    except (OSError, ValueError, KeyError):
        return None
