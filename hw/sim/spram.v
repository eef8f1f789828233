// The UltraPlus's single-port RAM, always powered. Yosys's own model has a power-off loop over
// every word, which it cannot read quickly. The output is undefined after a write.
module SB_SPRAM256KA (
    input CLOCK, CHIPSELECT, WREN, STANDBY, SLEEP, POWEROFF,
    input [13:0] ADDRESS,
    input [3:0] MASKWREN,
    input [15:0] DATAIN,
    output [15:0] DATAOUT
);
    reg [15:0] words [0:16383];
    reg [15:0] word;
    reg defined = 0;
    wire on = POWEROFF && !SLEEP && !STANDBY;
    integer nibble;
`ifdef __ICARUS__
    // A core may multiply an unwritten word by zero, which four-state logic takes for unknown.
    integer at;
    initial for (at = 0; at < 16384; at = at + 1) words[at] = 0;
`endif
    always @(posedge CLOCK) if (on && CHIPSELECT) begin
        word <= words[ADDRESS];
        defined <= !WREN;
        for (nibble = 0; nibble < 4; nibble = nibble + 1)
            if (WREN && MASKWREN[nibble]) words[ADDRESS][4 * nibble +: 4] <= DATAIN[4 * nibble +: 4];
    end
    assign DATAOUT = on && defined ? word : 16'hdead;
endmodule
