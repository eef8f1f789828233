"""A bundle's Python and C drivers, against a simulated board."""

import ctypes
import json
import random
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from nearfab.board.bundle import write_bundle
from nearfab.board.c_header import c_header
from nearfab.board.protocol import DEVICE_FILE, DeviceInfo
from nearfab.core.board import load_board
from nearfab.core.certainty import Certainty
from nearfab.core.errors import BadInput
from nearfab.core.files import HW
from nearfab.core.preparation import Preparation
from nearfab.sim.board import SimulatedBoard
from nearfab.sim.pseudo_terminal import serve
from nearfab.sim.test_bench import write_test_bench
from tests.board.arduino import Sketch
from tests.hardware.fake_core import PLAIN, SLOW, SMALL_BUFFER
from tests.hardware.faults import KINDS, FaultyLine
from tests.hardware.frames import mixed_frames

BOARD = load_board("icebreaker")
CLASSES = ['"; */ ??/', "caf\u00e9 1\n", "back\\slash", "d", "e"]
RULE = Certainty(
    temperature=900,
    least_margin=500.01,
    least_logit=-300,
    least_structure=-7000,
    refused_structure=0,
)
OK, SILENT, DAMAGED, WRONG_DESIGN = range(4)

# Runs classify.py with nothing importable but the bundle and the packages that it lists.
SMALL_HOST = """
import runpy, sys
class Only:
    def find_spec(self, name, path, target=None):
        if name.split(".")[0] not in {*sys.stdlib_module_names, *ALLOWED} and name[0] != "_":
            raise ImportError(name)
ALLOWED = ["nearfab", *sys.argv.pop(1).split()]
sys.meta_path.insert(0, Only())
import nearfab, os
assert nearfab.__file__.startswith(os.getcwd())
runpy.run_path("classify.py", run_name="__main__")
"""


@pytest.fixture
def bundle_of(design_of, tmp_path):
    def write(core, *board, weights=None):
        run = shutil.copytree(design_of(core, *board).folder.parent, tmp_path / "run")
        images = core.images(3)
        if weights:
            (run / "bitstream" / "weights.bin").write_bytes(weights)
        write_test_bench(run / "rtl", images, core.logits(images))
        (run / "bitstream" / "top.bin").write_bytes(b"not routed")
        Preparation(shape=core.shape).save(run / "preparation.json")
        classes = CLASSES[: core.classes]
        return run, write_bundle(
            run, BOARD, run / "preparation.json", classes, RULE, tmp_path / "bundle"
        )

    return write


def test_a_bundle_runs_on_a_small_host_through_a_serial_port(bundle_of):
    (run, bundle), image = bundle_of(PLAIN), PLAIN.images(1, seed=5)
    Image.fromarray(image[0, ..., 0]).save(bundle / "a.png")

    def classify(packages, *arguments):
        command = [sys.executable, "-c", SMALL_HOST, packages, "--port", port, "--timeout", "80"]
        return subprocess.run([*command, *arguments], cwd=bundle, capture_output=True, text=True)

    with serve(run / "bitstream", BOARD) as port:
        tested = classify("numpy serial", "--self-test")
        assert tested.returncode == 0 and "All 3 test images" in tested.stderr, tested.stderr
        answer, logits = classify("numpy serial PIL", "--json", "a.png"), PLAIN.logits(image)[0]
        expected = {"file": "a.png", "label": CLASSES[logits.argmax()], "logits": list(logits)}
        _, (probability,), (sure,) = RULE.answers(image, logits[None])
        assert json.loads(answer.stdout) == expected | {"probability": probability, "sure": sure}
        np.savez(bundle / "vectors.npz", images=image, logits=[logits + 1])
        assert classify("numpy serial", "--self-test").returncode == 1


def test_a_bundle_loads_its_bitstream_and_its_weights(bundle_of, fake_program, tmp_path):
    bundle, script = (
        bundle_of(PLAIN, weights=b"numbers")[1],
        SMALL_HOST.replace("classify", "flash"),
    )
    fake_program("openFPGALoader", f'for file; do :; done; cat "$file" >> {tmp_path}/written')
    subprocess.run([sys.executable, "-c", script, ""], cwd=bundle, check=True)
    assert (tmp_path / "written").read_bytes() == b"not routednumbers"
    assert "0x100000" in (bundle / "README.md").read_text()
    fake_program("openFPGALoader", "echo Fail")
    assert subprocess.run([sys.executable, "-c", script, ""], cwd=bundle).returncode == 1


def test_the_c_header_makes_the_same_pixels_as_training(design_of, tmp_path):
    preparation = Preparation(shape=(1, 1, 3), ranges=((-1.1, 3e-7), (0, 510), (20, 21)), clip=True)
    info = DeviceInfo.load(design_of(PLAIN).folder / DEVICE_FILE)
    wrapper = "int pixel(double value, int channel) { return nearfab_pixel(value, channel); }"
    (tmp_path / "a.c").write_text(c_header(info, CLASSES, preparation, RULE) + wrapper)
    command = ["cc", "-shared", "-fPIC", f"-I{HW / 'c'}", "a.c", "-o", "a.so"]
    subprocess.run(command, cwd=tmp_path, check=True)
    pixel = ctypes.CDLL(tmp_path / "a.so").pixel

    low, high = np.array(preparation.ranges).T
    values = low + (high - low) * np.arange(-20, 531)[:, None] / 510
    found = [[pixel(ctypes.c_double(value), at) for at, value in enumerate(row)] for row in values]
    assert found == preparation.arrays(values[:, None, None])[:, 0, 0].tolist()


def test_a_bundle_replaces_nothing(bundle_of, tmp_path):
    (tmp_path / "bundle").mkdir()
    (tmp_path / "bundle" / "README.md").write_text("mine")
    with pytest.raises(BadInput, match="already exists"):
        bundle_of(PLAIN)
    assert (tmp_path / "bundle" / "README.md").read_text() == "mine"


class CDriver:
    """The bundle's C driver, with its port wired to a Pipe."""

    def __init__(self, bundle, pipe, timeout_ms):
        flags = ["-std=c99", "-Wall", "-Wextra", "-pedantic", "-Werror", "-O1", "-shared", "-fPIC"]
        sources = ["nearfab.c", Path(__file__).with_name("host.c")]
        subprocess.run(
            ["cc", *flags, "-I.", *sources, "-o", "host.so"], cwd=bundle / "c", check=True
        )
        self.library, self._pipe, self._received = ctypes.CDLL(bundle / "c" / "host.so"), pipe, []
        self._calls = (
            ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_uint8)(self._write),
            ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(self._read),
            ctypes.CFUNCTYPE(ctypes.c_uint32, ctypes.c_void_p)(lambda _: int(pipe.now() * 1000)),
            timeout_ms,
        )

    def open(self, damage_id=False):
        return self.library.host_open(*self._calls, damage_id)

    def classify(self, image, classes):
        logits = (ctypes.c_int64 * classes)()
        return self.library.host_classify(image.tobytes(), logits), np.array(logits) / 8

    def _write(self, _, byte):
        self._pipe.write(bytes([byte]))

    def _read(self, _):
        self._received = self._received or list(self._pipe.read())
        return self._received.pop(0) if self._received else -1


def test_the_c_driver_judges_as_predict_does(bundle_of):
    run, bundle = bundle_of(SLOW, *SMALL_BUFFER)
    board = SimulatedBoard.from_verilog(run / "bitstream")
    board.poll_seconds = 2e-6
    driver = CDriver(bundle, board, timeout_ms=1)
    assert driver.open() == OK
    images = mixed_frames(300, SLOW.shape)
    integers = np.random.default_rng(0).integers(-5, 4, (300, SLOW.classes)) * 4000
    integers[::2, 0] += 1
    expected, probability = RULE.answers(images, integers / 8), ctypes.c_double()
    for image, row, label, chance, sure in zip(images, integers, *expected, strict=True):
        found = driver.library.host_judge(image.tobytes(), row.tobytes(), ctypes.byref(probability))
        assert divmod(found, 2) == (label, sure)
        assert probability.value == pytest.approx(chance, abs=1e-6)
    assert 30 < expected.sure.sum() < 270


@pytest.mark.needs("c++")
@pytest.mark.parametrize("host", ["uart", "spi"])
def test_the_arduino_sketch_checks_the_board_and_answers(bundle_of, host):
    run, bundle = bundle_of(PLAIN, "icebreaker", 256, host)
    assert ("spi_sck" in (bundle / "README.md").read_text()) == (host == "spi")
    sketch = Sketch(bundle, SimulatedBoard.from_verilog(run / "bitstream"))
    images = PLAIN.images(1)
    (label,), _, (sure,) = RULE.answers(images, PLAIN.logits(images))
    answer = CLASSES[label] if sure else "not sure"
    assert sketch.run(loops=2) == f"The test image got the right logits.\n{answer}\n{answer}\n"


@pytest.mark.parametrize(("core", "faults"), [(PLAIN, 90), (SLOW, 9)], ids=["plain", "slow"])
def test_the_c_driver_is_exact_through_faults(bundle_of, core, faults):
    run, bundle = bundle_of(core, *SMALL_BUFFER)
    board = SimulatedBoard.from_verilog(run / "bitstream")
    # Far less than a byte takes, so that only credits hold the driver back.
    board.poll_seconds = 5e-7 if core is SLOW else 2e-6
    line = FaultyLine(board)
    driver = CDriver(bundle, line, timeout_ms=4 if core is SLOW else 1)
    assert driver.open(damage_id=True) == WRONG_DESIGN
    assert driver.open() == OK
    names = ctypes.POINTER(ctypes.c_char_p).in_dll(driver.library, "host_names")
    assert [name.decode() for name in names[: core.classes]] == CLASSES[: core.classes]

    images = core.images(faults)
    for seed, (image, expected) in enumerate(zip(images, core.logits(images), strict=True)):
        kind = KINDS[seed % len(KINDS)]
        line.strike(kind, random.Random(seed), image.size, core.classes * core.logit_bytes)
        status, logits = driver.classify(image, core.classes)
        assert line.struck
        assert status == (SILENT if kind == "dead" else OK)
        assert kind == "dead" or (logits == expected).all()
        assert (
            kind == "dead"
            or driver.library.host_best(np.int64(logits * 8).tobytes()) == logits.argmax()
        )
