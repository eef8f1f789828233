"""Seeded faults of a sensor, on a simulated board. Tests and benchmarks both run them."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from nearfab.core.camera import BASE_MHZ
from nearfab.sim.camera import Watcher
from nearfab.sim.sensor import Fault, FaultKind

IN_FRAME = ("LOST_BYTES", "EXTRA_BYTES", "LOST_LINES", "EXTRA_LINES", "CUT")
# After these the sensor must be set up again, which takes as long as 20 to 40 frames.
OUTAGES = ("RESTART", "UNPLUGGED", "FPGA_RESET")
PATIENCE_SECONDS = 2
# Times the due rate: close to where frames are refused as too fast.
FASTEST = {"ov7670": 1.15, "hm01b0": 1.75}


@dataclass
class Tally:
    faults: Counter = field(default_factory=Counter)
    answers: int = 0
    answers_to_broken_frames: int = 0
    wrong_answers: int = 0
    next_frames_missed: int = 0
    slowest_recovery_seconds: float = 0

    @property
    def failures(self):
        return self.answers_to_broken_frames + self.wrong_answers + self.next_frames_missed


class Campaign:
    """Each fault strikes a frame of noise, and a good frame of other noise follows it."""

    def __init__(self, board, logits_of, seed):
        self.board, self.sensor, self.logits_of = board, board.sensor, logits_of
        self.random, self.tally = np.random.default_rng(seed), Tally()
        self.watcher, self.good, self.answered = Watcher(board), {}, set()
        self.await_answer(self.queue())

    def queue(self, fault=None):
        view = self.sensor.view
        size = (view.sensor.rows, view.sensor.columns, view.channels)
        # Coarse noise under fine noise, so that the scaled frames differ too.
        coarse = view.scene(self.random.integers(0, 192, view.shape, np.uint8)).clip(0, 191)
        scene = coarse + self.random.integers(0, 64, size, np.uint8)
        number = self.sensor.queue(scene, fault)
        if fault is None:
            self.good[number] = view.scaled(scene)
        return number

    def step(self):
        for seen in self.watcher.step():
            self.tally.answers += 1
            self.answered.add(seen.sent.scene)
            if (frame := self.good.get(seen.sent.scene)) is None:
                self.tally.answers_to_broken_frames += 1
                continue
            (logits,) = self.logits_of(frame[None])
            exact = np.array_equal(seen.frame, frame) and np.array_equal(seen.logits, logits)
            self.tally.wrong_answers += not (exact and seen.answer.label == logits.argmax())

    def await_answer(self, number, frames=0):
        deadline = self.board.now() + PATIENCE_SECONDS + frames / 10
        while number not in self.answered and self.board.now() < deadline:
            self.step()
        self.tally.next_frames_missed += number not in self.answered

    def in_frames(self, count):
        """Back to back, so that each good frame is sent only once."""
        sensor, random, good = self.sensor.view.sensor, self.random, []
        for kind in random.choice(IN_FRAME, count):
            line = random.choice([0, sensor.rows - 1, *random.integers(sensor.rows, size=4)])
            most = {"LOST_BYTES": sensor.columns, "EXTRA_BYTES": 40, "CUT": sensor.columns}
            size = random.choice([1, random.integers(1, most.get(kind, 4))])
            self.queue(Fault(FaultKind[kind], line, size))
            good.append(self.queue())
            self.tally.faults[str(kind)] += 1
        self.await_answer(good[-1], 2 * count)
        self.tally.next_frames_missed += len(set(good[:-1]) - self.answered)

    def outage(self, kind):
        rows, random = self.sensor.view.sensor.rows, self.random
        restart = Fault(FaultKind.RESTART, random.integers(rows), random.integers(1, 300))
        struck = self.queue(restart if kind == "RESTART" else Fault())
        following = self.queue()
        while self.watcher.sent[-1].scene < struck:
            self.step()
        began = self.board.now()
        if kind != "RESTART":
            self.board.wait(random.uniform(0, 0.7) * self.frame_seconds)
        if kind == "FPGA_RESET":
            self.board.restart()
        elif kind == "UNPLUGGED":
            self.sensor.plug(False)
            # Sometimes for so long that it comes back in the middle of being set up.
            self.board.wait(random.choice([0.01, random.uniform(0.55, 0.75)]))
            self.sensor.plug()
            began = self.board.now()
        self.await_answer(following)
        self.tally.faults[kind] += 1
        slowest = max(self.tally.slowest_recovery_seconds, self.board.now() - began)
        self.tally.slowest_recovery_seconds = slowest

    def run(self, count, outages, batch=10):
        """The pixel clock gets a new rate for each batch, and so passes through every phase."""
        batches = np.array_split(
            range(count - outages), max((count - outages) // batch, outages, 1)
        )
        struck = self.random.permutation(len(batches))
        for at, faults in zip(struck, batches, strict=True):
            sensor = self.sensor.view.sensor
            self.sensor.set_drift(drift := self.random.uniform(0.9, FASTEST[sensor.name]))
            self.frame_seconds = sensor.frame_cycles / BASE_MHZ / 1e6 / drift
            self.in_frames(len(faults))
            if at < outages:
                self.outage(OUTAGES[at % len(OUTAGES)])
        self.tally.answers_to_broken_frames += len(self.watcher.answers)
        return self.tally
