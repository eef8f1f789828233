import os
import shutil

import pytest
from serial.tools.list_ports_common import ListPortInfo

from nearfab import doctor
from nearfab.core.board import load_board
from nearfab.core.errors import BadInput, NearfabError
from nearfab.toolchain.flash import flash


@pytest.mark.parametrize(
    ("board", "target", "arguments"),
    [
        ("icebreaker", None, "--board ice40_generic --write-flash top.bin"),
        ("upduino3", "flash", "--board ice40_generic --cable ft232 --write-flash top.bin"),
        ("ulx3s-85f", None, "--board ulx3s --write-sram top.bit"),
        ("tangnano9k", "flash", "--board tangnano9k --write-flash top.fs"),
    ],
)
def test_the_loader_gets_the_right_arguments(fake_program, tmp_path, board, target, arguments):
    fake_program("openFPGALoader", f'echo "$@" > "{tmp_path}/called"')
    said = flash(tmp_path, load_board(board), target)
    assert (tmp_path / "called").read_text().replace(f"{tmp_path}/", "").strip() == arguments
    assert ("RAM" in said) == ("sram" in arguments)


def test_flash_failures_say_what_to_do(fake_program, tmp_path, monkeypatch):
    fake_program("openFPGALoader", "echo unable to open ftdi device >&2; exit 1")
    with pytest.raises(NearfabError, match=r"unable to open ftdi device.*plugged in"):
        flash(tmp_path, load_board("icebreaker"))
    with pytest.raises(BadInput, match="--to flash"):
        flash(tmp_path, load_board("icebreaker"), "ram")
    monkeypatch.setattr(shutil, "which", lambda name: None)
    with pytest.raises(BadInput, match="apt install openfpgaloader"):
        flash(tmp_path, load_board("icebreaker"))


def test_doctor_opens_only_the_port_that_is_named(monkeypatch, tmp_path):
    ours, theirs = os.openpty()
    listed = ListPortInfo("/made/up")
    listed.vid, opened, real = 0x0403, [], doctor.SerialPipe
    monkeypatch.setattr(doctor.list_ports, "comports", lambda: [listed])
    monkeypatch.setattr(
        doctor, "SerialPipe", lambda port, *a, **k: opened.append(port) or real(port, *a, **k)
    )

    findings = {finding.name: finding.status for finding in doctor.examine()}
    assert findings["Yosys"] == findings["/made/up"] == "ok"
    assert "failed" not in findings.values() and not opened
    assert doctor.examine(os.ttyname(theirs))[-1].status == "ok"
    assert opened == [os.ttyname(theirs)]
    assert doctor.examine(str(tmp_path / "nothing"))[-1].status == "failed"
    os.close(ours)
    os.close(theirs)
