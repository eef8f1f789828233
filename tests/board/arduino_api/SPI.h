// Bytes reach the board only inside a transaction, in the right mode, with the select pin low.
#pragma once
#include "Arduino.h"

struct SPISettings {
    uint32_t hz;
    bool suits;
    SPISettings(uint32_t hz = 0, int order = 0, int mode = 0)
        : hz(hz), suits(order == MSBFIRST && mode == SPI_MODE0) {}
};

inline struct {
    bool has_begun;
    SPISettings settings;
    void begin() { has_begun = true; }
    void beginTransaction(SPISettings given) { settings = given; }
    void endTransaction() { settings = {}; }
    void transfer(void *bytes, size_t count) {
        if (!(has_begun && settings.suits && is_output && is_selected)) __builtin_trap();
        wires.transfer((uint8_t *)bytes, count, settings.hz);
    }
} SPI;
