"""IceStorm's own timing of a bitstream, and a core that nextpnr is known to time wrongly."""

import re
import subprocess
from pathlib import Path

from tests.hardware.fake_core import PLAIN

CHIP_DATABASE = "/usr/share/fpga-icestorm/chipdb/chipdb-5k.txt"
_SLOW_PATH = """
  wire [31:0] products;
  (* keep *) reg [{bits}-1:0] sum;
  SB_MAC16 #(.A_REG(1), .B_REG(1), .TOP_8x8_MULT_REG(1), .BOT_8x8_MULT_REG(1), .MODE_8x8(1),
      .TOPOUTPUT_SELECT(2), .BOTOUTPUT_SELECT(2))
    dsp(.CLK(clk), .CE(1'b1), .A(total), .B(sum[{bits}-1 -: 16]), .O(products));
  wire [31:0] mixed = products ^ products >> 3 ^ products >> 7 ^ products >> 11 ^ products >> 13;
  always @(posedge clk) sum <= sum + ({addend});
endmodule
"""


def write_slow_core(folder, bits=40, addend="mixed"):
    """It answers as PLAIN does. Its longest path runs from a DSP through an adder of `bits`."""
    core = PLAIN.write(folder) / "core.v"
    core.write_text(
        core.read_text().replace("endmodule", _SLOW_PATH.format(bits=bits, addend=addend))
    )
    return folder


def icetime(bitstream, *options):
    text = bitstream.with_suffix(".asc")
    subprocess.run(["iceunpack", bitstream, text], check=True)
    command = ["icetime", "-d", "up5k", "-P", "sg48", *options, text]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def icetime_mhz(bitstream):
    return float(re.search(r"Total path delay: .*\(([\d.]+) MHz\)", icetime(bitstream, "-t"))[1])


def icetime_arrivals(bitstream, wires):
    """Picoseconds after the clock's edge, for those of the (x, y, name) that it times."""
    database = Path(CHIP_DATABASE).read_text()
    listed = set(icetime(bitstream, "-N").split())
    nets = {}
    for number, segments in re.findall(r"^\.net (\d+)\n((?:.+\n)+)", database, re.M):
        if f"net_{number}" in listed:
            for x, y, name in map(str.split, segments.splitlines()):
                if (wire := (int(x), int(y), name.replace("/", ":"))) in wires:
                    nets[f"net_{number}"] = wire
    reports = icetime(bitstream, *(word for net in nets for word in ("-T", net)))
    # A constant arrives at a negative time.
    found = re.findall(r"^ +([\d.]+) ns (net_\d+)\b(?!_)", reports, re.M)
    return {nets[net]: round(1000 * float(ns)) for ns, net in found if net in nets}
