"""`python -m tests.killed STAGE ARGS...`: nearfab, killed with all its tools during that stage."""

import os
import signal
import sys
import threading
from dataclasses import replace

from nearfab import cli
from nearfab.stages import pipeline

SECONDS = 2


def kill(*_):
    os.killpg(0, signal.SIGKILL)


def doomed(stage):
    """Dies a little way into the work, or at the latest when its outputs await the gate."""

    def build(job):
        threading.Timer(SECONDS, kill).start()
        stage.build(job)

    def gate(job):
        if not stage.outputs:
            stage.gate(job)
        kill()

    return replace(stage, build=build, gate=gate)


if __name__ == "__main__":
    os.setsid()
    victim, real = sys.argv.pop(1), pipeline._stage
    pipeline._stage = lambda name: doomed(real(name)) if name == victim else real(name)
    cli.main()
