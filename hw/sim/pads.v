// The I/O cells at the memories' pins, for gate-level simulation. Each ends in a nearfab_pad,
// which sim/pads.py joins to the models of the memories.

// LEVEL and LATE are what it drives in the first and the second half of a cycle.
(* blackbox, keep *)
module nearfab_pad(input PIN, LEVEL, LATE, DRIVE);
endmodule

// With its output and its enable registered, as nearfab uses it.
module SB_IO (
    inout PACKAGE_PIN,
    input INPUT_CLK, OUTPUT_CLK, OUTPUT_ENABLE, D_OUT_0, D_OUT_1, CLOCK_ENABLE, LATCH_INPUT_VALUE,
    output D_IN_0, D_IN_1
);
    parameter [5:0] PIN_TYPE = 0;
    reg level = 0, drive = 0, found = 0;
    always @(posedge OUTPUT_CLK) {level, drive} <= {D_OUT_0, OUTPUT_ENABLE};
    always @(posedge INPUT_CLK) found <= PACKAGE_PIN;
    assign D_IN_0 = PIN_TYPE[0] ? PACKAGE_PIN : found;
    wire first = PIN_TYPE[3:2] == 2'b10 ? D_OUT_0 : level ^ PIN_TYPE[3];
    // At double rate, the falling edge takes D_OUT_1 as the rising one left it.
    nearfab_pad pad(PACKAGE_PIN, first, PIN_TYPE[3:2] ? first : D_OUT_1,
        PIN_TYPE[5] ? (PIN_TYPE[4] ? drive : OUTPUT_ENABLE) : PIN_TYPE[4]);
endmodule

// For the ECP5's TRELLIS_IO, whose registers are cells of their own.
module nearfab_buffer(inout B, input I, T, output O);
    parameter DIR = "INPUT";
    assign O = B;
    if (DIR == "BIDIR") nearfab_pad pad(B, I, I, !T);
    else if (DIR == "OUTPUT") assign B = I;
endmodule
