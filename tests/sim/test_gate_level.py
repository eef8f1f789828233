"""The gate-level simulator and nearfab's own cell models, against simulation of the Verilog."""

import pytest

from nearfab.core.board import load_board
from nearfab.shell import bitstream
from nearfab.shell.design import write_design
from nearfab.sim import gate_level
from nearfab.sim.core import CoreSimulation
from nearfab.sim.test_bench import VECTORS, write_test_bench
from tests.hardware.fake_core import StandIn

# Each pixel is written to a RAM and read back later, and looks a word up in a ROM.
MEMORY = """
  (* ram_style = "{style}" *) reg [{width}-1:0] ram{n} [0:{depth}-1];
  (* rom_style = "block" *) reg [{width}-1:0] rom{n} [0:{depth}-1];
  reg [{width}-1:0] old{n}, word{n};
  wire [{bits}-1:0] at{n} = pixel * {stride}, before{n} = (pixel - 1'b1) * {stride};
  initial for (i = 0; i < 16; i = i + 1)
    rom{n}[i * {stride} % {depth}] = 64'h9E3779B97F4A7C15 >> 3 * i;
  always @(posedge clk) if (s_axis_tvalid && s_axis_tready) begin
    ram{n}[at{n}] <= {{5{{s_axis_tdata}}}};
    old{n} <= ram{n}[before{n}];
    word{n} <= rom{n}[at{n}];
  end
"""
SHAPES = {
    "icebreaker": [(2, 11), (3, 10), (5, 9), (16, 8)],
    "ulx3s-25f": [(1, 14), (2, 13), (4, 12), (9, 11), (17, 10), (36, 9), (6, 4)],
}


@pytest.mark.parametrize("name", SHAPES)
def test_every_shape_of_block_ram(name, tmp_path):
    core, board = StandIn(shape=(4, 4, 1), logit_bytes=5), load_board(name)
    memories = [
        MEMORY.format(
            n=n,
            width=width,
            bits=bits,
            depth=2**bits,
            stride=2**bits // 16 | 1,
            style="block" if bits > 4 else "distributed",
        )
        for n, (width, bits) in enumerate(SHAPES[name])
    ]
    # The first words of a frame come from the one before it, so they are left out.
    words = " ^ ".join(f"old{n} ^ word{n}" for n in range(len(memories)))
    verilog = (core.write(tmp_path) / "core.v").read_text()
    verilog = verilog.replace("+ s_axis_tdata;", f"+ (pixel > 1 ? {words} : 0);")
    verilog = verilog.replace("  always", f"integer i;{''.join(memories)}  always", 1)
    (tmp_path / "core.v").write_text(verilog)
    images = core.images(4)
    logits = CoreSimulation(tmp_path).run(images).logits
    assert len(set(logits[:, 0])) == len(images)
    write_test_bench(tmp_path, images, logits)

    bitstream.synthesise(write_design(tmp_path, board, tmp_path))
    gate_level.check_netlist(tmp_path, board, tmp_path / VECTORS)
