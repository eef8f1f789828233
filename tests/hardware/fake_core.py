"""A tiny core with a known answer and known timing, so that the link is tested alone."""

from dataclasses import dataclass

import numpy as np

from nearfab.core.ports import CORE_PORTS, CORE_VERILOG, CorePorts

VERILOG = """
module nearfab_core(input clk, rst,
    input [{pixel_bits}-1:0] s_axis_tdata, input s_axis_tvalid, s_axis_tlast, output s_axis_tready,
    output [{logit_bits}-1:0] m_axis_tdata, output m_axis_tvalid, m_axis_tlast,
    input m_axis_tready);
  reg [{logit_bits}-1:0] total;
  reg [15:0] pixel, logit;
  reg [19:0] pause;
  reg answering;
  assign s_axis_tready = !answering;
  assign m_axis_tvalid = answering && pause == 0;
  assign m_axis_tlast = logit == {classes} - 1;
  assign m_axis_tdata = total;
  always @(posedge clk)
    if (rst) {{total, pixel, logit, pause, answering}} <= 0;
    else if (!answering) begin
      if (s_axis_tvalid) begin
        if (pixel < {used}) total <= 3 * total + s_axis_tdata;
        pixel <= pixel == {pixels} - 1 ? 0 : pixel + 1;
        if (pixel == {used} - 1) {{answering, pause}} <= {{1'b1, 20'd{pause}}};
      end
    end else if (pause != 0) pause <= pause - 1;
    else if (m_axis_tready) begin
      total <= 5 * total + 1;
      logit <= logit + 1;
      if (m_axis_tlast) {{total, logit, answering}} <= 0;
    end
endmodule
"""


@dataclass(frozen=True)
class StandIn:
    shape: tuple[int, int, int] = (6, 6, 1)
    classes: int = 3
    logit_bytes: int = 2
    pause: int = 20
    """Cycles for which it takes no pixel and gives no logit."""
    unused: int = 0
    """Pixels that come after the answer, as when a pool drops the last row."""

    @property
    def pixels(self):
        return self.shape[0] * self.shape[1]

    @property
    def interval(self):
        return self.pixels + self.pause + self.classes

    @property
    def latency(self):
        return self.interval - self.unused - 1

    def write(self, folder):
        folder.mkdir(parents=True, exist_ok=True)
        sizes = {"pixel_bits": 8 * self.shape[2], "logit_bits": 8 * self.logit_bytes}
        sizes |= {"pixels": self.pixels, "used": self.pixels - self.unused}
        (folder / CORE_VERILOG).write_text(VERILOG.format(**sizes, **vars(self)))
        ports = CorePorts(
            shape=self.shape, classes=self.classes, logit_bytes=self.logit_bytes, logit_exponent=-3
        )
        (folder / CORE_PORTS).write_text(ports.model_dump_json())
        return folder

    def images(self, count, seed=0):
        return np.random.default_rng(seed).integers(0, 256, (count, *self.shape), np.uint8)

    def logits(self, images):
        bits = 8 * self.logit_bytes
        words = images.reshape(len(images), self.pixels, -1) @ 256 ** np.arange(self.shape[2])
        total = np.zeros(len(images), np.int64)
        for word in words.T[: self.pixels - self.unused]:
            total = (3 * total + word) % 2**bits
        rows = []
        for _ in range(self.classes):
            rows.append(total - (total >> bits - 1 << bits))
            total = (5 * total + 1) % 2**bits
        return np.stack(rows, axis=1) / 8


# Each is compiled once, so the tests share these few.
PLAIN = StandIn(shape=(12, 12, 1))
# Its colour frames are far larger than the buffer, and it is slower than the link.
SLOW = StandIn(shape=(16, 16, 3), classes=5, logit_bytes=3, pause=50_000, unused=100)
SMALL_BUFFER = ("icebreaker", 256)
# Its replies are longer than its requests.
TALKATIVE = StandIn(shape=(1, 1, 1), classes=40, logit_bytes=5, pause=0)
