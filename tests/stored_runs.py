"""A run that nearfab 0.2.0 took from synthetic images to a tested iCEBreaker bitstream.

It is as that version left it, but for hls4ml's own headers, which are left out of hls/ and of its
record. Never remake it.
"""

import shutil
from pathlib import Path

STORED = Path(__file__).parent / "runner" / "stored"


def unpack_0_2_0(folder):
    """Returns the run folder. Its source, data.npz, lies beside it."""
    shutil.unpack_archive(STORED / "0.2.0.tar.xz", folder, filter="data")
    return folder / "run"
