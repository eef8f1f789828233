"""Serves a simulated board on a pseudo-terminal, where any serial program can use it."""

import itertools
import os
import select
import threading
import tty
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from nearfab.board.protocol import NUMBERS
from nearfab.core.board import Board
from nearfab.core.errors import BadInput
from nearfab.core.preparation import Pixels
from nearfab.sim.board import SimulatedBoard
from nearfab.sim.connect import simulate

_NAP_SECONDS = 0.05
_SENSOR_SET_UP_SECONDS = 2


@contextmanager
def serve(
    folder: Path, board: Board, level: str = "rtl", scenes: Sequence[Pixels] = ()
) -> Iterator[str]:
    """Yields the port's path. `folder` is a run's bitstream folder.

    The port of an SPI design is relayed to its SPI pins. A camera is shown `scenes` in turn.
    """
    simulated = simulate(folder, board, level)
    if simulated.info.camera:
        simulated.sensor.show(scenes[:1])
        # Here that takes long enough for a host to give up.
        while not simulated.sensor.sent() and simulated.now() < _SENSOR_SET_UP_SECONDS:
            simulated.read()
    elif scenes:
        raise BadInput("This design has no camera to show pictures to.")
    ours, theirs = os.openpty()
    # Holding their end open lets clients come and go.
    tty.setraw(theirs)
    os.set_blocking(ours, False)
    stop = threading.Event()
    thread = threading.Thread(target=_relay, args=(simulated, ours, stop, scenes), daemon=True)
    thread.start()
    try:
        yield os.ttyname(theirs)
    finally:
        stop.set()
        thread.join()
        os.close(ours)
        os.close(theirs)


def _relay(
    board: SimulatedBoard, terminal: int, stop: threading.Event, scenes: Sequence[Pixels]
) -> None:
    """With no camera, time passes only while there may be work, so an idle board costs nothing."""
    info, pipe = board.info, board.host_pipe()
    # The longest burst is the longest that the board can work in silence.
    silent_seconds = NUMBERS * info.latency_cycles / (info.clock_mhz * 1e6) + 0.02
    line_free = last_heard = 0.0
    later_scenes = itertools.cycle([*scenes[1:], *scenes[:1]])
    while not stop.is_set():
        working = info.camera or board.now() < max(line_free, last_heard) + silent_seconds
        if select.select([terminal], [], [], 0 if working else _NAP_SECONDS)[0]:
            data = os.read(terminal, 65536)
            line_free = max(line_free, board.now()) + len(data) / info.bytes_per_second
            pipe.write(data)
        elif working and (data := pipe.read()):
            last_heard = board.now()
            # Like a real port, it drops what nobody reads.
            with suppress(BlockingIOError):
                os.write(terminal, data)
        if scenes and board.sensor.sent():
            board.sensor.show([next(later_scenes)])
