// The ECP5's multiplier and block RAM, in the modes that nearfab uses. Yosys has no models of them.

module MULT18X18D (
    input A17, A16, A15, A14, A13, A12, A11, A10, A9, A8, A7, A6, A5, A4, A3, A2, A1, A0,
    input B17, B16, B15, B14, B13, B12, B11, B10, B9, B8, B7, B6, B5, B4, B3, B2, B1, B0,
    input C17, C16, C15, C14, C13, C12, C11, C10, C9, C8, C7, C6, C5, C4, C3, C2, C1, C0,
    input SIGNEDA, SIGNEDB, SOURCEA, SOURCEB,
    output P35, P34, P33, P32, P31, P30, P29, P28, P27, P26, P25, P24, P23, P22, P21, P20, P19, P18,
        P17, P16, P15, P14, P13, P12, P11, P10, P9, P8, P7, P6, P5, P4, P3, P2, P1, P0
);
    wire signed [18:0] a = {SIGNEDA & A17, A17, A16, A15, A14, A13, A12, A11, A10, A9, A8, A7, A6,
        A5, A4, A3, A2, A1, A0};
    wire signed [18:0] b = {SIGNEDB & B17, B17, B16, B15, B14, B13, B12, B11, B10, B9, B8, B7, B6,
        B5, B4, B3, B2, B1, B0};
    assign {P35, P34, P33, P32, P31, P30, P29, P28, P27, P26, P25, P24, P23, P22, P21, P20, P19,
        P18, P17, P16, P15, P14, P13, P12, P11, P10, P9, P8, P7, P6, P5, P4, P3, P2, P1, P0} = a *
        b;
endmodule

// Where a port of WIDTH bits lies in a row of four 9-bit bytes. Narrow ports skip each ninth bit.
module dp16kd_port #(parameter WIDTH = 18) (
    input [13:0] address,
    input [35:0] row, data,
    output [35:0] read, written
);
    wire [5:0] place = WIDTH == 36 ? 0 : (address[4] ? 18 : 0) + (WIDTH < 18 && address[3] ? 9 : 0)
        + (WIDTH < 9 ? address[2:0] & -WIDTH : 0);
    // On the wide ports, the low address bits are byte enables.
    wire [35:0] bytes = {{9{address[3]}}, {9{address[2]}}, {9{address[1]}}, {9{address[0]}}};
    wire [35:0] field = ~(~36'b0 << WIDTH);
    wire [35:0] mask = (WIDTH < 18 ? field : field & bytes) << place;
    assign read = row >> place & field;
    assign written = row & ~mask | data << place & mask;
endmodule

module DP16KD (
    input CLKA, CEA, OCEA, WEA, RSTA, CSA2, CSA1, CSA0,
    input ADA13, ADA12, ADA11, ADA10, ADA9, ADA8, ADA7, ADA6, ADA5, ADA4, ADA3, ADA2, ADA1, ADA0,
    input DIA17, DIA16, DIA15, DIA14, DIA13, DIA12, DIA11, DIA10, DIA9, DIA8, DIA7, DIA6, DIA5,
        DIA4, DIA3, DIA2, DIA1, DIA0,
    output DOA17, DOA16, DOA15, DOA14, DOA13, DOA12, DOA11, DOA10, DOA9, DOA8, DOA7, DOA6, DOA5,
        DOA4, DOA3, DOA2, DOA1, DOA0,
    input CLKB, CEB, OCEB, WEB, RSTB, CSB2, CSB1, CSB0,
    input ADB13, ADB12, ADB11, ADB10, ADB9, ADB8, ADB7, ADB6, ADB5, ADB4, ADB3, ADB2, ADB1, ADB0,
    input DIB17, DIB16, DIB15, DIB14, DIB13, DIB12, DIB11, DIB10, DIB9, DIB8, DIB7, DIB6, DIB5,
        DIB4, DIB3, DIB2, DIB1, DIB0,
    output DOB17, DOB16, DOB15, DOB14, DOB13, DOB12, DOB11, DOB10, DOB9, DOB8, DOB7, DOB6, DOB5,
        DOB4, DOB3, DOB2, DOB1, DOB0
);
    parameter DATA_WIDTH_A = 18, DATA_WIDTH_B = 18, WRITEMODE_A = "NORMAL", WRITEMODE_B = "NORMAL";
    parameter REGMODE_A = "NOREG", REGMODE_B = "NOREG", CSDECODE_A = "0b000", CSDECODE_B = "0b000";
    parameter RESETMODE = "SYNC", ASYNC_RESET_RELEASE = "SYNC", GSR = "AUTO";
    parameter CLKAMUX = "CLKA", CLKBMUX = "CLKB";
    parameter [319:0] INITVAL_00=0, INITVAL_01=0, INITVAL_02=0, INITVAL_03=0, INITVAL_04=0,
        INITVAL_05=0, INITVAL_06=0, INITVAL_07=0, INITVAL_08=0, INITVAL_09=0, INITVAL_0A=0,
        INITVAL_0B=0, INITVAL_0C=0, INITVAL_0D=0, INITVAL_0E=0, INITVAL_0F=0, INITVAL_10=0,
        INITVAL_11=0, INITVAL_12=0, INITVAL_13=0, INITVAL_14=0, INITVAL_15=0, INITVAL_16=0,
        INITVAL_17=0, INITVAL_18=0, INITVAL_19=0, INITVAL_1A=0, INITVAL_1B=0, INITVAL_1C=0,
        INITVAL_1D=0, INITVAL_1E=0, INITVAL_1F=0, INITVAL_20=0, INITVAL_21=0, INITVAL_22=0,
        INITVAL_23=0, INITVAL_24=0, INITVAL_25=0, INITVAL_26=0, INITVAL_27=0, INITVAL_28=0,
        INITVAL_29=0, INITVAL_2A=0, INITVAL_2B=0, INITVAL_2C=0, INITVAL_2D=0, INITVAL_2E=0,
        INITVAL_2F=0, INITVAL_30=0, INITVAL_31=0, INITVAL_32=0, INITVAL_33=0, INITVAL_34=0,
        INITVAL_35=0, INITVAL_36=0, INITVAL_37=0, INITVAL_38=0, INITVAL_39=0, INITVAL_3A=0,
        INITVAL_3B=0, INITVAL_3C=0, INITVAL_3D=0, INITVAL_3E=0, INITVAL_3F=0;
    localparam [20479:0] INIT = {INITVAL_3F, INITVAL_3E, INITVAL_3D, INITVAL_3C, INITVAL_3B,
        INITVAL_3A, INITVAL_39, INITVAL_38, INITVAL_37, INITVAL_36, INITVAL_35, INITVAL_34,
        INITVAL_33, INITVAL_32, INITVAL_31, INITVAL_30, INITVAL_2F, INITVAL_2E, INITVAL_2D,
        INITVAL_2C, INITVAL_2B, INITVAL_2A, INITVAL_29, INITVAL_28, INITVAL_27, INITVAL_26,
        INITVAL_25, INITVAL_24, INITVAL_23, INITVAL_22, INITVAL_21, INITVAL_20, INITVAL_1F,
        INITVAL_1E, INITVAL_1D, INITVAL_1C, INITVAL_1B, INITVAL_1A, INITVAL_19, INITVAL_18,
        INITVAL_17, INITVAL_16, INITVAL_15, INITVAL_14, INITVAL_13, INITVAL_12, INITVAL_11,
        INITVAL_10, INITVAL_0F, INITVAL_0E, INITVAL_0D, INITVAL_0C, INITVAL_0B, INITVAL_0A,
        INITVAL_09, INITVAL_08, INITVAL_07, INITVAL_06, INITVAL_05, INITVAL_04, INITVAL_03,
        INITVAL_02, INITVAL_01, INITVAL_00};

    reg [35:0] rows [0:511];
    integer i;
    initial for (i = 0; i < 512; i = i + 1) rows[i] = {INIT[40 * i + 20 +: 18], INIT[40 * i +: 18]};

    wire [13:0] address_a = {ADA13, ADA12, ADA11, ADA10, ADA9, ADA8, ADA7, ADA6, ADA5, ADA4, ADA3,
        ADA2, ADA1, ADA0};
    wire [13:0] address_b = {ADB13, ADB12, ADB11, ADB10, ADB9, ADB8, ADB7, ADB6, ADB5, ADB4, ADB3,
        ADB2, ADB1, ADB0};
    wire [17:0] data_a = {DIA17, DIA16, DIA15, DIA14, DIA13, DIA12, DIA11, DIA10, DIA9, DIA8, DIA7,
        DIA6, DIA5, DIA4, DIA3, DIA2, DIA1, DIA0};
    wire [17:0] data_b = {DIB17, DIB16, DIB15, DIB14, DIB13, DIB12, DIB11, DIB10, DIB9, DIB8, DIB7,
        DIB6, DIB5, DIB4, DIB3, DIB2, DIB1, DIB0};
    wire [35:0] read_a, read_b, written_a, written_b;
    dp16kd_port #(DATA_WIDTH_A) a (
        address_a, rows[address_a[13:5]], {data_b, data_a}, read_a, written_a);
    dp16kd_port #(DATA_WIDTH_B) b (
        address_b, rows[address_b[13:5]], {18'b0, data_b}, read_b, written_b);

    // In NORMAL mode, an output holds during a write.
    reg [35:0] out_a = 0, out_b = 0;
    always @(posedge CLKA) if (CEA) begin
        if (WEA) rows[address_a[13:5]] <= written_a;
        if (RSTA || !WEA || WRITEMODE_A != "NORMAL")
            out_a <= RSTA ? 0 : WEA && WRITEMODE_A == "WRITETHROUGH" ? data_a : read_a;
    end
    always @(posedge CLKB) if (CEB) begin
        if (WEB) rows[address_b[13:5]] <= written_b;
        if (RSTB || !WEB || WRITEMODE_B != "NORMAL")
            out_b <= RSTB ? 0 : WEB && WRITEMODE_B == "WRITETHROUGH" ? data_b : read_b;
    end
    // A 36-bit read takes the output pins of both ports.
    assign {DOA17, DOA16, DOA15, DOA14, DOA13, DOA12, DOA11, DOA10, DOA9, DOA8, DOA7, DOA6, DOA5,
        DOA4, DOA3, DOA2, DOA1, DOA0} = DATA_WIDTH_B == 36 ? out_b[17:0] : out_a[17:0];
    assign {DOB17, DOB16, DOB15, DOB14, DOB13, DOB12, DOB11, DOB10, DOB9, DOB8, DOB7, DOB6, DOB5,
        DOB4, DOB3, DOB2, DOB1, DOB0} = DATA_WIDTH_B == 36 ? out_b[35:18] : out_b[17:0];
endmodule
