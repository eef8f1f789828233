"""The range that an int8 model's file gives each of its tensors."""

from dataclasses import dataclass, replace

from nearfab.core.network import Format, Network

Ranges = dict[str, tuple[float, float]]
"""The lowest and the highest value of named maps."""


@dataclass(frozen=True, kw_only=True)
class Range(Format):
    """Carries a range through an importer, which moves a format with the values that it rounds."""

    ends: tuple[float, float]


def split_ranges(marked: Network) -> tuple[Network, Ranges]:
    """A network that was read with its ranges, as a float network and those ranges."""
    ranges = {
        layer.name: layer.output.ends for layer in marked.layers if isinstance(layer.output, Range)
    }
    return replace(marked, layers=tuple(replace(e, output=None) for e in marked.layers)), ranges
