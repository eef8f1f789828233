// A design, and all that is wired to it. sim/board.py and sim/sensor.py make these calls.
//
// Time is counted in cycles of the design's clock. The serial line, SCK and the sensor's pixel
// clock each keep their own, at any ratio to it.
#pragma once
#include <cstring>
#include <vector>

#include "pins.h"
#include "sensor.h"
#include "uart.h"

struct Answer {
    double time;
    int64_t label, sure;
};

struct Board {
    Pins pins;
    HostUart uart;
    Sensor sensor;
    bool has_sensor = false;
    uint64_t cycles = 0;
    double spi_time = 0;
    std::vector<Answer> answers;
    // Where the core's ports can be seen, and `tapping` is on: what passed them. See link.cpp.
    bool tapping = false;
    std::vector<int64_t> tapped;

    virtual ~Board() = default;
    // A rising edge of the design's clock.
    virtual void cycle() = 0;
    // SPI's inputs have changed, between two of those.
    virtual void spi_edge() = 0;

    void step() {
        uint32_t was_valid = pins.answer_valid;
        pins.rx = uart.drive();
        if (has_sensor) sensor.step(pins, cycles);
        cycle();
        uart.sample(pins.tx);
        cycles++;
        if (pins.answer_valid > was_valid)
            answers.push_back({double(cycles), pins.answer_class, pins.answer_sure});
    }

    void drive_spi(bool cs, bool sck, bool mosi, double lasting) {
        pins.spi_cs = cs, pins.spi_sck = sck, pins.spi_mosi = mosi;
        spi_edge();
        for (spi_time += lasting; spi_time >= 1; spi_time -= 1) step();
    }
};

// Empties `items` into `data`. Without `data`, it only says how many bytes that would be.
template <class Items> size_t hand_over(Items &items, void *data) {
    size_t size = items.size() * sizeof items[0];
    if (data) std::copy(items.begin(), items.end(), (typename Items::value_type *)data), items.clear();
    return size;
}

extern "C" {
void board_set_rate(Board *board, double cycles_per_bit) {
    board->uart.cycles_per_bit = cycles_per_bit;
}

void board_write(Board *board, const uint8_t *data, size_t size) {
    board->uart.to_board.insert(board->uart.to_board.end(), data, data + size);
}

void board_run(Board *board, uint64_t cycles, bool locked) {
    board->pins.locked = locked;
    while (cycles--) board->step();
    board->pins.locked = true;
}

uint64_t board_cycles(Board *board) { return board->cycles; }

// In mode 0, and in place. A MISO that floats reads as ones.
void board_transfer(Board *board, uint8_t *data, size_t bits, double cycles_per_bit) {
    for (size_t at = 0; at < bits; at++) {
        uint8_t &byte = data[at / 8], mask = 0x80 >> at % 8;
        bool mosi = byte & mask;
        board->drive_spi(false, false, mosi, cycles_per_bit / 2);
        byte = board->pins.spi_miso || !board->pins.spi_miso_oe ? byte | mask : byte & ~mask;
        board->drive_spi(false, true, mosi, cycles_per_bit / 2);
    }
    board->drive_spi(false, false, false, cycles_per_bit / 2);
    board->drive_spi(true, false, false, cycles_per_bit);
}

size_t board_read(Board *board, void *data) { return hand_over(board->uart.from_board, data); }

size_t board_answers(Board *board, void *data) { return hand_over(board->answers, data); }

void board_tap(Board *board, bool on) { board->tapping = on; }

size_t board_tapped(Board *board, void *data) { return hand_over(board->tapped, data); }

void board_close(Board *board) { delete board; }

void sensor_plug(Board *board, bool is_ov7670, bool plugged, double cycle_ns) {
    Sensor &sensor = board->sensor;
    board->has_sensor = true;
    sensor.is_ov7670 = is_ov7670, sensor.plugged = plugged, sensor.cycle_ns = cycle_ns;
    sensor.power_on();
}

void sensor_set_drift(Board *board, double drift) { board->sensor.drift = drift; }

void sensor_clear(Board *board, bool patient) {
    board->sensor.queue.clear();
    board->sensor.patient = patient, board->sensor.taken = true;
}

// `n` has the scene's rows, columns and channels, then the fields of a fault, then its number.
void sensor_queue(Board *board, const uint8_t *scene, const int32_t *n) {
    std::vector<uint8_t> pixels(scene, scene + n[0] * n[1] * n[2]);
    board->sensor.queue.push_back({pixels, n[0], n[1], n[2], Fault(n[3]), n[4], n[5], n[6]});
}

size_t sensor_sent(Board *board, void *data) { return hand_over(board->sensor.sent, data); }
}
