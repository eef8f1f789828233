"""Checks the tools, ports and permissions that building and using a board needs."""

import os
import shutil
import stat
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

from serial.tools import list_ports

from nearfab.board.pipes import SerialPipe, Spidev, is_spi
from nearfab.core.errors import BadInput, NearfabError
from nearfab.sim import icestorm, native
from nearfab.toolchain import loader, tools
from nearfab.toolchain.families import all_tools

_OPTIONAL_PROGRAMS = {
    loader.LOADER: f"`nearfab flash` needs it. {loader.ADVICE}",
    "icebox_vlog": icestorm.ADVICE,
    "iverilog": "Only the IP core's test bench needs it: `apt install iverilog`.",
    "vivado": "Only an Arty's bitstream needs it.",
    "vitis-run": "Only synthesising the HLS project needs it.",
}
_UDEV_FOLDERS = ("/etc/udev/rules.d", "/usr/lib/udev/rules.d", "/lib/udev/rules.d")


@dataclass(frozen=True)
class Finding:
    name: str
    status: Literal["ok", "optional", "failed"]
    detail: str


def examine(port: str | None = None) -> list[Finding]:
    """Lists serial ports, but opens none except `port`, and sends nothing to that."""
    findings = [_tried("Yosys", _yosys_version), _tried("C++ compiler", native.find_compiler)]
    others = (tool for tool in all_tools() if tool != tools.YOSYS)
    findings += [_tried(tool.name, tool.version) for tool in others]
    for name, advice in _OPTIONAL_PROGRAMS.items():
        path = shutil.which(name)
        findings.append(Finding(name, "ok" if path else "optional", path or advice))
    findings += [*_udev_rules(), *_usb_ports()]
    if port is not None:
        findings.append(_tried(f"Opening {port}", partial(_open, port)))
    return findings


def _tried(name: str, check: Callable[[], str]) -> Finding:
    try:
        return Finding(name, "ok", check())
    except (NearfabError, OSError, ImportError) as error:
        return Finding(name, "failed", str(error))


def _yosys_version() -> str:
    with tempfile.TemporaryDirectory() as folder:
        return " ".join(tools.YOSYS.run(["-V"], Path(folder)).split()[:2])


def _udev_rules() -> Iterator[Finding]:
    folders = [Path(name) for name in _UDEV_FOLDERS if Path(name).is_dir()]
    if folders and shutil.which(loader.LOADER):
        rules = [rule for folder in folders for rule in folder.glob("*openfpgaloader*")]
        advice = "Without 99-openfpgaloader.rules in /etc/udev/rules.d, flashing may need root."
        yield Finding("USB access", "ok" if rules else "optional", str((*rules, advice)[0]))


def _usb_ports() -> Iterator[Finding]:
    ports = sorted(port for port in list_ports.comports() if port.vid is not None)
    if not ports:
        yield Finding("Serial ports", "optional", "No USB serial port is plugged in.")
    for port in ports:
        problem = _permission_problem(port.device)
        yield Finding(port.device, "optional" if problem else "ok", problem or port.description)


def _permission_problem(port: str) -> str:
    path = Path(port)
    if not path.exists() or os.access(path, os.R_OK | os.W_OK):
        return ""
    if path.stat().st_mode & stat.S_IWGRP:
        return f"No permission: run `sudo usermod -aG {path.group()} $USER`, and log in again."
    return "No permission to read and write it."


def _open(port: str) -> str:
    if problem := _permission_problem(port):
        raise BadInput(problem)
    if is_spi(port):
        Spidev(port.partition("@")[0], hz=1).close()
    else:
        SerialPipe(port, 115200, write_timeout=1).close()
    return f"It opens. `nearfab device-test --port {port}` tests the board."
