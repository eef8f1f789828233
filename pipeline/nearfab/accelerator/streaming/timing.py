"""The timing model: when each pixel passes each node, and so how much each store must hold.

It finds one schedule in which frames arrive a fixed interval apart and nothing ever lacks room,
and sizes the stores for it. Hardware that starts every word as soon as it can is never later than
that schedule. So it reaches the interval, and it cannot deadlock, skip connections included.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from nearfab.accelerator.streaming.engines import Engine
from nearfab.accelerator.streaming.multiply import Multiply
from nearfab.accelerator.streaming.nodes import (
    Buffer,
    Node,
    Outlet,
    PoolTiles,
    Queue,
    Reader,
    Slide,
)
from nearfab.core.network import INPUT, Pair

Times = NDArray[np.float64]

ROOM_DELAY = 4
"""Cycles from a word's arrival or release until its sender acts on the change of room."""
START_DELAY = 3
"""Cycles from the last word that a Buffer's window needs to that window's first read."""
_ALONE = 1 << 40
"""An interval at which frames never meet."""


@dataclass(frozen=True)
class _Traffic:
    times: Times
    """When the last word of each pixel passes, by row and column."""
    latency: int
    """Since the last node that can wait."""
    burst: int = 1
    period: int = 1
    """At most `burst` words pass in any `period` cycles."""

    def words_in(self, cycles: int) -> int:
        return min(cycles, (cycles // self.period + 1) * self.burst)

    def after(self, node: Node, times: Times) -> _Traffic:
        return replace(self, times=times + node.latency, latency=self.latency + node.latency)


def size_stores(engines: list[Engine], size: Pair, interval: int) -> None:
    """Sets the limit and slack of every Queue and Buffer."""
    _Schedule(interval, sizing=True).run(engines, size, interval / (size[0] * size[1]))


def latency(engines: list[Engine], size: Pair) -> int:
    """From the first pixel of a frame that has the core to itself, to its last logit."""
    return round(_Schedule(_ALONE, sizing=False).run(engines, size, 1))


@dataclass(frozen=True)
class _Schedule:
    interval: int
    sizing: bool

    def run(self, engines: list[Engine], size: Pair, cycles_per_pixel: float) -> float:
        pixels = np.arange(size[0] * size[1]).reshape(size) * float(cycles_per_pixel)
        traffic = {INPUT: _Traffic(pixels + 1, latency=1)}
        for engine in engines:
            arriving = [
                self._through(branch, traffic[name])
                for name, branch in zip(engine.inputs, engine.branches, strict=True)
            ]
            first, *rest = engine.trunk
            if isinstance(first, Reader):
                queues = [branch[-1] for branch in engine.branches]
                traffic[engine.name] = self._through(rest, self._drain(first, queues, arriving))
            else:
                traffic[engine.name] = self._through(engine.trunk, *arriving)
        return float(traffic[engines[-1].name].times.max())

    def _through(self, nodes: list[Node], traffic: _Traffic) -> _Traffic:
        for node in nodes:
            times = traffic.times
            match node:
                case Buffer():
                    traffic = self._buffer(node, traffic)
                case Slide():
                    traffic = traffic.after(node, times.take(node.ends, node.axis))
                case PoolTiles(kernel=(high, wide)):
                    traffic = traffic.after(node, times[high - 1 :: high, wide - 1 :: wide])
                case Multiply():
                    ends = times if node.positions > 1 else times[-1:, -1:]
                    burst = node.outputs // node.lanes
                    traffic = replace(traffic.after(node, ends), burst=burst, period=node.steps)
                case _:
                    traffic = traffic.after(node, times)
        return traffic

    def _buffer(self, buffer: Buffer, traffic: _Traffic) -> _Traffic:
        pixels, rows = traffic.times.reshape(*buffer.size, -1)[..., -1], buffer.last_read(0)
        # Where one input row completes several output rows, all but the first wait for its end.
        leads = np.diff(rows, prepend=-1) > 0
        columns = np.where(leads[:, None], buffer.last_read(1), -1)
        ready = pixels[rows[:, None], columns] + START_DELAY
        # Sent in a burst, a broadcast would make the next store hold a whole map as well.
        paced = buffer.broadcasts and self.sizing
        cycles = self.interval / ready.size if paced else buffer.reads_per_position
        ends = self._in_turn(ready.ravel(), cycles).reshape(ready.shape) + cycles
        self._size(buffer, traffic, ends[:, -1], buffer.rows_released * buffer.row_words)
        return _Traffic(ends + buffer.latency, buffer.latency)

    def _drain(self, reader: Reader, queues: list[Node], arriving: list[_Traffic]) -> _Traffic:
        ready = np.max([traffic.times for traffic in arriving], axis=0)
        cycles = reader.cycles // ready.size
        # With one logit a word, the outlet keeps up with any sender.
        keeps_up = isinstance(reader, Outlet) and reader.sources[0].lanes == 1
        ends = ready.ravel() if keeps_up else self._in_turn(ready.ravel(), cycles) + cycles
        for queue, traffic, channels in zip(queues, arriving, reader.channels, strict=True):
            assert isinstance(queue, Queue)
            words = reader.pixels * channels // queue.takes.lanes // ready.size
            self._size(queue, traffic, ends, np.arange(1, ends.size + 1) * words)
            if keeps_up and self.sizing:
                queue.limit = traffic.words_in(ROOM_DELAY)
        return _Traffic(ends.reshape(ready.shape) + reader.latency, reader.latency)

    def _in_turn(self, ready: Times, cycles: float) -> Times:
        """When jobs of `cycles` start, each once it is ready and the one before has ended."""
        two_frames = np.concatenate([ready - self.interval, ready])
        queued = np.arange(len(two_frames), dtype=np.float64) * cycles
        return (np.maximum.accumulate(two_frames - queued) + queued)[len(ready) :]

    def _size(self, queue: Queue, traffic: _Traffic, ends: Times, released: NDArray) -> None:
        """At each of `ends`, a frame's first `released` words are done with."""
        if not self.sizing:
            return
        arrivals, frame_words = traffic.times.ravel(), int(released[-1])
        round_trip = traffic.latency + ROOM_DELAY
        # A pixel's first word may follow straight after the pixel before.
        sent = np.append(arrivals[-1] - self.interval, arrivals[:-1]) - round_trip
        frames, phase = np.divmod(sent - ends[0], self.interval)
        gone = frames * frame_words + released[np.searchsorted(ends - ends[0], phase, "right") - 1]
        come = np.arange(1, arrivals.size + 1) * frame_words / arrivals.size
        queue.limit = max(int(np.ceil((come - gone).max())), 1)
        queue.slack = traffic.words_in(round_trip + 1)
