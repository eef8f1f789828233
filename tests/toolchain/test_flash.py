import shutil

import pytest

from nearfab.core.board import BOARDS, load_board
from nearfab.core.errors import BadInput, NearfabError
from nearfab.toolchain.flash import flash

# How ecppack starts a bitstream, without and with --bootaddr.
PLAIN = bytes.fromhex("ffffffffbdb3ffffffff3b000000e2000000411130432200000040000000")
BOOTLOADER = PLAIN[:-4] + bytes.fromhex("40100000")
WRITTEN = "Erasing: 100.00%\nDone\nWriting: 100.00%\nDone\nVerifying write (May take time)\nDone\n"


@pytest.fixture
def load(fake_program, tmp_path):
    """Flashes with a loader that finds `head` in the flash. Returns its calls, and the message."""
    folder = tmp_path / "error" / "bitstream"
    folder.mkdir(parents=True)
    for name in ("top.bin", "top.bit", "top.fs"):
        (folder / name).write_bytes(b"a design")

    def run(board, target=None, *, weights=False, head=b"", script=""):
        if weights:
            (folder / "weights.bin").write_bytes(b"weights")
        (tmp_path / "head").write_bytes(head and head.ljust(4096, b"\xff"))
        fake_program(
            "openFPGALoader",
            f"""echo "$@" >> "{tmp_path}/calls"
            for file; do :; done
            case "$*" in *--dump-flash*) cp "{tmp_path}/head" "$file"; exit;; esac
            echo "Open file $file DONE"
            {script}""",
        )
        said = flash(folder, load_board(board), target)
        return calls(), said

    def calls():
        lines = (tmp_path / "calls").read_text().replace(f"{folder}/", "").splitlines()
        return [line for line in lines if "--dump-flash" not in line]

    run.calls, run.folder = calls, folder
    return run


@pytest.mark.parametrize(
    ("board", "target", "arguments"),
    [
        ("icebreaker", None, "--board ice40_generic --verify --write-flash top.bin"),
        ("upduino3", "flash", "--board ice40_generic --cable ft232 --verify --write-flash top.bin"),
        ("ulx3s-85f", None, "--board ulx3s --write-sram top.bit"),
        ("tangnano9k", "flash", "--board tangnano9k --verify --write-flash top.fs"),
    ],
)
def test_the_loader_gets_the_right_arguments(load, board, target, arguments):
    calls, said = load(board, target)
    assert calls == [arguments]
    assert ("RAM" in said) == ("sram" in arguments)


@pytest.mark.parametrize(
    "text",
    [
        "Reset and Wait for CDONE:\nFail",
        "Wait for CDONE FAIL",
        "Verification failed at 256",
        "Error: block protection is set",
        "flash overflow",
        "CRC check : FAIL",
        "Fails to send packet LIBUSB_ERROR_IO",
    ],
)
@pytest.mark.parametrize("stream", ["", ">&2"])
def test_a_failure_that_is_only_printed_fails(load, text, stream):
    with pytest.raises(NearfabError, match=text.splitlines()[-1]):
        load("icebreaker", weights=True, script=f'echo "{WRITTEN}{text}" {stream}; exit 0')
    assert len(load.calls()) == 1


def test_a_dfu_bootloader_may_leave_once_it_has_the_file(load):
    script = "echo Done; echo Error: fail to get status -9; echo LIBUSB_ERROR_PIPE"
    assert "Wrote" in load("orangecrab-25f", script=script)[1]


def test_flash_failures_say_what_to_do(load, monkeypatch):
    with pytest.raises(NearfabError, match=r"unable to open ftdi device.*plugged in"):
        load("icebreaker", script="echo unable to open ftdi device >&2; exit 1")
    with pytest.raises(BadInput, match="--to flash"):
        load("icebreaker", "ram")
    with pytest.raises(BadInput, match="describes none"):
        load("upduino3", weights=True)
    monkeypatch.setattr(shutil, "which", lambda name: None)
    with pytest.raises(BadInput, match="apt install openfpgaloader"):
        load("icebreaker")


def test_weights_follow_a_bitstream_into_the_flash(load):
    calls, said = load("icebreaker", weights=True, script=f'echo "{WRITTEN}"')
    assert [call.partition("--verify ")[2] for call in calls] == [
        "--write-flash top.bin",
        "--offset 0x100000 --write-flash weights.bin",
    ]
    assert "weights.bin" in said


def test_weights_go_before_a_bitstream_in_ram_even_if_the_flash_cannot_start(load):
    blank = f'case "$*" in *weights.bin) echo "{WRITTEN}Refresh: FAIL"; exit 1;; esac'
    assert load("ulx3s-85f", weights=True, script=blank)[0] == [
        "--board ulx3s --verify --offset 0x460000 --write-flash weights.bin",
        "--board ulx3s --write-sram top.bit",
    ]
    with pytest.raises(NearfabError, match="Verification failed"):
        load("ulx3s-85f", script=blank.replace("Refresh", "Verification failed at 3\nRefresh"))
    with pytest.raises(NearfabError, match="Refresh: FAIL"):
        load("ulx3s-85f", "flash", script=blank)


@pytest.mark.parametrize(
    ("head", "spared"),
    [(b"\xff", False), (PLAIN, False), (BOOTLOADER, True), (b"unknown", True), (b"", True)],
    ids=["blank", "design", "bootloader", "unknown", "unreadable"],
)
def test_the_start_of_the_flash_is_written_only_if_it_holds_no_bootloader(load, head, spared):
    (call,), said = load("ulx3s-25f", "flash", head=head)
    assert ("--offset 0x200000" in call) == ("--offset" in call) == ("bootloader" in said) == spared


def test_an_older_copy_of_the_board_file_spares_the_bootloader_too(load, tmp_path):
    text = (BOARDS / "ulx3s-25f.toml").read_text()
    (tmp_path / "mine.toml").write_text(text.replace("bootloader_bytes", "# bootloader_bytes"))
    assert "0x200000" in load(tmp_path / "mine.toml", "flash", head=BOOTLOADER)[0][0]


def test_a_bitstream_never_overwrites_its_weights(load):
    (load.folder / "top.bit").write_bytes(bytes(2**20 + 1))
    with pytest.raises(BadInput, match="would reach the weights"):
        load("ulx3s-25f", "flash", weights=True, head=BOOTLOADER)
    assert load.calls() == []
