"""One record for each FPGA family: the module of its name holds all that differs, as FAMILY."""

import importlib
from functools import cache
from typing import get_args

from nearfab.core.board import Board
from nearfab.core.chip import Chip, FamilyName
from nearfab.toolchain.families.base import Family
from nearfab.toolchain.families.fabric import Fabric
from nearfab.toolchain.tools import Tool


@cache
def _record(name: FamilyName) -> type[Family]:
    return importlib.import_module(f"{__name__}.{name}").FAMILY


def family_of(board: Board) -> Family:
    return _record(board.chip.family)(board)


def fabric_of(chip: Chip) -> Fabric:
    return _record(chip.family).fabric


def tools_of(name: FamilyName) -> tuple[Tool, ...]:
    return _record(name).tools()


def all_tools() -> list[Tool]:
    return list(dict.fromkeys(tool for name in get_args(FamilyName) for tool in tools_of(name)))
