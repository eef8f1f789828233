"""Dask: a cluster on this machine or the user's own, and tasks that find the dataset there."""

import importlib.metadata
import logging
import os
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import dask
from dask.system import CPU_COUNT
from distributed import (
    Client,
    Future,
    KilledWorker,
    Nanny,
    Reschedule,
    Scheduler,
    Security,
    SpecCluster,
    WorkerPlugin,
    as_completed,
    get_worker,
)
from distributed.system import MEMORY_LIMIT

from nearfab.core.errors import BadInput, NearfabError
from nearfab.explore.tasks import Files, write_files
from nearfab.runner.record import version

log = logging.getLogger(__name__)

_LOOPBACK = "127.0.0.1"
_WORKER_BYTES = 2 * 2**30
_COUNT_GPUS = "import keras; print(len(keras.distribution.list_devices('gpu')))"
_ONE_AT_A_TIME = threading.Lock()
"""A run takes over its process's standard output."""


class TaskFailed(NearfabError):
    """A task ended in an error, or took its workers down with it."""


class DatasetPlugin(WorkerPlugin):
    """Dask sends this once to each worker, whenever that joins or restarts."""

    def __init__(self, name: str, files: Files) -> None:
        self.name, self.files, self.version = name, files, version()
        self.folder: Path | None = None

    def setup(self, worker: Any) -> None:
        try:
            if (own := importlib.metadata.version("nearfab")) != self.version:
                raise BadInput(f"This worker has nearfab {own}, and the sweep has {self.version}.")
            folder = Path(tempfile.mkdtemp(dir=worker.local_directory), "dataset")
            write_files(folder, self.files)
            self.folder, self.files = folder, {}
        except Exception as error:
            # Dask would only log this, and go on to send the worker tasks.
            worker.loop.add_callback(worker.close, reason=str(error))
            raise

    def teardown(self, worker: Any) -> None:
        if self.folder:
            shutil.rmtree(self.folder.parent, ignore_errors=True)


def _with_dataset(plugin: str, task: Callable[..., Any], *arguments: Any) -> Any:
    if not (dataset := getattr(get_worker().plugins.get(plugin), "folder", None)):
        raise Reschedule  # This worker is on its way out.
    with _ONE_AT_A_TIME:
        return task(dataset, *arguments)


class Cluster:
    def __init__(self, client: Client, plugin: str, trainers: list[str]) -> None:
        self._client, self._plugin, self._trainers = client, plugin, trainers
        self._pending = as_completed(loop=client.loop)
        self._then: dict[Future, Callable[[Any], None]] = {}

    def submit(
        self,
        then: Callable[[Any], None],
        task: Callable[..., Any],
        *arguments: Any,
        trains: bool = False,
        priority: float = 0,
    ) -> None:
        """`finish` calls `then` with the result of `task(dataset, *arguments)`, or a TaskFailed."""
        future = self._client.submit(
            _with_dataset,
            self._plugin,
            task,
            *arguments,
            pure=False,
            priority=priority,
            workers=self._trainers if trains and self._trainers else None,
        )
        self._then[future] = then
        self._pending.add(future)

    def finish(self) -> None:
        """Waits for every task, those that are submitted meanwhile included."""
        for future in self._pending:
            self._then.pop(future)(_result(future))
            future.release()


def _result(future: Future) -> Any:
    try:
        return future.result()
    except KilledWorker:
        return TaskFailed("Several workers died while running it. They may be out of memory.")
    except Exception as error:
        if future.status != "error":
            raise BadInput(
                "The connection to the scheduler was lost. Run the command again to resume."
            ) from None
        known = isinstance(error, NearfabError | OSError)
        return TaskFailed(str(error) if known else f"A fault in nearfab: {error!r}")


@contextmanager
def connected(
    scheduler: str | None, workers: int | None, name: str, dataset: Files
) -> Iterator[Cluster]:
    """`name` tells this sweep's dataset from others' on the same cluster."""
    with ExitStack() as stack:
        trainers: list[str] = []
        if scheduler:
            client = stack.enter_context(_client_of(scheduler))
            _check_workers(client)
        else:
            specs = worker_specs(workers, _gpus())
            trainers = [worker for worker in specs if worker.startswith("gpu")]
            client = stack.enter_context(Client(stack.enter_context(_local_cluster(specs))))
            log.info("Workers on this machine: %s.", ", ".join(specs))
        client.register_plugin(DatasetPlugin(name, dataset), name=name)
        try:
            yield Cluster(client, name, trainers)
        finally:
            with suppress(Exception):  # The scheduler may be what failed.
                client.unregister_worker_plugin(name)


def _client_of(address: str) -> Client:
    try:
        return Client(address)
    except (OSError, ValueError, TypeError) as error:
        raise BadInput(f"No Dask scheduler answers at {address}: {error}") from None


def _check_workers(client: Client) -> None:
    found = client.run(importlib.metadata.version, "nearfab", on_error="return")
    for address, theirs in found.items():
        if theirs != version():
            has = f"nearfab {theirs}" if isinstance(theirs, str) else "no nearfab"
            raise BadInput(
                f"The worker at {address} has {has}, and this is {version()}. Install the same "
                "version there, or stop that worker."
            )
    if not found:
        log.info("The scheduler has no workers yet. The sweep starts when one joins.")
    if any(threads > 1 for threads in client.nthreads().values()):
        log.warning("A worker runs one trial at a time. Start each with --nthreads 1.")


def worker_specs(workers: int | None, gpus: list[str]) -> dict[str, dict[str, str]]:
    """Each local worker's environment, by its name. One has each GPU, and the rest have none."""
    count = workers or max(min(CPU_COUNT, MEMORY_LIMIT // _WORKER_BYTES), len(gpus), 1)
    threads = str(max(CPU_COUNT // count, 1))
    shared = dict.fromkeys(("TF_NUM_INTRAOP_THREADS", "NUMBA_NUM_THREADS"), threads)
    devices = {f"gpu{number}": gpu for number, gpu in enumerate(gpus[:count])}
    devices |= {f"cpu{number}": "" for number in range(count - len(devices))}
    return {name: shared | {"CUDA_VISIBLE_DEVICES": gpu} for name, gpu in devices.items()}


def _gpus() -> list[str]:
    """Those that Keras can use, as CUDA_VISIBLE_DEVICES names them."""
    if not shutil.which("nvidia-smi"):
        return []
    # In a process of its own, so that this one holds no GPU's memory.
    done = subprocess.run([sys.executable, "-P", "-c", _COUNT_GPUS], capture_output=True, text=True)
    count = 0 if done.returncode else int(done.stdout.split()[-1])
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return (visible.split(",") if visible else list(map(str, range(count))))[:count]


@contextmanager
def _local_cluster(specs: dict[str, dict[str, str]]) -> Iterator[SpecCluster]:
    # A scheduler runs any code that it is sent, and other users can reach loopback too.
    security = Security.temporary()
    private = {
        "host": _LOOPBACK,
        "protocol": "tls",
        "security": security,
        # Dask serves HTTP even with no dashboard, and by default on every interface.
        "dashboard_address": f"{_LOOPBACK}:0",
        "dashboard": False,
    }
    no_pages = {f"distributed.{node}.http.routes": () for node in ("scheduler", "worker")}
    with tempfile.TemporaryDirectory(prefix="nearfab-") as scratch, dask.config.set(no_pages):
        options = private | {"nthreads": 1, "memory_limit": 0, "local_directory": scratch}
        options["silence_logs"] = logging.CRITICAL
        with SpecCluster(
            {
                name: {"cls": Nanny, "options": options | {"env": env}}
                for name, env in specs.items()
            },
            {"cls": Scheduler, "options": private | {"port": 0}},
            security=security,
            silence_logs=logging.CRITICAL,
        ) as cluster:
            yield cluster
