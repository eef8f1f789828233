// The weight store between a core that stalls at random and other people's models of the memories.
// Its pins have the delays of the FPGA's I/O cells. It prints one line that starts with "result".
`timescale 1ns / 1ps

module bench;
    reg clk = 0, rst = 1, core_rst = 1;
    always #(`PERIOD / 2.0) clk = !clk;

    wire [2:0] verdict;
    wire [`WORD_BITS-1:0] resident, streamed;
    wire resident_valid, streamed_valid;
    reg resident_ready = 0, streamed_ready = 0;
    wire select, clock, ras, cas, write, mask, dq_oe;
    wire [3:0] io_o, io_oe;
    wire [1:0] bank;
    wire [12:0] address;
    wire [15:0] dq_o;
    reg [3:0] io_i = 0;
    reg [15:0] dq_i = 0;
    nearfab_store store(
        .clk(clk), .rst(rst), .core_rst(core_rst), .engine(32'd`ENGINE), .verdict(verdict),
        .core_resident_tdata(resident), .core_resident_tvalid(resident_valid),
        .core_resident_tready(resident_ready), .core_streamed_tdata(streamed),
        .core_streamed_tvalid(streamed_valid), .core_streamed_tready(streamed_ready),
`ifdef SDRAM
        .sdram_ras(ras), .sdram_cas(cas), .sdram_write(write), .sdram_mask(mask), .sdram_bank(bank),
        .sdram_address(address), .sdram_data_o(dq_o), .sdram_data_oe(dq_oe), .sdram_data_i(dq_i),
`endif
        .flash_select(select), .flash_clock(clock), .flash_data_o(io_o), .flash_data_oe(io_oe),
        .flash_data_i(io_i));

    reg cs_n = 1, sck = 0, pulse = 0;
    reg [3:0] io_level = 0, io_drive = 0, io_seen;
    tri1 [3:0] io;
    bufif1 io_driver [3:0] (io, io_level, io_drive);
    always @(io) io_seen <= #`INPUT_DELAY io;
    always @(posedge clk) begin
        {cs_n, io_level, io_drive} <= #`OUTPUT_DELAY {!select, io_o, io_oe};
        sck <= #`SCK_DELAY clock && !`FULL_RATE;
        pulse <= clock;
        io_i <= io_seen;
    end
    always @(negedge clk) if (`FULL_RATE) sck <= #`SCK_DELAY pulse;
    flash_model flash(cs_n, sck, io);

`ifdef SDRAM
    reg sdram_clk = 0, ras_n = 1, cas_n = 1, we_n = 1, dqm = 1, dq_drive = 0;
    reg [1:0] ba = 0;
    reg [12:0] a = 0;
    reg [15:0] dq_level, dq_seen;
    wire [15:0] dq = dq_drive ? dq_level : 16'bz;
    always @(clk) sdram_clk <= #(`PERIOD + `SDRAM_CLOCK_DELAY) clk;
    always @(dq) dq_seen <= #`INPUT_DELAY dq;
    always @(posedge clk) begin
        {ras_n, cas_n, we_n, dqm, ba, a, dq_level, dq_drive} <= #`OUTPUT_DELAY
            {!ras, !cas, !write, mask, bank, address, dq_o, dq_oe};
        dq_i <= dq_seen;
    end
    sdram_model sdram(sdram_clk, ras_n, cas_n, we_n, dqm, ba, a, dq);
`endif

    reg [`WORD_BITS-1:0] resident_words [0:`RESIDENT_WORDS-1], streamed_words [0:`STREAMED_WORDS-1];
    integer resident_at, streamed_at, words = 0, wrong = 0, session;
    always @(posedge clk) begin
        // The first session never stalls. The second fills the FIFO.
        resident_ready <= session == 0 || $random % 2 == 0;
        streamed_ready <= session == 0 || $random % 12 == 0;
        if (core_rst) {resident_at, streamed_at} = 0;
        if (!core_rst && resident_valid && resident_ready) begin
            wrong = wrong + (resident !== resident_words[resident_at % `RESIDENT_WORDS]);
            resident_at = resident_at + 1;
            words = words + 1;
        end
        if (!core_rst && streamed_valid && streamed_ready) begin
            wrong = wrong + (streamed !== streamed_words[streamed_at % `STREAMED_WORDS]);
            streamed_at = streamed_at + 1;
            words = words + 1;
        end
    end

    task finish;
        begin
            $display("result %0d %0d %0d %0d", verdict, session, words, wrong);
            $finish;
        end
    endtask

    initial begin
        $readmemh("resident.hex", resident_words);
        $readmemh("streamed.hex", streamed_words);
        session = 0;
        repeat (20) @(posedge clk);
        rst <= 0;
        wait (verdict !== 0);
        while (session < 2 && verdict === 1) begin
            @(posedge clk) core_rst <= 0;
            wait (streamed_at > `STREAMED_WORDS * 3 / 2);
            @(posedge clk) core_rst <= 1;
            repeat (4) @(posedge clk);
            session = session + 1;
        end
        finish;
    end
    initial #(`PERIOD * `MOST_CYCLES) finish;
endmodule
