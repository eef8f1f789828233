import os
from functools import cache

import pytest

from nearfab.core.board import load_board
from nearfab.core.settings.device import DeviceSettings
from nearfab.shell.design import write_design
from nearfab.sim.board import SimulatedBoard


@pytest.fixture(scope="session")
def design_of(tmp_path_factory):
    """The sources of a board design around a stand-in core."""

    @cache
    def write(core, board="icebreaker", buffer_bytes=None, host="uart"):
        folder, board = tmp_path_factory.mktemp("design"), load_board(board)
        link = board.link.model_copy(
            update={"buffer_bytes": buffer_bytes or board.link.buffer_bytes}
        )
        board = board.model_copy(update={"link": link})
        return write_design(
            core.write(folder / "rtl"),
            board,
            folder / "bitstream",
            DeviceSettings(host=host),
            core.latency,
        )

    return write


@pytest.fixture
def board_of(design_of):
    return lambda *arguments: SimulatedBoard.from_verilog(design_of(*arguments).folder)


@pytest.fixture
def fake_program(tmp_path, monkeypatch):
    """Puts a shell script on PATH."""
    folder = tmp_path / "bin"
    folder.mkdir()
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")

    def write(name, script):
        (folder / name).write_text(f"#!/bin/sh\n{script}\n")
        (folder / name).chmod(0o755)

    return write
