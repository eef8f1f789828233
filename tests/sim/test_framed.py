"""The IP core's wrapper, which recovers from frames of the wrong length."""

import subprocess

import numpy as np
import pytest

from nearfab.accelerator.planner import find_plan
from nearfab.core import reference
from nearfab.core.board import load_board
from nearfab.core.settings.firmware import FirmwareSettings
from nearfab.sim.test_bench import write_test_bench
from tests.strategies import random_images, random_network

BENCH = """
module bench;
  `include "sizes.vh"
  reg clk = 0, rst = 1, valid = 0, ready = 0;
  reg [PIXEL_BITS:0] beats [0:`BEATS];
  integer sent = 0, quiet = 0;
  wire taken, answers, last;
  wire [15:0] dropped;
  wire signed [LOGIT_BITS-1:0] logit;
  nearfab_framed framed(clk, rst, beats[sent][PIXEL_BITS:1], valid, beats[sent][0], taken,
                        logit, answers, last, ready, dropped);
  initial $readmemh("beats.hex", beats, 0, `BEATS - 1);
  always #1 clk = !clk;
  always @(posedge clk) begin
    rst <= 0;
    ready <= $random;
    quiet <= valid && taken || answers ? 0 : quiet + 1;
    if (valid && taken) sent <= sent + 1;
    if (!valid || taken) valid <= $random % 4 != 0 && sent + valid < `BEATS;
    if (answers && ready) $display("%0d", logit);
    if (quiet == `PATIENCE) begin $display("%0d", dropped); $finish; end
  end
endmodule
"""


@pytest.mark.needs("iverilog")
@pytest.mark.parametrize("seed", [7])
def test_only_frames_of_the_right_length_are_answered(seed, tmp_path):
    network = random_network(seed, blocks=2)
    goal = FirmwareSettings(max_multipliers=8, style="streaming")
    plan = find_plan(network, load_board("arty-a7-35t").chip, goal)
    plan.write(tmp_path)
    images = random_images(network.input_shape, 12)
    logits = reference.logits(network, images)
    write_test_bench(tmp_path, images, logits)

    size = np.prod(network.input_shape[:2])
    excess = np.array([0, -1, 0, 1, 0, 1 - size, size, 0, -3, 2 * size + 1, 0, 0])
    beats = []
    for image, more in zip(images, excess, strict=True):
        pixels = np.resize(image, (size + more, image.shape[2]))
        beats += [int.from_bytes(pixel.tobytes(), "little") << 1 for pixel in pixels]
        beats[-1] |= 1
    (tmp_path / "beats.hex").write_text("".join(f"{beat:x}\n" for beat in beats))
    (tmp_path / "bench.v").write_text(BENCH)
    sizes = [f"-DBEATS={len(beats)}", f"-DPATIENCE={3 * plan.latency_cycles + 100}"]
    sources = ["bench.v", "framed.v", "core.v"]
    subprocess.run(["iverilog", *sizes, "-o", "bench", *sources], cwd=tmp_path, check=True)
    printed = subprocess.check_output(["vvp", "bench"], cwd=tmp_path, text=True)

    *found, dropped = (int(line) for line in printed.splitlines() if "$finish" not in line)
    assert found == np.ldexp(logits[excess == 0], -plan.ports.logit_exponent).ravel().tolist()
    assert dropped == np.count_nonzero(excess)
