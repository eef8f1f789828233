"""Where the images are, how they are prepared and how they are split."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, PositiveInt, field_validator

from nearfab.core.settings.section import Section

SAMPLE = "mnist-sample"
DOWNLOADS = ("mnist", "fashion-mnist", "cifar10", "cifar100")
NAMES = (SAMPLE, *DOWNLOADS)

Share = Annotated[float, Field(gt=0, le=0.5)]


class DataSettings(Section):
    source: str = Field(SAMPLE, min_length=1)
    """A file, a folder, or one of mnist-sample, mnist, fashion-mnist, cifar10 and cifar100."""
    test: Path | None = None
    """Test images, in any form that the source may have. They replace the source's own."""
    validation: Path | None = None
    """Validation images, in any form that the source may have. They replace the source's own."""
    test_share: Share | None = None
    """The share held out for testing when there are no test images. Default: 0.2, to 10,000."""
    validation_share: Share | None = None
    """The share of the training images held out for validation. Default: 0.1-0.15, to 5,000."""
    size: tuple[PositiveInt, PositiveInt] | None = None
    """[height, width] to resize to. Default: unchanged up to 64x64, else as the classes need."""
    channels: Literal[1, 3] | None = None
    """1 for grey or 3 for colour. Default: colour if any training image has some."""
    fit: Literal["stretch", "crop", "pad"] = "stretch"
    """How an image of other proportions is brought to the size."""
    value_range: tuple[float, float] | None = None
    """[low, high]: the values that become 0 and 255, in data that is not 8-bit already."""
    stored_shape: tuple[PositiveInt, PositiveInt, PositiveInt] | None = None
    """[height, width, channels] of one row of an array or table, where that is not evident."""
    label_column: str | int | None = None
    """A table's label column, by name or by position (0 is the first, -1 the last)."""
    group_column: str | int | None = None
    """A table's column, or an .npz's array, whose equal values stay on one side of a split."""
    classes: tuple[str, ...] | None = None
    """Class names in the order of the logits. Labels that are numbers index this list."""

    @field_validator("source", mode="before")
    @classmethod
    def _path_as_text(cls, source: Any) -> Any:
        return str(source.absolute()) if isinstance(source, Path) else source

    @field_validator("value_range")
    @classmethod
    def _rising(cls, limits: tuple[float, float] | None) -> tuple[float, float] | None:
        if limits and limits[0] >= limits[1]:
            raise ValueError("the low value must come first")
        return limits

    @field_validator("classes")
    @classmethod
    def _distinct(cls, names: tuple[str, ...] | None) -> tuple[str, ...] | None:
        if names and len(set(names)) < len(names):
            raise ValueError("each name may appear only once")
        return names
