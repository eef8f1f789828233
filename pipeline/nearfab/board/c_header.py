"""nearfab_design.h: one design's constants, for the C driver and for the program that uses it."""

from collections.abc import Iterable, Sequence

from nearfab.board.protocol import DeviceInfo
from nearfab.core.preparation import Preparation

_PIXEL = """\
/* The pixel for a value in the training data's own units. Ties round to even, as in training. */
static inline uint8_t nearfab_pixel(double value, int channel) {
    double low = NEARFAB_CHANNEL_LOW[channel], high = NEARFAB_CHANNEL_HIGH[channel];
    double scaled = (value - low) * (255 / (high - low));
    if (!(scaled > 0)) return 0;
    if (scaled >= 255) return 255;
    uint8_t whole = (uint8_t)scaled;
    double rest = scaled - whole;
    return (uint8_t)(whole + (rest > 0.5 || (rest == 0.5 && whole % 2)));
}
"""


def c_header(info: DeviceInfo, classes: Sequence[str], preparation: Preparation) -> str:
    height, width, channels = info.shape
    constants = {"BAUD": info.baud, "HEIGHT": height, "WIDTH": width, "CHANNELS": channels}
    constants |= {"CLASSES": info.classes, "LOGIT_EXPONENT": info.logit_exponent}
    design = [_bytes(info.design), info.image_bytes, info.buffer_bytes]
    design += [info.classes, info.logit_bytes]
    design += [int(bool(info.weights)), _bytes(info.weights or "00")]
    lows, highs = (map(float, ends) for ends in zip(*preparation.channel_ranges, strict=True))
    return "\n".join(
        [
            "/* The constants of one design, for nearfab.h. */",
            "#pragma once",
            '#include "nearfab.h"',
            *(f"#define NEARFAB_{name} ({value}L)" for name, value in constants.items()),
            f"static const nearfab_design NEARFAB_DESIGN = {_braced(design)};",
            "static const char *const NEARFAB_CLASS_NAMES[] = {",
            *(f"    {_c_string(name)}," for name in classes),
            "};",
            "/* For each channel, the values that are pixels 0 and 255. */",
            f"static const double NEARFAB_CHANNEL_LOW[] = {_braced(lows)};",
            f"static const double NEARFAB_CHANNEL_HIGH[] = {_braced(highs)};",
            _PIXEL,
        ]
    )


def _braced(values: Iterable[object]) -> str:
    return f"{{{', '.join(map(str, values))}}}"


def _bytes(digits: str) -> str:
    return _braced(f"{byte:#04x}" for byte in bytes.fromhex(digits))


def _c_string(text: str) -> str:
    """UTF-8, with all but plain characters in octal: that rules out trigraphs and comments too."""
    plain = (
        chr(byte) if bytes([byte]).isalnum() or byte in b" _-." else f"\\{byte:03o}"
        for byte in text.encode(errors="surrogateescape")
    )
    return f'"{"".join(plain)}"'
