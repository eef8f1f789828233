"""How an image file or an array becomes the raw pixels that a network takes.

Loading, `predict` and the deployment bundle all use this module, so it needs only NumPy and Pillow.
"""

import json
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from nearfab.core.errors import BadInput

Pixels = NDArray[np.uint8]
Shape = tuple[int, int, int]
Ranges = tuple[tuple[float, float], ...]

FORMAT = 2
"""Format 1 lacks `peak` and `least_spread`, whose defaults say that nothing is known."""
MAX_FILE_PIXELS = 120_000_000
# Naming the decoders keeps Pillow from handing a file to another program, as it does with EPS.
DECODERS = ("JPEG", "PNG", "BMP", "PPM", "GIF", "TIFF", "WEBP")
DEEP_MODES = ("I", "I;16", "I;16L", "I;16B", "F")
PICTURE_RANGES = ((0, 1), (-1, 1), *((0, 2**bits - 1) for bits in range(8, 17)))
_FILTER = Image.Resampling.BILINEAR
# One faint picture is a dark frame. This many, with no other among them, are in other units.
_MANY_FAINT = 16


@dataclass(frozen=True)
class Preparation:
    shape: Shape
    """Height, width and channels of the result."""
    fit: Literal["stretch", "crop", "pad"] = "stretch"
    ranges: Ranges = ()
    """The values that become 0 and 255: one pair, or one a channel. None for 8-bit data."""
    planar: bool = False
    """Whether a flat row holds one channel after another, rather than pixel after pixel."""
    stored_shape: Shape | None = None
    """The shape that the training arrays had, which tells how to read a flat row."""
    clip: bool = False
    """Whether the user chose `ranges`, so that many values outside them are no mistake."""
    peak: int = 255
    """The highest pixel in training, where that is far below 255."""
    least_spread: tuple[float, ...] = ()
    """For each channel, the grey levels that the quietest training sample spans."""

    @property
    def is_picture(self) -> bool:
        """Whether the values are brightnesses, rather than a signal or other measurements."""
        usual = all(limits in PICTURE_RANGES for limits in self.ranges)
        return self.shape[0] > 1 and (usual or self.clip)

    @property
    def channel_ranges(self) -> Ranges:
        """For each channel of the result, the data's own values at pixels 0 and 255.

        A pixel is round((value - low) * 255 / (high - low)), clipped to 0-255.
        """
        ranges, channels = self.ranges or ((0, 255),), self.shape[2]
        if len(ranges) == channels:
            return ranges
        low, high = np.mean(ranges, axis=0).tolist()  # one pair, or colour that is made grey
        return ((low, high),) * channels

    def to_values(self) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Each channel's scale and offset: the data's own value is scale * pixel + offset."""
        low, high = np.array(self.channel_ranges, np.float64).T
        return (high - low) / 255, low

    def file(self, path: Path | str) -> Pixels:
        """One image file, or one sample in a .npy file, as height x width x channels."""
        with naming(path):
            if str(path).lower().endswith(".npy"):
                return self.sample(np.lib.format.open_memmap(path, mode="r"))
            with open_image(path) as image:
                return with_channels(self.decode(self.drafted(image)), self.shape[2])

    def sample(self, sample: ArrayLike | Image.Image) -> Pixels:
        """One array or Pillow image, as height x width x channels."""
        if isinstance(sample, Image.Image):
            return with_channels(self.decode(ImageOps.exif_transpose(sample)), self.shape[2])
        batch = self.as_batch(np.asarray(sample))
        if len(batch) != 1:
            raise BadInput(f"a {describe(batch.shape)} array is {len(batch)} samples, not one")
        return self.arrays(batch)[0]

    def drafted(self, image: Image.Image) -> Image.Image:
        """A file that was just opened, upright. A JPEG is decoded at a reduced scale."""
        image.draft(None, (2 * max(self.shape[:2]),) * 2)
        ImageOps.exif_transpose(image, in_place=True)
        return image

    def decode(self, image: Image.Image) -> Pixels:
        """An upright image at the final size, still grey or colour as it was."""
        self._require_resizable((image.height, image.width))
        if image.mode in DEEP_MODES:
            own = self.ranges or image.mode == "F"
            scaling = self if own else replace(self, ranges=((0, 65535),))
            image = Image.fromarray(scaling._scaled(np.asarray(image)[None, ..., None])[0, ..., 0])
        elif self.peak < 255:
            self._scaled(np.atleast_3d(np.asarray(eight_bit(image)))[None])
        return np.atleast_3d(np.array(self._resized(eight_bit(image))))

    def as_batch(self, array: NDArray[Any]) -> NDArray[Any]:
        """The array, with a batch axis added if it is a single sample."""
        height, width, channels = self.stored_shape or self.shape
        layouts = [
            (height, width, channels),
            (channels, height, width),
            (height * width * channels,),
        ]
        known = [_sizes(layout) for layout in layouts]
        if array.ndim > 3 or (array.ndim > 1 and _sizes(array.shape[1:]) in known):
            single = False
        elif array.ndim < 2 or _sizes(array.shape) in known:
            single = True
        elif height == 1:
            single = array.ndim == 2 and channels in array.shape
        elif array.ndim == 2:
            single = max(array.shape) <= 4 * min(array.shape)  # else rows of the wrong length
        else:
            single = array.shape[2] in (1, 3, 4, channels) or array.shape[0] == channels > 1
        return array[None] if single else array

    def arrays(self, samples: NDArray[Any], tolerated: float = 0) -> Pixels:
        """A batch in any usual layout and number type. Each sample is prepared as if alone.

        `tolerated` is the share of the samples that may seem to be in other units.
        """
        samples = oriented(samples, self.stored_shape or self.shape, self.planar)
        self._require_resizable(samples.shape[1:])
        pixels = self._scaled(samples, tolerated)
        if pixels.shape[3] == 4 and self.shape[2] in (1, 3):
            pixels = np.stack([np.asarray(_on_background(Image.fromarray(p))) for p in pixels])
        if pixels.shape[1:3] != self.shape[:2]:
            resized = np.empty((len(pixels), *self.shape[:2], pixels.shape[3]), np.uint8)
            for index, channel in np.ndindex(len(pixels), pixels.shape[3]):
                plane = Image.fromarray(pixels[index, :, :, channel])
                resized[index, :, :, channel] = np.asarray(self._resized(plane))
            pixels = resized
        return with_channels(pixels, self.shape[2])

    def levels(self, values: NDArray[Any]) -> NDArray[np.float64]:
        """A batch in grey levels, neither rounded nor clipped. 8-bit values are levels already."""
        if values.dtype == np.uint8:
            return values.astype(np.float64)
        if not self.ranges:
            return values * np.where(_are_fractions(values), 255.0, 1.0)[:, None, None, None]
        if len(self.ranges) not in (1, values.shape[3]):
            raise BadInput(
                f"there are {values.shape[3]} channels, but training had {len(self.ranges)}"
            )
        low, high = np.array(self.ranges, np.float64).T
        return (values - low) * (255 / (high - low))

    def save(self, path: Path) -> None:
        path.write_text(json.dumps({"format": FORMAT, **asdict(self)}) + "\n")

    @classmethod
    def load(cls, path: Path) -> Self:
        with naming(path):
            fields = json.loads(path.read_text())
            if fields.pop("format") > FORMAT:
                raise BadInput("a newer nearfab wrote it; upgrade nearfab")
            return cls.from_json(fields)

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        return cls(**{name: _tuples(value) for name, value in fields.items()})

    def _require_resizable(self, shape: tuple[int, ...]) -> None:
        """Pictures may have any size. Stretching a signal or a spectrogram changes its meaning."""
        height, width, _ = self.stored_shape or self.shape
        if (shape[0] == 1) != (self.shape[0] == 1):
            raise BadInput(f"{describe(shape)} cannot be resized to {describe(self.shape)}")
        if self.is_picture or shape[:2] == self.shape[:2] or shape[0] * width == shape[1] * height:
            return
        if height == 1:
            raise BadInput(
                f"the signal has {shape[1]:,} steps, but training had {width:,}; "
                "cut it into windows of that length"
            )
        if self.stored_shape:
            raise BadInput(
                f"the sample is {describe(shape[:2])}, but training had {height}x{width}"
            )

    def _scaled(self, values: NDArray[Any], tolerated: float = 0) -> Pixels:
        """Clipping suits a spike, but not data in other units, which is refused."""
        checked = tolerated < 1 and not self.clip
        if values.dtype == np.uint8 and not (checked and (self.peak < 64 or self.ranges)):
            return values
        extremes(values)
        pixels = np.empty(values.shape, np.uint8)
        foreign, faint = np.zeros((2, len(values)), bool)
        for rows in batches(values):
            levels = self.levels(values[rows])
            pixels[rows] = levels.round().clip(0, 255)
            if checked:
                faint[rows] = self._is_faint(levels)
                foreign[rows] = self._is_too_large(values[rows], levels)
        if not self.is_picture or (len(values) >= _MANY_FAINT and faint.all()):
            foreign |= faint
        elif faint.any():
            foreign[faint] |= self._was_normalised(values[faint])
        if foreign.mean() > tolerated:
            raise self._in_other_units(values, int(foreign.argmax()))
        return pixels

    def _is_too_large(self, values: NDArray[Any], levels: NDArray[np.float64]) -> NDArray[np.bool_]:
        """Whether much of a channel is far outside. Zeros, the same in any unit, do not count."""
        far = (levels < -128) | (levels > min(384, 4 * max(self.peak, 1)))
        share = 1 / 16 if self.is_picture else 1 / 4  # a sensor drops out for many steps at a time
        allowed = np.maximum(share * np.count_nonzero(values, axis=(1, 2)), min(2, far[0].size / 4))
        return (far.sum(axis=(1, 2)) > allowed).any(axis=1)

    def _is_faint(self, levels: NDArray[np.float64]) -> NDArray[np.bool_]:
        """Whether a channel varies, but far less than in any training sample."""
        if len(self.least_spread) != levels.shape[3]:
            return np.zeros(len(levels), bool)
        spread = np.ptp(levels, axis=(1, 2))
        return ((spread > 0) & (4 * spread < self.least_spread)).any(axis=1)

    def _was_normalised(self, values: NDArray[Any]) -> NDArray[np.bool_]:
        """Whether faint pictures are fractions of a full scale, rather than dark frames."""
        flat = values.reshape(len(values), -1).astype(np.float64)
        high = self.channel_ranges[0][1]
        divided = flat.max(axis=1) == 1
        for scale in 255, high, high * self.peak / 255:
            divided |= is_whole(flat * scale).all(axis=1)
        return divided & (high > 1) & (np.abs(flat).max(axis=1) <= 1) & ~is_whole(flat).all(axis=1)

    def _in_other_units(self, values: NDArray[Any], at: int) -> BadInput:
        ranges = self.ranges or ((0, 255),)
        found = [extremes(part) for part in np.array_split(values[at], len(ranges), axis=2)]
        usual = [(low, low + (high - low) * self.peak / 255) for low, high in ranges]
        spans = [", ".join(f"{a:.4g} to {b:.4g}" for a, b in each[:8]) for each in (found, usual)]
        which = f"sample {at}" if len(values) > 1 else "it"
        return BadInput(
            f"{which} seems to be in other units: its values run from {spans[0]}, and the training "
            f"data's from {spans[1]}; scale it as the training data is"
        )

    def _resized(self, image: Image.Image) -> Image.Image:
        size = self.shape[1], self.shape[0]
        if self.fit == "crop":
            return ImageOps.fit(image, size, _FILTER)
        if self.fit == "pad":
            return ImageOps.pad(image, size, _FILTER)
        return image.resize(size, _FILTER)


@contextmanager
def naming(path: Path | str) -> Iterator[None]:
    """Turns whatever a decoder raises about a damaged file into one sentence that names it."""
    try:
        yield
    except UnidentifiedImageError:
        raise BadInput(f"Cannot read {path}: it is damaged, or is not an image.") from None
    except Exception as error:
        reason = getattr(error, "strerror", None) or str(error) or repr(error)
        raise BadInput(f"Cannot read {path}: {reason.splitlines()[0].rstrip('.:')}.") from None


def open_image(file: Path | str) -> Image.Image:
    """Reads the header alone, and refuses an image that is too large to decode."""
    with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
        image = Image.open(file, formats=DECODERS)
    if image.width * image.height > MAX_FILE_PIXELS:
        image.close()
        raise BadInput(f"{image.width}x{image.height} is over the {MAX_FILE_PIXELS:,} pixel limit")
    return image


def describe(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape))


def oriented(samples: NDArray[Any], hint: Shape | None, planar: bool = False) -> NDArray[Any]:
    """A view as samples x height x width x channels. `hint` settles the layout where it fits."""
    if not 2 <= samples.ndim <= 4 or samples.dtype.kind not in "buif" or not samples.size:
        raise BadInput(f"a {describe(samples.shape)} array of {samples.dtype} is not images")
    sizes = _sizes(samples.shape[1:])
    if hint:
        height, width, channels = hint
        flat = sizes == [height * width * channels]
        if (flat and not planar) or sizes == _sizes(hint):
            return samples.reshape(-1, *hint)
        if flat or sizes == _sizes((channels, height, width)):
            return samples.reshape(-1, channels, height, width).transpose(0, 2, 3, 1)
    if len(sizes) == 3:
        return samples.transpose(0, 2, 3, 1) if sizes[0] < min(sizes[1:]) else samples
    if len(sizes) < 2:
        return samples.reshape(len(samples), 1, -1, 1)
    planes = samples.reshape(-1, *sizes)
    short, long = sorted(sizes)
    # A few long rows are the channels of a signal, unless a last axis of 1 says "grey".
    if samples.shape[3:] != (1,) and short <= 16 and long >= 4 * short:
        return (planes if sizes[1] == short else planes.transpose(0, 2, 1))[:, None]
    return planes[..., None]


def batches(samples: NDArray[Any]) -> Iterator[slice]:
    """Runs of samples that stay in the processor's cache as floats."""
    step = max(1, 2**16 // samples[0].size)
    return (slice(start, start + step) for start in range(0, len(samples), step))


def is_whole(values: NDArray[Any]) -> NDArray[np.bool_]:
    """As far as 32-bit floats that were scaled can be."""
    return np.abs(values - values.round()) <= 2e-6 * np.maximum(np.abs(values), 64)


def eight_bit(image: Image.Image) -> Image.Image:
    """Grey or RGB, for an image of at most 8 bits a channel."""
    if image.has_transparency_data:
        return _on_background(image.convert("RGBA"))
    mode = "L" if image.mode in ("1", "L") else "RGB"
    return image if image.mode == mode else image.convert(mode)


def extremes(values: NDArray[Any]) -> tuple[float, float]:
    least, most = float(values.min()), float(values.max())
    if not np.isfinite([least, most]).all():
        raise BadInput("some values are missing (NaN) or infinite")
    return least, most


def with_channels(pixels: Pixels, channels: int) -> Pixels:
    found = pixels.shape[-1]
    if found == channels:
        return pixels
    if (found, channels) == (1, 3):
        return pixels.repeat(3, axis=-1)
    if (found, channels) != (3, 1):
        raise BadInput(f"there are {found} channels where {channels} are needed")
    strip = Image.fromarray(pixels.reshape(-1, pixels.shape[-2], 3))
    return np.asarray(strip.convert("L")).reshape(*pixels.shape[:-1], 1)


def _on_background(image: Image.Image) -> Image.Image:
    """RGBA over white, as a viewer shows it; over black if nothing would show on white."""
    for colour in "white", "black":
        flat = Image.new("RGB", image.size, colour)
        flat.paste(image, mask=image)
        if np.asarray(flat).min() < 224:
            break
    return flat


def _are_fractions(values: NDArray[Any]) -> NDArray[np.bool_]:
    """Which samples are 8-bit pictures as floats from 0 to 1, which filters may overshoot."""
    if values.dtype.kind not in "fb":
        return np.zeros(len(values), bool)
    flat = values.reshape(len(values), -1)
    most = flat.max(axis=1).astype(np.float64)
    return (most <= 1) | ((most < 16) & (most % 1 > 0) & ((flat > 1.5).mean(axis=1) <= 0.05))


def _sizes(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size > 1]


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value
