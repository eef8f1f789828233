// The host's serial port, as a simulated board sees it at its pins.
#pragma once
#include <cstdint>
#include <deque>

// Bits are timed at the true baud rate, so the design's own rate error is part of the test.
struct HostUart {
    double cycles_per_bit = 0;
    std::deque<uint8_t> to_board, from_board;

    // The level of the board's rx pin in the next cycle.
    bool drive() {
        if ((send_wait -= 1) <= 0) {
            if (!send_bits && !to_board.empty()) {
                send_bits = 0x200 | to_board.front() << 1;
                to_board.pop_front();
            }
            level = !send_bits || send_bits & 1;
            send_bits >>= 1;
            send_wait += cycles_per_bit;
        }
        return level;
    }

    void sample(bool tx) {
        if (!receive_count) {
            if (!tx) receive_count = 10, receive_wait = cycles_per_bit / 2;
        } else if ((receive_wait -= 1) <= 0.5) {
            receive_wait += cycles_per_bit;
            receive_bits = receive_bits >> 1 | tx << 9;
            if (--receive_count == 9 && tx) receive_count = 0;
            else if (!receive_count && tx) from_board.push_back(receive_bits >> 1 & 0xFF);
        }
    }

private:
    bool level = true;
    unsigned send_bits = 0, receive_bits = 0, receive_count = 0;
    double send_wait = 0, receive_wait = 0;
};
