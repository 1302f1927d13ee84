/* Parses seeded, mutated references from exactly sized buffers, and reads their ranges from a file
 * of known bytes. scripts/check_kernels.sh runs it under sanitizers. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "ranges.h"

enum { FILE_SIZE = 15000, REFERENCE_SIZE = 52, PREFIX_SIZE = 8 };

static int below(int limit) { return rand() % limit; }

/* Bit by bit, and so unlike either way in ranges.c. */
static uint32_t slow_crc32c(const unsigned char *bytes, size_t size) {
  uint32_t crc = ~0u;
  for (size_t bit = 0; bit < 8 * size; bit++)
    crc = crc >> 1 ^ ((crc ^ (uint32_t)bytes[bit / 8] >> bit % 8) & 1 ? 0x82F63B78 : 0);
  return ~crc;
}

static bool is_reference(const char *text, size_t size) {
  return size == REFERENCE_SIZE && !strncmp(text, "@dlimp1:", PREFIX_SIZE) &&
         strspn(text + PREFIX_SIZE, "0123456789abcdef") >= REFERENCE_SIZE - PREFIX_SIZE;
}

static bool reads_right(int file, const Range *range, const unsigned char *stored) {
  bool is_inside = !range->length || range->offset + range->length <= FILE_SIZE;
  const unsigned char *wanted = stored + (is_inside && range->length ? range->offset : 0);
  bool is_sound = is_inside && slow_crc32c(wanted, range->length) == range->checksum;
  char *bytes = malloc(range->length);
  announce_range(file, range);
  int result = read_range(file, range, bytes);
  bool is_right = is_sound ? !result && !memcmp(bytes, wanted, range->length) : result == RANGE_DAMAGED;
  if (range->length && read_range(-1, range, bytes) <= 0) is_right = false;
  free(bytes);
  return is_right;
}

int main(int argc, char **argv) {
  int jobs = argc > 1 ? atoi(argv[1]) : 1000, parsed = 0;
  unsigned char stored[2 * FILE_SIZE] = {0};
  srand(0);
  for (int i = 0; i < FILE_SIZE; i++) stored[i] = (unsigned char)below(256);
  FILE *file = tmpfile();
  if (!file || !fwrite(stored, FILE_SIZE, 1, file) || fflush(file)) return 2;

  for (int n = 0; n < jobs; n++) {
    char text[2 * REFERENCE_SIZE] = {0};
    int offset = below(FILE_SIZE), length = below(8) ? below(40) : below(FILE_SIZE);
    snprintf(text, sizeof text, "@dlimp1:%016x%012x%08x%08" PRIx32, rand(), offset, length,
             slow_crc32c(stored + offset, (size_t)length));
    for (int edits = below(3); edits--;)
      text[below(REFERENCE_SIZE)] = below(2) ? "09af/:`gAF"[below(10)] : (char)below(256);
    size_t size = below(8) ? REFERENCE_SIZE : (size_t)below(sizeof text);
    char *exact = memcpy(malloc(size), text, size);

    Range range;
    bool is_parsed = parse_reference(exact, size, &range);
    /* The op reads no range that is longer than its shard. */
    bool is_read = is_parsed && range.length <= 2 * FILE_SIZE;
    if (is_parsed != is_reference(text, size) || (is_read && !reads_right(fileno(file), &range, stored))) {
      printf("job %d is wrong: %s\n", n, text);
      return 1;
    }
    parsed += is_parsed;
    free(exact);
  }
  fclose(file);
  printf("%d references parsed, %d refused\n", parsed, jobs - parsed);
  return 0;
}
