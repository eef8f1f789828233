#include "nearfab.h"

#include <stddef.h>

enum { END = 0xD4, ESCAPE = 0xD5, CREDIT = 0xD6, RESET = 0xD7, FLIP = 0x20 };
enum { IMAGE = 0x00, IDENTIFY = 0x80, NUMBERS = 64, CREDITS = 16, STATUS_BYTES = 12 };
enum { LOADING, READY, MISSING, FOREIGN, DAMAGED, BAD_COPY };
enum { IDENTITY_BYTES = 4, WEIGHTS_STATUS_BYTES = STATUS_BYTES + IDENTITY_BYTES + 1 };
enum { CAMERA_STATUS_BYTES = 24, DEVICE_IDLE = 0xD0, HOST_IDLE = CREDIT, POLL_BYTES = 16 };
enum { FAR_PIXELS = 4, FAR_WEIGHT = 3, NEAR_WEIGHT = 4 };

static uint16_t crc_after(uint16_t crc, uint8_t byte) {
    uint16_t top = (crc >> 8) ^ byte;
    top ^= top >> 4;
    return (uint16_t)(crc << 8 ^ top << 12 ^ top << 5 ^ top);
}

static void await_packet(nearfab *d) {
    d->receive_crc = 0xFFFF;
    d->length = d->escaped = d->id_differs = d->weights_differ = 0;
}

/* A byte of the reply, at `d->length`. Logits are little-endian, and signed in their last byte. */
static void store(nearfab *d, uint8_t byte) {
    uint32_t at = d->length - 1, size = d->design->logit_bytes;
    if (d->length == 0) {
        d->header = byte;
    } else if (!d->logits) {
        d->id_differs |= at < sizeof d->design->id && byte != d->design->id[at];
        if (at == STATUS_BYTES + IDENTITY_BYTES) d->weights_state = byte;
        else if (at >= STATUS_BYTES && at < STATUS_BYTES + IDENTITY_BYTES)
            d->weights_differ |= byte != d->design->weights[at - STATUS_BYTES];
        else if (at >= WEIGHTS_STATUS_BYTES && at < CAMERA_STATUS_BYTES)
            d->camera[at - WEIGHTS_STATUS_BYTES] = byte;
    } else if (at / size < d->design->classes) {
        int64_t digit = at % size == size - 1 && byte > 127 ? byte - 256 : byte;
        int64_t lower = at % size ? d->logits[at / size] : 0;
        d->logits[at / size] = lower + digit * ((int64_t)1 << 8 * (at % size));
    }
}

static nearfab_status judge_status(const nearfab *d) {
    if (d->id_differs) return NEARFAB_WRONG_DESIGN;
    if (!d->design->has_weights) return NEARFAB_OK;
    switch (d->weights_state) {
    case READY: return d->weights_differ ? NEARFAB_WEIGHTS_FOREIGN : NEARFAB_OK;
    case LOADING: return NEARFAB_WEIGHTS_LOADING;
    case MISSING: return NEARFAB_WEIGHTS_MISSING;
    case FOREIGN: return NEARFAB_WEIGHTS_FOREIGN;
    case BAD_COPY: return NEARFAB_WEIGHTS_BAD_COPY;
    default: return NEARFAB_WEIGHTS_DAMAGED;
    }
}

static nearfab_status end_packet(nearfab *d) {
    const nearfab_design *design = d->design;
    uint32_t status_bytes = design->has_weights ? WEIGHTS_STATUS_BYTES : STATUS_BYTES;
    if (design->has_camera) status_bytes = CAMERA_STATUS_BYTES;
    uint32_t payload = d->logits ? design->classes * design->logit_bytes : status_bytes;
    uint8_t header = (d->logits ? IMAGE : IDENTIFY) | d->number;
    /* The status of another design may have another length. */
    int fits = d->id_differs ? d->length >= STATUS_BYTES + 3 : d->length == payload + 3;
    nearfab_status verdict = d->logits ? NEARFAB_OK : judge_status(d);
    d->answered = d->receive_crc == 0 && fits && d->header == header;
    await_packet(d);
    if (d->answered) return verdict;
    /* Before the status come the remains of whatever the reset cut short. */
    return d->logits ? NEARFAB_DAMAGED : NEARFAB_OK;
}

/* Takes what has arrived, up to the end of the awaited reply. */
static nearfab_status poll(nearfab *d) {
    nearfab_status status = NEARFAB_OK;
    while (status == NEARFAB_OK && !d->answered) {
        if (d->port.milliseconds(d->port.context) - d->started > d->port.timeout_ms)
            return NEARFAB_SILENT;
        int byte = d->port.read(d->port.context);
        if (byte < 0) break;
        if (byte == END) {
            status = end_packet(d);
        } else if (byte == RESET) {
            if (d->logits) status = NEARFAB_DAMAGED;
        } else if (byte == CREDIT) {
            if (d->logits) d->room += d->design->buffer_bytes / CREDITS;
        } else if (byte == ESCAPE) {
            d->escaped = FLIP;
        } else {
            byte ^= d->escaped;
            d->escaped = 0;
            d->receive_crc = crc_after(d->receive_crc, (uint8_t)byte);
            store(d, (uint8_t)byte);
            d->length++;
        }
    }
    return status;
}

/* Reads between writes, for credits, and because a UART may hold only one received byte. */
static nearfab_status put(nearfab *d, uint8_t byte) {
    do {
        nearfab_status status = poll(d);
        if (status != NEARFAB_OK) return status;
        /* No true reply ends before its request has. */
        if (d->answered) return NEARFAB_DAMAGED;
    } while (d->room == 0);
    d->room--;
    d->port.write(d->port.context, byte);
    return NEARFAB_OK;
}

static nearfab_status put_data(nearfab *d, const uint8_t *data, uint32_t size) {
    nearfab_status status = NEARFAB_OK;
    for (; size && status == NEARFAB_OK; size--, data++) {
        int reserved = *data >= END && *data <= RESET;
        d->send_crc = crc_after(d->send_crc, *data);
        if (reserved) status = put(d, ESCAPE);
        if (status == NEARFAB_OK) status = put(d, reserved ? *data ^ FLIP : *data);
    }
    return status;
}

/* With `logits`, an image request; without, an identify request. */
static nearfab_status exchange(nearfab *d, const uint8_t *image, int64_t *logits) {
    uint8_t header = (logits ? IMAGE : IDENTIFY) | d->number;
    d->logits = logits;
    d->answered = 0;
    d->send_crc = 0xFFFF;
    d->started = d->port.milliseconds(d->port.context);
    await_packet(d);

    nearfab_status status = put_data(d, &header, 1);
    if (status == NEARFAB_OK && logits) status = put_data(d, image, d->design->image_bytes);
    uint8_t crc[2] = {(uint8_t)(d->send_crc >> 8), (uint8_t)d->send_crc};
    if (status == NEARFAB_OK) status = put_data(d, crc, 2);
    if (status == NEARFAB_OK) status = put(d, END);
    while (status == NEARFAB_OK && !d->answered) status = poll(d);
    d->connected = status == NEARFAB_OK;
    return status;
}

static nearfab_status identify(nearfab *d) {
    d->port.write(d->port.context, 0xFF);
    d->port.write(d->port.context, 0xFF);
    d->port.write(d->port.context, RESET);
    /* A new number tells this reply from a late one to an earlier request. */
    d->number = (d->number + 1) % NUMBERS;
    d->room = d->design->buffer_bytes - d->design->buffer_bytes / CREDITS;
    return exchange(d, NULL, NULL);
}

static nearfab_status identify_when_loaded(nearfab *d) {
    uint32_t started = d->port.milliseconds(d->port.context);
    nearfab_status status;
    do {
        status = identify(d);
    } while (status == NEARFAB_WEIGHTS_LOADING && d->started - started < NEARFAB_LOADING_MS);
    return status;
}

static nearfab_status attempt(nearfab *d, const uint8_t *image, int64_t *logits) {
    nearfab_status status = NEARFAB_SILENT;
    for (int tries = 0; tries < NEARFAB_ATTEMPTS; tries++) {
        status = d->connected ? NEARFAB_OK : identify_when_loaded(d);
        if (status == NEARFAB_OK && logits) status = exchange(d, image, logits);
        if (status != NEARFAB_SILENT && status != NEARFAB_DAMAGED) break;
    }
    if (status == NEARFAB_OK && logits) d->number = (d->number + 1) % NUMBERS;
    return status;
}

nearfab_status nearfab_open(nearfab *device, const nearfab_design *design, nearfab_port port) {
    *device = (nearfab){.design = design, .port = port};
    return attempt(device, NULL, NULL);
}

nearfab_status nearfab_classify(nearfab *device, const uint8_t *image, int64_t *logits) {
    return attempt(device, image, logits);
}

uint32_t nearfab_best(const nearfab *device, const int64_t *logits) {
    uint32_t best = 0;
    for (uint32_t at = 1; at < device->design->classes; at++)
        if (logits[at] > logits[best]) best = at;
    return best;
}

static int32_t rise(const uint8_t *sample, uint32_t back) {
    return *sample > *(sample - back) ? *sample - *(sample - back) : 0;
}

/* Above 0 for a picture, 0 for a blank frame, and below 0 for noise. */
static int64_t structure(const uint8_t *image, uint32_t size, uint32_t channels) {
    int64_t total = 0;
    for (uint32_t at = channels / 2 + channels; at < size; at += channels) {
        uint32_t far = FAR_PIXELS * channels;
        if (at >= far) total += FAR_WEIGHT * rise(image + at, far);
        total -= NEAR_WEIGHT * rise(image + at, channels);
    }
    return total;
}

/* e to the power of -x, for an x of at least 0: a short series, squared six times. */
static double decay(double x) {
    double result = 1;
    if (x > 32) return 0;
    for (int term = 8; term; term--) result = 1 - x / 64 / term * result;
    for (int times = 0; times < 6; times++) result *= result;
    return result;
}

nearfab_answer nearfab_judge(const nearfab *device, const nearfab_rule *rule, const uint8_t *image,
                             const int64_t *logits) {
    uint32_t classes = device->design->classes, best = nearfab_best(device, logits);
    int64_t found = structure(image, device->design->image_bytes, rule->channels);
    nearfab_answer answer = {best, 0, 1.0 / (classes > 2 ? classes : 2)};
    if (found < rule->least_structure || found > rule->most_structure) return answer;
    if (found == rule->refused_structure) return answer;

    double total = 0;
    answer.sure = logits[best] >= rule->least_logit;
    for (uint32_t at = 0; at < classes; at++) {
        uint64_t lead = (uint64_t)logits[best] - (uint64_t)logits[at];
        if (at != best && lead < rule->least_margin) answer.sure = 0;
        total += decay((double)lead * rule->scale);
    }
    answer.probability = 1 / total;
    return answer;
}

nearfab_status nearfab_poll_camera(nearfab *device, nearfab_camera *camera) {
    const uint8_t *bytes = device->camera;
    if (!device->design->has_camera) return NEARFAB_WRONG_DESIGN;
    for (int tries = 0; tries < NEARFAB_ATTEMPTS; tries++) {
        device->connected = 0;
        nearfab_status status = attempt(device, NULL, NULL);
        if (status != NEARFAB_OK) return status;
        /* The count comes twice, and differs if an answer came in between. */
        if ((bytes[0] & 15) != bytes[2] >> 4) continue;
        *camera = (nearfab_camera){.sensor = bytes[6],
                                   .count = bytes[0] & 15,
                                   .label = (uint16_t)((bytes[2] & 15) << 8 | bytes[1]),
                                   .sure = bytes[0] >> 4 & 1,
                                   .dropped = (uint16_t)((uint16_t)bytes[4] << 8 | bytes[3]),
                                   .broken = bytes[5]};
        return NEARFAB_OK;
    }
    return NEARFAB_DAMAGED;
}

/* The driver reads all that has come before it writes on, so `incoming` is free by now. */
static void spi_flush(nearfab_spi *spi) {
    spi->transfer(spi->context, spi->outgoing, spi->queued);
    spi->received = spi->taken = 0;
    for (uint8_t at = 0; at < spi->queued; at++)
        if (spi->outgoing[at] != DEVICE_IDLE) spi->incoming[spi->received++] = spi->outgoing[at];
    spi->queued = 0;
}

static void spi_write(void *context, uint8_t byte) {
    nearfab_spi *spi = context;
    spi->outgoing[spi->queued++] = byte;
    spi->starved = 0;
    if (spi->queued == NEARFAB_SPI_BLOCK) spi_flush(spi);
}

/* The driver also reads between writes. It is waiting only if it reads twice in vain. */
static int spi_read(void *context) {
    nearfab_spi *spi = context;
    if (spi->taken == spi->received && spi->starved) {
        while (spi->queued < POLL_BYTES) spi->outgoing[spi->queued++] = HOST_IDLE;
        spi_flush(spi);
    }
    if (spi->taken < spi->received) return spi->incoming[spi->taken++];
    spi->starved = 1;
    return -1;
}

static uint32_t spi_milliseconds(void *context) {
    nearfab_spi *spi = context;
    return spi->milliseconds(spi->context);
}

nearfab_port nearfab_spi_port(nearfab_spi *spi, uint32_t timeout_ms) {
    spi->queued = spi->received = spi->taken = spi->starved = 0;
    return (nearfab_port){spi, spi_write, spi_read, spi_milliseconds, timeout_ms};
}
