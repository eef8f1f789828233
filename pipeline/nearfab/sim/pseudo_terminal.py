"""Serves a simulated board on a pseudo-terminal, where any serial program can use it."""

import os
import select
import threading
import tty
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from nearfab.board.protocol import BITS_PER_BYTE, NUMBERS
from nearfab.core.board import Board
from nearfab.sim.board import SimulatedBoard
from nearfab.sim.connect import simulate

_NAP_SECONDS = 0.05


@contextmanager
def serve(folder: Path, board: Board, level: str = "rtl") -> Iterator[str]:
    """Yields the port's path. `folder` is a run's bitstream folder."""
    simulated = simulate(folder, board, level)
    ours, theirs = os.openpty()
    # Holding their end open lets clients come and go.
    tty.setraw(theirs)
    os.set_blocking(ours, False)
    stop = threading.Event()
    thread = threading.Thread(target=_relay, args=(simulated, ours, stop), daemon=True)
    thread.start()
    try:
        yield os.ttyname(theirs)
    finally:
        stop.set()
        thread.join()
        os.close(ours)
        os.close(theirs)


def _relay(board: SimulatedBoard, terminal: int, stop: threading.Event) -> None:
    """Simulated time passes only while there may be work, so an idle board costs nothing."""
    info = board.info
    byte_seconds = BITS_PER_BYTE / info.baud
    # The longest burst is the longest that the board can work in silence.
    silent_seconds = NUMBERS * info.latency_cycles / (info.clock_mhz * 1e6) + 0.02
    line_free = last_heard = 0.0
    while not stop.is_set():
        working = board.now() < max(line_free, last_heard) + silent_seconds
        if select.select([terminal], [], [], 0 if working else _NAP_SECONDS)[0]:
            data = os.read(terminal, 65536)
            board.write(data)
            line_free = max(line_free, board.now()) + len(data) * byte_seconds
        elif working and (data := board.read()):
            last_heard = board.now()
            # Like a real port, it drops what nobody reads.
            with suppress(BlockingIOError):
                os.write(terminal, data)
