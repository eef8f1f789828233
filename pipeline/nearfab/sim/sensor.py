"""The sensor on a simulated board's header: hw/sim/sensor.h."""

import ctypes
from collections.abc import Iterable
from ctypes import c_bool, c_double, c_size_t, c_void_p
from dataclasses import dataclass
from enum import IntEnum
from itertools import count
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from nearfab.core.camera import View
from nearfab.core.preparation import Pixels


class FaultKind(IntEnum):
    NONE = 0
    LOST_BYTES = 1
    EXTRA_BYTES = 2
    LOST_LINES = 3
    EXTRA_LINES = 4
    """They come at the frame's end."""
    CUT = 5
    """VSYNC ends the frame, `count` bytes into the line."""
    RESTART = 6
    """The sensor loses its registers, `count` bytes into the line."""


@dataclass(frozen=True)
class Fault:
    kind: FaultKind = FaultKind.NONE
    line: int = 0
    count: int = 0


class SentFrame(NamedTuple):
    seconds: float
    """When its first line began."""
    scene: int
    """As `queue` returned it, or -1 for the dark before the first."""


def handed_over(function: Any, handle: c_void_p, kind: DTypeLike) -> NDArray[Any]:
    """See hand_over in hw/sim/board.h."""
    function.restype = c_size_t
    data = ctypes.create_string_buffer(function(handle, None))
    function(handle, data)
    return np.frombuffer(data.raw, kind)


class SimulatedSensor:
    """Each scene is sent in one frame, and the last in all that follow."""

    def __init__(self, library: ctypes.CDLL, handle: c_void_p, view: View, mhz: float) -> None:
        self._library, self._handle, self.view, self._mhz = library, handle, view, mhz
        self._numbers = count()
        self.plug()

    def plug(self, plugged: bool = True) -> None:
        """Either way, it loses its registers."""
        kind = c_bool(self.view.sensor.name == "ov7670")
        self._library.sensor_plug(self._handle, kind, c_bool(plugged), c_double(1000 / self._mhz))

    def set_drift(self, drift: float) -> None:
        """PCLK runs at `drift` times its due rate, as if from an oscillator of its own."""
        self._library.sensor_set_drift(self._handle, c_double(drift))

    def show(self, pictures: Iterable[Pixels], patient: bool = False) -> list[int]:
        """Replaces the scenes that wait. Pictures may have any size.

        With `patient`, each stays until a frame of it has gone into the core. That needs RTL.
        """
        self._library.sensor_clear(self._handle, c_bool(patient))
        return [self.queue(self.view.scene(np.atleast_3d(picture))) for picture in pictures]

    def queue(self, scene: Pixels, fault: Fault | None = None) -> int:
        """`scene` has the sensor's size. Returns its number."""
        fault, number = fault or Fault(), next(self._numbers)
        fields = np.array([*scene.shape, fault.kind, fault.line, fault.count, number], np.int32)
        self._library.sensor_queue(self._handle, scene.tobytes(), fields.tobytes())
        return number

    def sent(self) -> list[SentFrame]:
        """The frames that began since the last call."""
        frames = handed_over(self._library.sensor_sent, self._handle, "f8, i8")
        return [SentFrame(cycles / self._mhz / 1e6, scene) for cycles, scene in frames.tolist()]
