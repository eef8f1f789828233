"""A tiny core whose answer depends on every program word that it reads, and on their order."""

from dataclasses import dataclass

import numpy as np

from nearfab.core import ports
from nearfab.core.ports import CorePorts, ProgramPorts

# A frame is one pixel. It reads 8 words of each part for each step of the pixel's value, or none
# of the streamed part if that is odd, and answers with a sum for each part. It pauses at random
# if the pixel is 128 or more.
VERILOG = """
module nearfab_core(input clk, rst,
    input [7:0] s_axis_tdata, input s_axis_tvalid, s_axis_tlast, output s_axis_tready,
    output [31:0] m_axis_tdata, output m_axis_tvalid, m_axis_tlast, input m_axis_tready,
    input [{bits}-1:0] resident_tdata, streamed_tdata, input resident_tvalid, streamed_tvalid,
    output resident_tready, streamed_tready);
  reg [31:0] resident, streamed;
  reg [{bits}-1:0] resident_word, streamed_word;
  reg [12:0] resident_left, streamed_left;
  reg [14:0] random;
  reg [1:0] got;
  reg busy, pauses, done, second, resident_go, streamed_go;
  assign s_axis_tready = !busy;
  assign resident_tready = resident_go && !resident_left[12];
  assign streamed_tready = streamed_go && !streamed_left[12];
  assign m_axis_tvalid = done;
  assign m_axis_tlast = second;
  assign m_axis_tdata = second ? streamed : resident;
  wire [1:0] takes = {{streamed_tvalid && streamed_tready, resident_tvalid && resident_tready}};
  always @(posedge clk) begin
    random <= {{random, random[14] ~^ random[13]}};
    resident_go <= !pauses || random[0];
    streamed_go <= !pauses || random[14:11] == 0;
    {{got, resident_word, streamed_word}} <= {{takes, resident_tdata, streamed_tdata}};
    if (takes[0]) resident_left <= resident_left - 1;
    if (takes[1]) streamed_left <= streamed_left - 1;
    if (got[0]) resident <= {{resident, resident[31]}} ^ {resident_folded};
    if (got[1]) streamed <= {{streamed, streamed[31]}} ^ {streamed_folded};
    done <= busy && resident_left[12] && streamed_left[12] && !(second && m_axis_tready);
    if (done && m_axis_tready) {{second, busy}} <= {{2{{!second}}}};
    if (!busy && s_axis_tvalid) begin
      {{busy, pauses, resident, streamed}} <= {{1'b1, s_axis_tdata[7], 64'b0}};
      resident_left <= {{s_axis_tdata, 3'b111}};
      streamed_left <= s_axis_tdata[0] ? -1 : {{s_axis_tdata[6:0], 3'b111}} | {blank_words} - 1;
    end
    if (rst) {{busy, done, second, random}} <= 0;
    if (rst) {{resident_left, streamed_left}} <= -1;
  end
endmodule
"""


@dataclass(frozen=True)
class ReadingCore:
    board: str
    program: ProgramPorts
    resident_words: int = 37
    streamed_words: int = 1000
    seed: int = 0
    logit_exponent: int = 0
    least_words: int = 512
    """Of the streamed part, in a frame that reads it: a power of two, up to 4,096."""

    def parts(self):
        random = np.random.default_rng(self.seed)
        units = self.program.word_bytes // 4
        sizes = (self.resident_words, self.streamed_words)
        return [random.integers(0, 2**32, (size, units), "<u4") for size in sizes]

    def write(self, folder):
        folder.mkdir(parents=True, exist_ok=True)
        bits = 8 * self.program.word_bytes
        folded = {
            f"{part}_folded": " ^ ".join(
                f"{part}_word[{low} +: 32] >> {low // 32}" for low in range(0, bits, 32)
            )
            for part in ("resident", "streamed")
        }
        verilog = VERILOG.format(bits=bits, blank_words=self.least_words, **folded)
        (folder / ports.CORE_VERILOG).write_text(verilog)
        described = CorePorts(
            shape=(1, 1, 1),
            classes=2,
            logit_bytes=4,
            logit_exponent=self.logit_exponent,
            program=self.program,
        )
        (folder / ports.CORE_PORTS).write_text(described.model_dump_json())
        names = (ports.RESIDENT_PROGRAM, ports.STREAMED_PROGRAM)
        for name, part in zip(names, self.parts(), strict=True):
            (folder / name).write_bytes(part.tobytes())
        return folder

    def images(self, count, seed=0):
        pixels = np.random.default_rng(seed).integers(0, 256, (count, 1, 1, 1), np.uint8)
        return pixels | (self.streamed_words == 0)

    def logits(self, images):
        """From a reset on."""
        columns = []
        for is_streamed, part in enumerate(self.parts()):
            words = np.bitwise_xor.reduce(part >> np.arange(part.shape[1]), axis=1).tolist()
            at, sums = 0, []
            for pixel in images.ravel().tolist():
                count = 8 * pixel + 8
                if is_streamed:
                    count = 0 if pixel % 2 else (8 * (pixel % 128) | self.least_words - 1) + 1
                total = 0
                for index in range(at, at + count):
                    total = (total << 1 | total >> 31) % 2**32 ^ words[index % len(words)]
                at += count
                sums.append(total)
            columns.append(np.array(sums, np.uint32).view(np.int32))
        return np.ldexp(np.stack(columns, axis=1).astype(float), self.logit_exponent)


FROM_FLASH = ReadingCore(
    "icebreaker",
    ProgramPorts(
        word_bytes=4,
        resident_words=16384,
        in_spram=True,
        streamed_from="flash",
        cycles_per_word=8,
        prefetch_words=256,
    ),
)
FROM_SDRAM = ReadingCore(
    "ulx3s-25f",
    ProgramPorts(
        word_bytes=8,
        resident_words=1200,
        in_spram=False,
        streamed_from="sdram",
        cycles_per_word=4.25,
        prefetch_words=64,
    ),
    resident_words=1100,
)
