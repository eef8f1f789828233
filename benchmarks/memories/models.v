// Gives the models of cocotbext-qspi and LiteDRAM the pins and the output delays of real parts.
`timescale 1ns / 1ps

module flash_model(input cs_n, sck, inout [3:0] io);
    // The model answers at once, so it works behind a buffer: valid 7 ns after SCK falls.
    wire [3:0] inner = chip.driving ? 4'bz : io;
    reg [3:0] answer = 4'bz;
    assign io = answer;
    always @(negedge sck or posedge cs_n) #0.1 begin
        answer <= #1.4 !chip.driving ? 4'bz : chip.lanes == 4 ? 4'bx : 4'bzzxz;
        answer <= #6.9 !chip.driving ? 4'bz : chip.lanes == 4 ? inner : {2'bz, inner[1], 1'bz};
    end
    // This model drives IO0 in single-line mode too, which only `inner` sees.
    qspi_flash #(.MEM_DEPTH(`FLASH_BYTES), .DUMMY(4)) chip(sck, cs_n, inner);
    initial #1 begin
        $readmemh("weights.hex", chip.memory);
        chip.powered_up = 0;
    end
endmodule

`ifdef SDRAM
module sdram_model(input clk, ras_n, cas_n, we_n, dqm, input [1:0] ba, input [12:0] a,
    inout [15:0] dq);
    wire [15:0] word;
    wire valid;
    reg [15:0] answer = 16'bz;
    assign dq = answer;
    // Held for 2.5 ns after the clock's edge, and valid 5.4 ns after it.
    always @(posedge clk) #0.1 begin
        answer <= #2.4 valid ? 16'bx : 16'bz;
        answer <= #5.3 valid ? word : 16'bz;
    end
    litedram chip(.sys_clk(clk), .sys_rst(1'b0), .cs_n(1'b0), .ras_n(ras_n), .cas_n(cas_n),
        .we_n(we_n), .bank(ba), .address(a[10:0]), .wrdata(dq), .wrdata_mask({2{dqm}}),
        .rddata(word), .rddata_valid(valid));
endmodule
`endif
