"""Shows pictures to a simulated board's sensor, and watches what its core makes of them."""

import bisect
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearfab.core import progress
from nearfab.core.board import Board
from nearfab.core.camera import BASE_MHZ
from nearfab.core.errors import BadInput, GateFailed
from nearfab.core.preparation import Pixels
from nearfab.sim.board import Answer, SimulatedBoard
from nearfab.sim.memories import Memories
from nearfab.sim.sensor import SentFrame

_RESET, _PIXEL, _LOGIT = range(3)
"""The kinds of event in hw/sim/link.cpp."""
_STEPS_PER_FRAME = 16
# Setting the sensor up takes 0.5 s at full speed, and 1.2 s at the slowest clock.
_PATIENCE_SECONDS = 1.5
_SLOWEST_LOAD_BITS_PER_CYCLE = 0.5


class Seen(NamedTuple):
    """One of the sensor's frames that the core answered."""

    sent: SentFrame
    frame: Pixels
    """As it went into the core."""
    logits: NDArray[np.float64]
    answer: Answer
    """As the pins had it."""


class Watcher:
    """Taps the core's ports of a board that is simulated from its Verilog."""

    def __init__(self, simulated: SimulatedBoard) -> None:
        self._simulated, self._info = simulated, simulated.info
        self.sent: list[SentFrame] = []
        self._pixels = self._logits = np.empty((0, 3), np.int64)
        self._unpaired: list[tuple[SentFrame, Pixels, NDArray[np.float64]]] = []
        self.answers: list[Answer] = []
        """Those on the pins that belong to no frame so far."""
        self._nominal_seconds = simulated.sensor.view.sensor.frame_cycles / BASE_MHZ / 1e6
        simulated.tap()
        simulated.answers()

    @property
    def frame_seconds(self) -> float:
        """The sensor's latest period."""
        if len(self.sent) < 2:
            return self._nominal_seconds
        return self.sent[-1].seconds - self.sent[-2].seconds

    def step(self) -> list[Seen]:
        """Lets a small part of a frame's time pass."""
        simulated = self._simulated
        simulated.wait(self._nominal_seconds / _STEPS_PER_FRAME)
        self.sent += simulated.sensor.sent()
        self.answers += simulated.answers()
        events = simulated.tap()
        for part in np.split(events, np.flatnonzero(events[:, 0] == _RESET)):
            if len(part) and part[0, 0] == _RESET:
                self._pixels = self._logits = part[:0]
            self._pixels = np.concatenate([self._pixels, part[part[:, 0] == _PIXEL]])
            self._logits = np.concatenate([self._logits, part[part[:, 0] == _LOGIT]])
            self._gather()
        count = min(len(self._unpaired), len(self.answers))
        return [Seen(*self._unpaired.pop(0), self.answers.pop(0)) for _ in range(count)]

    def _gather(self) -> None:
        info = self._info
        size, spare = math.prod(info.shape[:2]), 64 - 8 * info.logit_bytes
        while len(self._pixels) >= size and len(self._logits) >= info.classes:
            pixels, self._pixels = np.split(self._pixels, [size])
            logits, self._logits = np.split(self._logits, [info.classes])
            samples = pixels[:, 2].astype("<u4").view(np.uint8).reshape(*info.shape[:2], 4)
            values = np.ldexp(logits[:, 2] << spare >> spare, info.logit_exponent)
            began = pixels[0, 1] / info.clock_mhz / 1e6
            sent = self.sent[bisect.bisect(self.sent, began, key=lambda each: each.seconds) - 1]
            self._unpaired.append((sent, samples[..., : info.shape[2]], values))


@dataclass(frozen=True)
class Watched:
    """For each picture, in order."""

    frames: Pixels
    logits: NDArray[np.float64]
    answers: list[Answer]
    sensor_frames_per_second: float

    @property
    def frames_per_second(self) -> float:
        """Of answers at the pins. It takes two pictures to tell."""
        return (len(self.answers) - 1) / (self.answers[-1].seconds - self.answers[0].seconds)


def _patience(simulated: SimulatedBoard) -> float:
    """The longest that an answer can take, from power-on."""
    info, weights = simulated.info, simulated.memories.weights_bytes if simulated.memories else 0
    busy_cycles = 2 * info.latency_cycles + 8 * weights / _SLOWEST_LOAD_BITS_PER_CYCLE
    return _PATIENCE_SECONDS + busy_cycles / info.clock_mhz / 1e6


def first_answer(simulated: SimulatedBoard, picture: Pixels) -> Answer:
    """Of a board that has just been switched on, at any level of simulation."""
    simulated.sensor.show([picture])
    while not (answers := simulated.answers()):
        if simulated.now() > _patience(simulated):
            raise GateFailed(f"The simulated {simulated.info.camera}'s frames get no answer.")
        simulated.wait(simulated.poll_seconds)
    return answers[0]


def watch(simulated: SimulatedBoard, pictures: Sequence[Pixels]) -> Watched:
    """Each picture, of any size, stays before the sensor until the core has taken a frame of it."""
    watcher, info = Watcher(simulated), simulated.info
    numbers, heard = simulated.sensor.show(pictures, patient=True), simulated.now()
    found: dict[int, Seen] = {}
    with progress.task("Simulating the camera", len(numbers)) as advance:
        while len(found) < len(numbers):
            for seen in watcher.step():
                if seen.sent.scene in numbers and seen.sent.scene not in found:
                    found[seen.sent.scene], heard = seen, simulated.now()
                    advance()
            if simulated.now() > heard + _patience(simulated):
                raise GateFailed(
                    f"Of {len(numbers)} pictures before the simulated {info.camera}, "
                    f"{len(found)} got an answer, in {len(watcher.sent)} of its frames."
                )
    _, frames, logits, answers = zip(*(found[number] for number in numbers), strict=True)
    return Watched(np.stack(frames), np.stack(logits), list(answers), 1 / watcher.frame_seconds)


def through_camera(folder: Path, board: Board, pictures: Sequence[Pixels]) -> Watched:
    """`folder` is a run's bitstream folder. Pictures are height x width x channels, of any size."""
    simulated = SimulatedBoard.from_verilog(folder, Memories.for_design(folder, board))
    if not simulated.info.camera:
        raise BadInput("This design has no camera. Build it with --set device.camera=ov7670.")
    return watch(simulated, pictures)
