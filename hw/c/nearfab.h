/* A driver for a nearfab board, over a serial port or SPI. C99, with no heap and no library. */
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
    uint8_t has_camera;
} nearfab_design;

/* What makes an answer sure. nearfab_design.h has it as NEARFAB_RULE. */
typedef struct {
    uint32_t channels;
    uint64_t least_margin;
    int64_t least_logit, least_structure, most_structure, refused_structure;
    /* Turns a logit into the exponent of a calibrated softmax. */
    double scale;
} nearfab_rule;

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
    uint8_t camera[7];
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

typedef struct {
    uint32_t label;
    /* 0 if the image seems to be none of the classes, or the answer is a close call. */
    uint8_t sure;
    double probability;
} nearfab_answer;

/* What `nearfab predict` says of an image that gave these logits. It does not use the board. */
nearfab_answer nearfab_judge(const nearfab *device, const nearfab_rule *rule, const uint8_t *image,
                             const int64_t *logits);

enum { NEARFAB_SENSOR_SETTING_UP, NEARFAB_SENSOR_RUNNING, NEARFAB_SENSOR_MISSING };

typedef struct {
    uint8_t sensor;
    /* It changes with each answer, so `label` and `sure` are new when it has. */
    uint8_t count;
    uint16_t label;
    uint8_t sure;
    /* Frames that came while the core was busy, and frames of the wrong length. Both wrap. */
    uint16_t dropped;
    uint8_t broken;
} nearfab_camera;

/* The latest answer of a design with a camera. nearfab_classify stops the camera, and this lets it
 * go on. */
nearfab_status nearfab_poll_camera(nearfab *device, nearfab_camera *camera);

#define NEARFAB_SPI_BLOCK 64

/* Set the first three fields, and leave the others to the driver. */
typedef struct {
    void *context;
    /* Selects the board, replaces each byte with the one received for it, and deselects the board.
     * Mode 0, with the high bit first. */
    void (*transfer)(void *context, uint8_t *bytes, uint16_t count);
    uint32_t (*milliseconds)(void *context);
    uint8_t outgoing[NEARFAB_SPI_BLOCK], incoming[NEARFAB_SPI_BLOCK];
    uint8_t queued, received, taken, starved;
} nearfab_spi;

/* A port for nearfab_open. `spi` must outlive the device. */
nearfab_port nearfab_spi_port(nearfab_spi *spi, uint32_t timeout_ms);

#ifdef __cplusplus
}
#endif
#endif
