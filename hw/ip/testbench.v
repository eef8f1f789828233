// Feeds pixels.hex to the core, and checks every logit against logits.hex. Both streams stall at
// random. Run it in this folder; it prints PASS, or ends with an error:
//     iverilog -o testbench *.v && vvp testbench
`timescale 1ns / 1ps
module testbench;
    `include "sizes.vh"
    // Cycles without a beat on either stream, after which the core counts as stuck.
    parameter PATIENCE = 500000000;

    reg [PIXEL_BITS-1:0] pixels [0:FRAMES*PIXELS-1];
    reg [LOGIT_BITS-1:0] logits [0:FRAMES*CLASSES-1];
    integer sent = 0, received = 0, still = 0, seed = 1;

    reg clk = 0, rst = 1, s_valid = 0, m_ready = 0, waiting = 0;
    wire s_ready, m_valid, m_last;
    wire [LOGIT_BITS-1:0] m_data;
    wire took_pixel = s_valid && s_ready, took_logit = m_valid && m_ready;

`ifdef PROGRAM
    // A shared engine reads its program round and round, from two streams.
    reg [WORD_BITS-1:0] resident [0:RESIDENT_WORDS-1];
    reg [WORD_BITS-1:0] streamed [0:STREAMED_WORDS-1];
    integer resident_at = 0, streamed_at = 0;
    wire resident_ready, streamed_ready;
    initial $readmemh("resident.hex", resident);
    initial if (STREAMED_WORDS) $readmemh("streamed.hex", streamed);
    always @(posedge clk) if (!rst) begin
        if (resident_ready) resident_at <= (resident_at + 1) % RESIDENT_WORDS;
        if (streamed_ready) streamed_at <= (streamed_at + 1) % STREAMED_WORDS;
    end
`endif

    nearfab_core core (
        .clk(clk), .rst(rst),
`ifdef PROGRAM
        .resident_tdata(resident[resident_at]), .resident_tvalid(1'b1),
        .resident_tready(resident_ready),
        .streamed_tdata(streamed[streamed_at]), .streamed_tvalid(STREAMED_WORDS > 0),
        .streamed_tready(streamed_ready),
`endif
        .s_axis_tdata(s_valid ? pixels[sent] : {PIXEL_BITS{1'b0}}), .s_axis_tvalid(s_valid),
        .s_axis_tready(s_ready), .s_axis_tlast(sent % PIXELS == PIXELS - 1),
        .m_axis_tdata(m_data), .m_axis_tvalid(m_valid),
        .m_axis_tready(m_ready), .m_axis_tlast(m_last)
    );

    always #5 clk = !clk;

    initial begin
        $readmemh("pixels.hex", pixels);
        $readmemh("logits.hex", logits);
        if (^{pixels[FRAMES*PIXELS-1], logits[FRAMES*CLASSES-1]} === 1'bx)
            $fatal(1, "FAIL: pixels.hex and logits.hex must be in the working folder");
        repeat (2) @(posedge clk);
        rst <= 0;
    end

    always @(posedge clk) if (!rst) begin
        // A beat that has been offered stays until it is taken.
        if (!s_valid || s_ready) s_valid <= sent + took_pixel < FRAMES * PIXELS && $random(seed) % 4;
        m_ready <= $random(seed) % 4 != 0;
        sent <= sent + took_pixel;
        received <= received + took_logit;
        still <= took_pixel || took_logit ? 0 : still + 1;
        waiting <= m_valid && !m_ready;

        if (^{s_ready, m_valid} === 1'bx) $fatal(1, "FAIL: a handshake is undefined");
        if (waiting && !m_valid) $fatal(1, "FAIL: a logit was withdrawn before it was taken");
        if (m_valid && {m_last, m_data} !== {received % CLASSES == CLASSES - 1, logits[received]})
            $fatal(1, "FAIL: frame %0d, class %0d: got %h with TLAST %b, expected %h",
                   received / CLASSES, received % CLASSES, m_data, m_last, logits[received]);
        if (still == PATIENCE) $fatal(1, "FAIL: the core stopped after %0d logits", received);
        if (received == FRAMES * CLASSES) begin
            $display("PASS: %0d frames", FRAMES);
            $finish;
        end
    end
endmodule
