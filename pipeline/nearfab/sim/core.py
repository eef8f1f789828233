"""Runs a compiled core's Verilog at its AXI4-Stream ports."""

import ctypes
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.ctypeslib import ndpointer
from numpy.typing import NDArray

from nearfab.core import progress
from nearfab.core.errors import GateFailed
from nearfab.core.files import HW
from nearfab.core.ports import (
    CORE_MODULE,
    CORE_PORTS,
    CORE_VERILOG,
    RESIDENT_PROGRAM,
    STREAMED_PROGRAM,
    CorePorts,
)
from nearfab.sim import compiled

FRAMES_PER_RUN = 32
"""Frames that go back to back through one copy of the core. Runs share the processor's cores."""
PATIENCE_CYCLES = 500_000_000
_LUT_CYCLES = 6e10
"""About eight CPU seconds of simulation."""


def affordable_images(most: int, interval_cycles: int, luts: int) -> int:
    """How many images to simulate where the user has not said."""
    return min(max(int(_LUT_CYCLES / (interval_cycles * max(luts, 1))), 1), most)


@dataclass(frozen=True)
class Results:
    logits: NDArray[np.float64]
    latency_cycles: int
    """From the first pixel into an empty core, to that frame's last logit."""
    interval_cycles: int
    """Between the last logits of frames sent back to back, once the stores have filled."""


class _Feed(ctypes.Structure):
    """As in hw/sim/core.cpp."""

    _fields_ = (
        ("words", ctypes.c_void_p),
        ("count", ctypes.c_int64),
        ("pace", ctypes.c_double),
        ("depth", ctypes.c_double),
        ("next", ctypes.c_int64),
        ("ready", ctypes.c_double),
    )


class CoreSimulation:
    """A shared engine's program arrives at the pace that its plan counts on."""

    def __init__(self, folder: Path) -> None:
        self.ports = CorePorts.model_validate_json((folder / CORE_PORTS).read_bytes())
        program = self.ports.program
        sources, defines = [folder / CORE_VERILOG], {"HAS_PROGRAM": int(bool(program))}
        self.library = compiled.build(sources, CORE_MODULE, HW / "sim/core.cpp", defines)
        self._feeds = (_Feed * 2)()
        if program:
            self._words = [
                np.fromfile(folder / n, "<u4") for n in (RESIDENT_PROGRAM, STREAMED_PROGRAM)
            ]
            paces = ((1, 2), (program.cycles_per_word, program.prefetch_words))
            for at, (words, pace) in enumerate(zip(self._words, paces, strict=True)):
                self._feeds[at] = _Feed(
                    words.ctypes.data, words.nbytes // program.word_bytes, *pace
                )
        self._stream = ctypes.CDLL(str(self.library)).stream
        count = self._stream.restype = ctypes.c_int64
        self._stream.argtypes = [
            *(ndpointer(np.uint32, flags="C"), count),
            *(ndpointer(np.uint64), ndpointer(np.uint8), ndpointer(np.int64), count),
            *(ctypes.c_double, ctypes.c_double, ctypes.c_uint32, count),
            ctypes.POINTER(_Feed),
        ]

    def run(
        self,
        images: NDArray[np.integer],
        input_stall: float = 0,
        output_stall: float = 0,
        seed: int = 0,
        patience: int = PATIENCE_CYCLES,
    ) -> Results:
        """`images` are the input's integers. Each stream waits in the given share of cycles."""

        def stream(frames: NDArray[np.integer]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
            return self._frames(frames, input_stall, output_stall, seed, patience)

        # Repeating a lone image still gives an interval.
        frames = images if len(images) > 1 else np.repeat(images, 4, axis=0)
        runs = np.array_split(frames, max(len(frames) // FRAMES_PER_RUN, 1))
        results = []
        with (
            ThreadPoolExecutor(os.cpu_count()) as pool,
            progress.task("Simulating the RTL", len(runs)) as advance,
        ):
            for result in pool.map(stream, runs):
                results.append(result)
                advance()
        integers = np.concatenate([logits for logits, _ in results])[: len(images)]
        ends = results[0][1]
        settled = ends[(len(ends) - 1) // 2 :]
        return Results(
            logits=np.ldexp(integers.astype(np.float64), self.ports.logit_exponent),
            latency_cycles=int(ends[0]),
            interval_cycles=round(np.diff(settled).mean()),
        )

    def _frames(
        self, frames: NDArray[np.integer], *stalls: float
    ) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Each frame's logits, and the cycle of its last."""
        ports = self.ports
        samples = frames.reshape(-1, ports.shape[2], 1).astype("<i8").view(np.uint8)
        beats = samples[..., : ports.sample_bytes].reshape(len(samples), -1)
        chunks = np.ascontiguousarray(np.pad(beats, ((0, 0), (0, -beats.shape[1] % 4)))).view("<u4")
        size = (len(frames), ports.classes)
        bits, lasts, cycles = (np.zeros(size, kind) for kind in (np.uint64, np.uint8, np.int64))
        received = self._stream(
            chunks, len(chunks), bits, lasts, cycles, bits.size, *stalls, self._feeds
        )
        if received < bits.size:
            raise GateFailed(f"The simulated core stopped after {received} of {bits.size} logits.")
        if (lasts != (np.arange(ports.classes) == ports.classes - 1)).any():
            raise GateFailed("The simulated core does not mark each frame's last logit with TLAST.")
        spare = 64 - 8 * ports.logit_bytes
        return (bits << spare).view(np.int64) >> spare, cycles[:, -1]
