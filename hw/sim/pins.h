// The pins of a simulated board, apart from its memories'.
#pragma once
#include <cstdint>

// The order is that of INPUTS and OUTPUTS in sim/pads.py. A bus has its lowest pin in bit 0.
struct Pins {
    uint32_t locked = 1, rx = 1, spi_sck = 0, spi_cs = 1, spi_mosi = 0;
    uint32_t camera_pclk = 0, camera_href = 0, camera_vsync = 0, camera_data = 0;

    uint32_t tx = 1, spi_miso = 0, spi_miso_oe = 0;
    uint32_t camera_xclk = 0, camera_scl = 1, camera_sda = 0, camera_sda_oe = 0;
    uint32_t answer_class = 0, answer_sure = 0, answer_valid = 0;
};

constexpr int INPUT_PINS = 9, OUTPUT_PINS = 10;
