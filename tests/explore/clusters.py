"""A Dask scheduler and its workers as users start them, each a process of its own."""

import subprocess
import sys
import threading
import time
from contextlib import ExitStack, contextmanager

from distributed import Client


class Processes(ExitStack):
    """`prefix` is a command to run one under, and `host` the only address that it listens on."""

    def _start(self, prefix, *arguments, host, **options):
        command = [*prefix, sys.executable, "-m", "dask", *map(str, arguments), "--host", host]
        command += ["--no-dashboard", "--dashboard-address", f"{host}:0"]
        process = self.enter_context(subprocess.Popen(command, **options))
        self.callback(process.kill)
        return process

    def scheduler(self, folder, host="127.0.0.1", prefix=()):
        """Returns a client of it."""
        file = folder / "scheduler.json"
        self._start(prefix, "scheduler", "--port", 0, "--scheduler-file", file, host=host)
        return self.enter_context(Client(scheduler_file=str(file), timeout=600))

    def worker(self, client, name, folder, host="127.0.0.1", prefix=(), **options):
        arguments = "--name", name, "--nthreads", 1, "--no-nanny", "--local-directory", folder
        arguments += "--memory-limit", 0
        address = client.scheduler.address
        return self._start(prefix, "worker", address, *arguments, host=host, **options)


@contextmanager
def killed_at_work(client, name, process, is_time):
    """Kills the worker once `is_time()`, at a moment when it has a task."""
    over = threading.Event()

    def watch():
        while not over.wait(0.05):
            if is_time() and any(client.processing([name]).values()):
                process.kill()
                return

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield
    finally:
        over.set()
        watcher.join()


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)
