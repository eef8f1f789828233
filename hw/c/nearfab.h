/* A driver for nearfab's serial protocol. C99, with no heap and no buffer for the wire. */
#ifndef NEARFAB_H
#define NEARFAB_H
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* nearfab_design.h, in a bundle, has these values for its bitstream. */
typedef struct {
    uint8_t id[8];
    uint32_t image_bytes, buffer_bytes, classes, logit_bytes;
    /* Whether the board loads its weights from flash, and the identity of the right ones. */
    uint8_t has_weights, weights[4];
} nearfab_design;

typedef struct {
    void *context;
    /* Sends one byte, and may wait until there is room for it. */
    void (*write)(void *context, uint8_t byte);
    /* The next byte received, or -1 at once if there is none. */
    int (*read)(void *context);
    /* A clock in milliseconds, which may wrap. */
    uint32_t (*milliseconds)(void *context);
    /* For one attempt. It must cover sending an image, the core's latency and the reply. */
    uint32_t timeout_ms;
} nearfab_port;

typedef enum {
    NEARFAB_OK,
    NEARFAB_SILENT,          /* No reply in time. */
    NEARFAB_DAMAGED,         /* A reply failed its checks, or the board rejected a request. */
    NEARFAB_WRONG_DESIGN,    /* The board runs another bitstream. */
    NEARFAB_WEIGHTS_LOADING, /* It was still loading its weights after NEARFAB_LOADING_MS. */
    NEARFAB_WEIGHTS_MISSING, /* Its flash holds no weights.bin. */
    NEARFAB_WEIGHTS_FOREIGN, /* The weights are for another engine, or of another model. */
    NEARFAB_WEIGHTS_DAMAGED, /* They fail their checksum. */
    NEARFAB_WEIGHTS_BAD_COPY /* They are whole in the flash, but not in the SDRAM. */
} nearfab_status;

/* The fields are the driver's own. */
typedef struct {
    const nearfab_design *design;
    nearfab_port port;
    uint8_t connected, number, escaped, header, answered, id_differs, weights_differ, weights_state;
    uint16_t send_crc, receive_crc;
    uint32_t started, room, length;
    int64_t *logits;
} nearfab;

/* Resets the link, and checks that the board runs `design`, which must outlive `device`. It waits
 * for a board that is loading its weights, and checks those too. */
nearfab_status nearfab_open(nearfab *device, const nearfab_design *design, nearfab_port port);

/* `image` has raw pixels: rows, then columns, then channels. `logits` gets one integer for each
 * class, and is meaningful only after NEARFAB_OK. After a fault it resets the link and tries
 * again, NEARFAB_ATTEMPTS times in all. */
nearfab_status nearfab_classify(nearfab *device, const uint8_t *image, int64_t *logits);
#define NEARFAB_ATTEMPTS 4
#define NEARFAB_LOADING_MS 20000UL

/* The class: the first of the largest logits. */
uint32_t nearfab_best(const nearfab *device, const int64_t *logits);

#ifdef __cplusplus
}
#endif
#endif
