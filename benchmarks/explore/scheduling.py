"""What scheduling costs: stand-in trials that only sleep, through the sweep's own cluster code.

    python -m benchmarks.explore.scheduling [--trials 1000] [--workers 50] [--seconds 1]

Each trial takes and gives back as many bytes as a small run folder. The scheduler is a process of
its own. The workers share one more, so that fifty of them fit on any machine.
"""

import argparse
import asyncio
import multiprocessing
import os
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil
from distributed import Client, Worker, get_worker

from nearfab.explore import cluster
from tests.explore.clusters import Processes

RUN_BYTES = 300_000


def serve(address: str, count: int, folder: str) -> None:
    async def workers() -> None:
        options: dict[str, Any] = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
        for _ in range(count):
            await Worker(address, nthreads=1, memory_limit=0, local_directory=folder, **options)
        await asyncio.Event().wait()

    asyncio.run(workers())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=1000)
    parser.add_argument("--workers", type=int, default=50)
    parser.add_argument("--seconds", type=float, default=1)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, Processes() as processes:
        client: Client = processes.scheduler(Path(scratch))
        address = client.scheduler.address
        host = multiprocessing.get_context("spawn").Process(
            target=serve, args=(address, arguments.workers, scratch)
        )
        host.start()
        processes.callback(host.kill)
        client.wait_for_workers(arguments.workers)
        client.run(_let_workers_overlap)
        scheduler = psutil.Process(client.run_on_scheduler(os.getpid))
        parts = {"sweep": psutil.Process(), "scheduler": scheduler}

        def trial(dataset: Path, files: bytes) -> tuple[str, bytes]:
            time.sleep(arguments.seconds)
            return get_worker().address, files

        with cluster.connected(address, None, "stand-in", {"images": bytes(RUN_BYTES)}) as pool:
            before = {name: sum(part.cpu_times()[:2]) for name, part in parts.items()}
            started = time.monotonic()
            used: list[str] = []
            for _ in range(arguments.trials):
                pool.submit(lambda result: used.append(result[0]), trial, os.urandom(RUN_BYTES))
            pool.finish()
            seconds = time.monotonic() - started
            ideal = arguments.trials * arguments.seconds / arguments.workers
            print(
                f"{len(used)} trials on {len(set(used))} workers: {seconds:.1f} s, of {ideal:g} s"
            )
            for name, part in parts.items():
                each = (sum(part.cpu_times()[:2]) - before[name]) / arguments.trials
                memory = part.memory_info().rss / 1e6
                print(f"{name}: {1000 * each:.1f} ms of CPU a trial; {memory:.0f} MB at the end")


def _let_workers_overlap() -> None:
    """Real workers are processes. These share the lock that keeps a process to one trial."""
    from contextlib import nullcontext

    vars(cluster)["_ONE_AT_A_TIME"] = nullcontext()


if __name__ == "__main__":
    main()
