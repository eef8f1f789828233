"""The time and memory that a stage takes, with the tools that it starts."""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

SAMPLE_SECONDS = 0.25


@dataclass
class Usage:
    seconds: float = 0
    cpu_seconds: float = 0
    peak_bytes: int = 0

    @contextmanager
    def measuring(self) -> Iterator[None]:
        done = threading.Event()
        sampler = threading.Thread(target=self._sample, args=(done,), daemon=True)
        sampler.start()
        started, cpu = time.monotonic(), _cpu_seconds()
        try:
            yield
        finally:
            self.seconds += time.monotonic() - started
            self.cpu_seconds += _cpu_seconds() - cpu
            done.set()
            sampler.join()

    def add(self, figures: dict[str, Any]) -> None:
        """Counts in what an earlier attempt recorded."""
        self.seconds += figures["seconds"]
        self.cpu_seconds += figures["cpu_seconds"]
        self.peak_bytes = max(self.peak_bytes, figures["peak_memory_mb"] * 10**6)

    def figures(self) -> dict[str, float]:
        return {
            "seconds": round(self.seconds, 2),
            "cpu_seconds": round(self.cpu_seconds, 2),
            "peak_memory_mb": round(self.peak_bytes / 1e6),
        }

    def _sample(self, done: threading.Event) -> None:
        # The kernel's own high-water marks cover a process's whole life, and never a sum.
        import psutil

        this = psutil.Process()
        while True:
            finished = done.wait(SAMPLE_SECONDS)
            resident = 0
            for process in (this, *this.children(recursive=True)):
                with suppress(psutil.Error):
                    resident += process.memory_info().rss
            self.peak_bytes = max(self.peak_bytes, resident)
            if finished:
                return


def _cpu_seconds() -> float:
    return sum(os.times()[:4])
