/* Parses references and reads their bytes. Nothing here knows of TensorFlow. The layout of a
 * reference is described in references.py. */
#ifndef DLIMP_RANGES_H
#define DLIMP_RANGES_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { SHARD_ID_SIZE = 16 };

typedef struct {
  const char *shard_id;
  uint64_t offset, length, checksum;
} Range;

/* False if `text` is not a reference. */
bool parse_reference(const char *text, size_t size, Range *range);

/* Lets the disk start on a range while others are being read. */
void announce_range(int file, const Range *range);

/* Returns 0, an errno, or RANGE_DAMAGED if the bytes are missing or not the expected ones. */
enum { RANGE_DAMAGED = -1 };
int read_range(int file, const Range *range, char *bytes);

#endif
