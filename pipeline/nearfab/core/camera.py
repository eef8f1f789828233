"""What a camera makes of a scene: the sensors' modes, and the scaler's integer reference.

The scaler averages. Each pixel of the network's input has a bin of whole sensor pixels, and those
in the middle of a bin count twice, as many as bring its weights to a power of two. That is close
to the tent filter that training images are resized with, and it needs no multiplier or divider.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from nearfab.core.chip import Chip
from nearfab.core.errors import BadInput
from nearfab.core.preparation import Pixels, Shape, describe, with_channels

Fit = Literal["stretch", "crop", "pad"]

_RESIZE: dict[Fit, Callable[..., Image.Image]] = {
    "stretch": Image.Image.resize,
    "crop": ImageOps.fit,
    "pad": ImageOps.pad,
}
BASE_MHZ = 48
"""At this clock, or a multiple of it, both sensors run at their full rate."""


def speed_of(chip: Chip) -> int:
    """The multiple of BASE_MHZ that a design with a camera runs at, at most."""
    return max(round(chip.clock_mhz / BASE_MHZ), 1)


@dataclass(frozen=True)
class Sensor:
    """In the mode that nearfab sets up. Cycles are those of a clock of BASE_MHZ."""

    name: str
    rows: int
    columns: int
    has_colour: bool
    bytes_per_pixel: int
    xclk_cycles: int
    least_xclk_mhz: float
    line_cycles: int
    frame_lines: int
    """With the blank ones."""
    vsync_between_frames: int
    """The level of that pin."""

    @property
    def frame_cycles(self) -> int:
        return self.line_cycles * self.frame_lines

    def core_rate_for(self, answers_per_second: float) -> float:
        """What a core must manage alone. It may start only once a frame is in, and must be done
        before the next one that is to be answered begins."""
        frames = int(BASE_MHZ * 1e6 / self.frame_cycles / answers_per_second)
        if not frames:
            return answers_per_second
        return BASE_MHZ * 1e6 / (frames * self.frame_cycles - self.rows * self.line_cycles)


SENSORS = {
    sensor.name: sensor
    for sensor in (
        # A line of QVGA takes two of VGA, each 784 pixels of two clocks.
        Sensor("ov7670", 240, 320, True, 2, 2, 10, 2 * 784 * 2 * 2, 510 // 2, 1),
        Sensor("hm01b0", 244, 324, False, 1, 8, 3, 376 * 8, 260, 0),
    )
}


@dataclass(frozen=True)
class Axis:
    """How a sensor's rows, or its columns, become the network's."""

    length: int
    """The sensor's."""
    size: int
    """The network's."""
    seen: int
    """How many of the sensor's are in the picture. They lie in the middle."""
    padding: int = 0
    """How many of the network's are black. Each takes the time of one of the sensor's."""

    @property
    def before(self) -> int:
        """The padding that comes first, as Pillow divides it."""
        return round(self.padding / 2)

    @property
    def start(self) -> int:
        return (self.length - self.seen - self.padding) // 2 + self.before

    @property
    def shift(self) -> int:
        """The weights of a bin add up to two to this power."""
        return (-(-self.seen // (self.size - self.padding)) - 1).bit_length()

    @cached_property
    def ends(self) -> NDArray[np.int64]:
        """For each bin, one past its last pixel."""
        bins, before = self.size - self.padding, self.before
        inner = (2 * self.seen * np.arange(1, bins + 1) + bins) // (2 * bins)
        after = self.seen + np.arange(1, self.padding - before + 1)
        return self.start + np.concatenate([np.arange(1 - before, 1), inner, after])

    @cached_property
    def weights(self) -> NDArray[np.int64]:
        """0, 1 or 2 for each of the sensor's pixels."""
        weights, begin = np.zeros(self.length, np.int64), self.start
        for end in self.ends[self.before :][: self.size - self.padding]:
            count = end - begin
            doubles = 2**self.shift - count
            weights[begin:end] = 1
            weights[begin + (count - doubles) // 2 :][:doubles] = 2
            begin = end
        return weights

    def sums(self, values: NDArray[Any]) -> NDArray[np.int32]:
        """Of each bin, along the first axis."""
        weighted = (values.T * self.weights.astype(np.int32)).T[: self.ends[-1]]
        return np.add.reduceat(weighted, [0, *self.ends[:-1]], axis=0)

    @property
    def extent(self) -> int:
        """The network's whole side, padding included, in the sensor's pixels."""
        return round(self.seen * self.size / (self.size - self.padding))

    @property
    def margins(self) -> tuple[slice, tuple[int, int]]:
        """The part of `extent` that the sensor sees, and how many more it has on either side."""
        skipped = min(round(self.before * self.extent / self.size), self.extent - self.seen)
        unseen = (self.start, self.length - self.start - self.seen)
        return slice(skipped, skipped + self.seen), unseen


@dataclass(frozen=True)
class View:
    """A sensor's frames, brought to a network's shape as `data.fit` does with training images."""

    sensor: Sensor
    shape: Shape
    fit: Fit = "crop"

    def __post_init__(self) -> None:
        (height, width, channels), sensor = self.shape, self.sensor
        if channels not in (1, 3) or min(height, width) < 2:
            raise BadInput(
                f"device.camera is for grey or colour pictures, not for {describe(self.shape)}."
            )
        if height > sensor.rows or width > sensor.columns:
            raise BadInput(
                f"The {sensor.name} gives {sensor.rows}x{sensor.columns} pixels, and the network "
                f"takes {height}x{width}. Lower data.size."
            )

    @property
    def channels(self) -> int:
        """Those that the sensor sends. Grey is repeated for a network that takes colour."""
        return self.shape[2] if self.sensor.has_colour else 1

    @property
    def scan_cycles(self) -> int:
        """How long the pixels of one frame take to arrive."""
        rows = self.axes[0]
        return (rows.seen + rows.padding) * self.sensor.line_cycles

    @cached_property
    def axes(self) -> tuple[Axis, Axis]:
        lengths, sizes = (self.sensor.rows, self.sensor.columns), self.shape[:2]
        sides = list(zip(lengths, sizes, strict=True))
        seen, paddings = list(lengths), [0, 0]
        if self.fit == "pad":
            widest = max(length / size for length, size in sides)
            paddings = [size - max(round(length / widest), 1) for length, size in sides]
        if self.fit != "stretch":
            inner = [size - padding for size, padding in zip(sizes, paddings, strict=True)]
            ratio = min((lengths[at] - paddings[at]) / inner[at] for at in (0, 1))
            seen = [round(ratio * size) for size in inner]
        rows, columns = (Axis(*sides[at], seen[at], paddings[at]) for at in (0, 1))
        return rows, columns

    def scene(self, picture: Pixels) -> Pixels:
        """What the sensor has before it when `picture`, of any size, fills the network's view."""
        rows, columns = self.axes
        image = Image.fromarray(picture[..., 0] if picture.shape[2] == 1 else picture)
        # The sharpest filter, since a small picture stands for a scene with detail of its own.
        whole = _RESIZE[self.fit](image, (columns.extent, rows.extent), Image.Resampling.LANCZOS)
        (down, above_below), (across, beside) = rows.margins, columns.margins
        seen = with_channels(np.atleast_3d(np.asarray(whole))[down, across], self.channels)
        return np.pad(seen, (above_below, beside, (0, 0)), "edge")

    def scaled(self, scene: Pixels) -> Pixels:
        """What the gateware gives the core, to the bit."""
        if self.channels == 3:
            # RGB565, with each value's top bits repeated below it.
            bits = np.array([5, 6, 5], np.uint8)
            scene = scene >> 8 - bits << 8 - bits | scene >> bits
        rows, columns = self.axes
        sums = columns.sums(rows.sums(scene).swapaxes(0, 1)).swapaxes(0, 1)
        shift = rows.shift + columns.shift
        means = (sums + (1 << shift >> 1) >> shift).astype(np.uint8)
        return with_channels(means, self.shape[2])

    def through(self, pictures: Iterable[Pixels]) -> Pixels:
        return np.stack([self.scaled(self.scene(picture)) for picture in pictures])
