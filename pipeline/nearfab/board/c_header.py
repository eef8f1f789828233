"""nearfab_design.h: one design's constants, for the C driver and for the program that uses it."""

import math
import textwrap
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from nearfab.board.protocol import DeviceInfo
from nearfab.core.certainty import Certainty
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


def c_header(
    info: DeviceInfo, classes: Sequence[str], preparation: Preparation, certainty: Certainty
) -> str:
    height, width, channels = info.shape
    constants = {"BAUD": info.baud, "HEIGHT": height, "WIDTH": width, "CHANNELS": channels}
    constants |= {"CLASSES": info.classes, "LOGIT_EXPONENT": info.logit_exponent}
    constants |= {"SPI_HZ": info.spi_hz * (info.host == "spi"), "CAMERA": int(bool(info.camera))}
    constants["LATENCY_MS"] = math.ceil(info.latency_cycles / info.clock_mhz / 1e3)
    design = [_bytes(info.design), info.image_bytes, info.buffer_bytes]
    design += [info.classes, info.logit_bytes]
    design += [int(bool(info.weights)), _bytes(info.weights or "00"), int(bool(info.camera))]
    margin, *limits = certainty.in_integers(
        info.logit_exponent, 8 * info.logit_bytes, height * width
    )
    rule = [channels, f"{margin}ULL", *(_int64(limit) for limit in limits)]
    rule.append(2.0**info.logit_exponent / certainty.temperature)
    lows, highs = (map(float, ends) for ends in zip(*preparation.channel_ranges, strict=True))
    return "\n".join(
        [
            "/* The constants of one design, for nearfab.h. */",
            "#pragma once",
            '#include "nearfab.h"',
            *(f"#define NEARFAB_{name} ({value}L)" for name, value in constants.items()),
            f"static const nearfab_design NEARFAB_DESIGN = {_braced(design)};",
            f"static const nearfab_rule NEARFAB_RULE = {_braced(rule)};",
            "static const char *const NEARFAB_CLASS_NAMES[] = {",
            *(f"    {_c_string(name)}," for name in classes),
            "};",
            "/* For each channel, the values that are pixels 0 and 255. */",
            f"static const double NEARFAB_CHANNEL_LOW[] = {_braced(lows)};",
            f"static const double NEARFAB_CHANNEL_HIGH[] = {_braced(highs)};",
            _PIXEL,
        ]
    )


def c_example(image: NDArray[np.uint8], logits: NDArray[np.float64], info: DeviceInfo) -> str:
    """nearfab_example.h: one test vector."""
    integers = (_int64(int(math.ldexp(logit, -info.logit_exponent))) for logit in logits)
    return "\n".join(
        [
            "/* A test image, and the logits that the board must give for it. */",
            "#pragma once",
            "#include <stdint.h>",
            "static const uint8_t NEARFAB_EXAMPLE_IMAGE[] = {",
            *textwrap.wrap(", ".join(map(str, image.ravel().tolist())), 96),
            "};",
            f"static const int64_t NEARFAB_EXAMPLE_LOGITS[] = {_braced(integers)};\n",
        ]
    )


def _int64(value: int) -> str:
    """The lowest has no literal."""
    return "INT64_MIN" if value == -(2**63) else f"{value}LL"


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
