"""A sweep on a cluster whose parts share no network stack and no disk, against a local sweep.

    sudo python -m benchmarks.explore.isolated DATA [--trials 4] [--set KEY=VALUE]...

A scheduler and two workers each get a network namespace, joined by a bridge inside one more, so
the machine's own network is not touched. Each sees an empty disk of its own where the data and the
sweep are. One worker is killed once the first network has been trained. It needs Linux.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from nearfab.explore.sweep import explore
from nearfab.runner.overrides import parse_assignment
from nearfab.runner.request import Options
from tests.explore.clusters import Processes, killed_at_work

INSIDE = "NEARFAB_BENCHMARK_IS_ISOLATED"
SUBNET = "10.77.0"


def ip(*commands: str) -> None:
    for command in commands:
        subprocess.run(["ip", *command.split()], check=True)


def machine(name: str, number: int, hidden: Path) -> tuple[str, list[str]]:
    """Its address, and the command that runs a program on it."""
    ip(
        f"netns add {name}",
        f"link add {name} type veth peer name eth0 netns {name}",
        f"link set {name} master bridge0 up",
        f"-n {name} address add {SUBNET}.{number}/24 dev eth0",
        f"-n {name} link set eth0 up",
        f"-n {name} link set lo up",
    )
    own_disk = ["sh", "-c", 'mount -t tmpfs tmpfs "$0" && exec "$@"', str(hidden)]
    return f"{SUBNET}.{number}", ["ip", "netns", "exec", name, *own_disk]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="one file")
    parser.add_argument("--trials", type=int, default=4)
    parser.add_argument("--set", action="append", default=[])
    arguments = parser.parse_args()
    if not os.environ.get(INSIDE):
        command = ["unshare", "--net", "--mount", *sys.orig_argv]
        sys.exit(subprocess.run(command, env=os.environ | {INSIDE: "1"}).returncode)
    subprocess.run(["mount", "-t", "tmpfs", "tmpfs", "/run"], check=True)
    ip("link set lo up", "link add bridge0 type bridge", "link set bridge0 up")
    ip(f"address add {SUBNET}.1/24 dev bridge0")

    with tempfile.TemporaryDirectory() as scratch:
        disk = Path(scratch, "disk")
        disk.mkdir()
        data = shutil.copy(arguments.data, disk)
        asked = Options(settings=dict(map(parse_assignment, arguments.set))), arguments.trials
        with Processes() as processes:
            client = processes.scheduler(Path(scratch), *machine("scheduler", 2, disk))
            processes.worker(client, "kept", disk, *machine("kept", 3, disk))
            doomed = processes.worker(client, "doomed", disk, *machine("doomed", 4, disk))
            client.wait_for_workers(2)
            out = disk / "remote"
            with killed_at_work(client, "doomed", doomed, (out / ".nearfab/networks").exists):
                remote = explore(data, [], out, *asked, scheduler=client.scheduler.address)
            print("A worker was killed:", doomed.poll() is not None)
        local = explore(data, [], disk / "local", *asked, workers=1)
        print(f"{len(remote['trials'])} trials, and {len(remote['failed'])} failed")
        print("The same explore.json:", remote == local)
        models = [
            [(disk / where / t["folder"] / "quantized.onnx").read_bytes() for t in sweep["trials"]]
            for where, sweep in (("remote", remote), ("local", local))
        ]
        print("The same quantized models:", models[0] == models[1])


if __name__ == "__main__":
    main()
