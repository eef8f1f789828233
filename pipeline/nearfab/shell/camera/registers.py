"""What each sensor is told at start-up. docs/camera.md says what these were checked against.

The first write sets the frame's size. So a sensor that restarts at any later point, or misses the
start, sends frames of the wrong length, and is set up again.
"""

from dataclasses import dataclass

Write = tuple[int, int]


@dataclass(frozen=True)
class Script:
    address: int
    """On the I2C bus, in seven bits."""
    register_bytes: int
    reset: Write
    writes: tuple[Write, ...]

    def message(self, write: Write) -> bytes:
        register, value = write
        return bytes([self.address << 1, *register.to_bytes(self.register_bytes), value])


def _run(register: int, values: str) -> list[Write]:
    """Registers that follow one another."""
    return list(enumerate(bytes.fromhex(values), register))


def _ov7670(colour: bool) -> Script:
    # The window is in VGA's pixels, before it is halved. A line has 784.
    left, top = 174, 10
    right, bottom = (left + 640) % 784, top + 480
    clock = (0x11, 0x40)  # CLKRC: XCLK as it is.
    writes = [
        (0x0C, 0x04),  # COM3: downsample.
        (0x12, 0x04 * colour),  # COM7: RGB or YUV.
        clock,
        (0x6B, 0x0A),  # DBLV: no PLL.
        (0x8C, 0x00),  # Not RGB444,
        (0x40, 0xC0 | 0x10 * colour),  # COM15: but RGB565, and all values from 0 to 255.
        (0x3A, 0x04),  # TSLB: Y before U and V, and no automatic window.
        (0x15, 0x00),  # COM10: HREF, a high VSYNC pulse, and a PCLK that never stops.
        (0x3E, 0x19),  # COM14: PCLK is halved,
        *_run(0x70, "3A 35 11 F1"),  # and so are both sides of the picture.
        (0xA2, 0x02),  # The scaled PCLK's delay.
        (0x17, left >> 3),
        (0x18, right >> 3),
        (0x32, (right & 7) << 3 | left & 7),
        (0x19, top >> 2),
        (0x1A, bottom >> 2),
        (0x03, (bottom & 3) << 2 | top & 3),
        (0x1E, 0x07),  # MVFP: neither mirrored nor flipped.
        # Gamma.
        *_run(0x7A, "20 10 1E 35 5A 69 76 80 88 8F 96 A3 AF C4 D7 E8"),
        # Exposure and gain, while their automatic control is off.
        (0x13, 0xE0),
        (0x00, 0x00),
        (0x10, 0x00),
        (0x14, 0x38),
        *_run(0x24, "95 33 E3"),
        *_run(0x9F, "78 68 03"),
        *_run(0xA5, "05 D8 D8 F0 90 94 07"),
        # The analogue side. The data sheet calls these reserved, and drivers agree on them.
        *_run(0x0E, "61 4B"),
        (0x16, 0x02),
        *_run(0x21, "02 91"),
        (0x29, 0x07),
        (0x33, 0x0B),
        (0x35, 0x0B),
        *_run(0x37, "1D 71 2A"),
        (0x3C, 0x78),
        *_run(0x4D, "40 20"),
        *_run(0x8D, "4F 00 00 00 00"),
        *_run(0xB0, "84 0C 0E 82"),
        (0xB8, 0x0A),
        # White balance.
        *_run(0x43, "0A F0 34 58 28 3A"),
        *_run(0x59, "88 88 44 67 49 0E"),
        *_run(0x6C, "0A 55 11 9F"),
        # The colour matrix, and its signs.
        *_run(0x4F, "B3 B3 00 3D A7 E4" if colour else "80 80 00 22 5E 80"),
        (0x58, 0x9E),
        (0x3D, 0xC0),  # COM13: gamma and saturation control on.
        (0x41, 0x08),  # COM16: white balance gains on.
        (0x13, 0xE7),  # COM8: automatic gain, exposure and white balance on.
        clock,  # RGB565 looks poor unless this comes last.
    ]
    return Script(0x21, 1, (0x12, 0x80), tuple(writes))


def _hm01b0() -> Script:
    lines, line_clocks = 260, 376
    writes = [
        (0x3010, 0x01),  # The QVGA window,
        (0x0383, 0x01),  # with every column
        (0x0387, 0x01),  # and every row,
        (0x0390, 0x00),  # and no binning.
        *_run(0x0340, f"{lines:04x} {line_clocks:04x}"),
        (0x0101, 0x00),  # Neither mirrored nor flipped.
        (0x3011, 0x70),  # Pixels of eight bits,
        (0x3059, 0x02),  # on eight pins.
        (0x3067, 0x00),  # MCLK, not its own oscillator,
        (0x3060, 0x0B),  # undivided, with a PCLK that never stops.
        (0x3068, 0x20),  # Data are valid at PCLK's rise.
        (0x1012, 0x00),  # The sync pins do not come early.
        (0x3064, 0x00),  # No trigger.
        (0x3065, 0x04),
        # The analogue side, as Himax tunes it.
        *_run(0x3044, "0A 00"),
        (0x3047, 0x0A),
        *_run(0x3050, "C0 42 50 00 03 F7 F8 29 1F"),
        (0x0350, 0x7F),
        # Black level, and dead pixels.
        *_run(0x1000, "43 40 32 08"),
        *_run(0x1006, "01 08 01 A0 60 90 40"),
        # Automatic exposure. One that outlasts a frame less two lines would lower the rate.
        (0x2000, 0x05),
        *_run(0x2100, f"01 5F 0A 03 05 {lines - 2:04x} 02 03 03 00 80 40 20 00"),
        (0x0104, 0x01),  # Take all this over,
        (0x0100, 0x01),  # and send frames.
    ]
    return Script(0x24, 2, (0x0103, 0x01), tuple(writes))


def script_for(sensor: str, colour: bool) -> Script:
    return _ov7670(colour) if sensor == "ov7670" else _hm01b0()
