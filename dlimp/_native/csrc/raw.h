/* Raw images: the BMP files of images.py, which hold BGR rows from the bottom up. */
#ifndef DLIMP_RAW_H
#define DLIMP_RAW_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { RAW_HEADER_SIZE = 54 };

static inline int64_t raw_stride(int64_t width) { return (3 * width + 3) / 4 * 4; }

/* False unless these bytes are a raw image with all its rows. */
bool parse_raw(const uint8_t *bytes, size_t size, int64_t *height, int64_t *width);

/* Copies rows in reverse order, and swaps red and blue. That both packs and unpacks. */
void turn_rows(const uint8_t *source, int64_t source_stride, uint8_t *target,
               int64_t target_stride, int64_t height, int64_t width);

#endif
