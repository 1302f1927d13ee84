#include "ranges.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <unistd.h>

#define PREFIX "@dlimp1:"
enum { PREFIX_SIZE = sizeof PREFIX - 1, REFERENCE_SIZE = PREFIX_SIZE + SHARD_ID_SIZE + 12 + 8 + 8 };

static bool read_hex(const char **text, int digits, uint64_t *value) {
  for (*value = 0; digits--; ++*text) {
    char c = **text;
    if ((c < '0' || c > '9') && (c < 'a' || c > 'f')) return false;
    *value = *value << 4 | (uint64_t)(c <= '9' ? c - '0' : c - 'a' + 10);
  }
  return true;
}

bool parse_reference(const char *text, size_t size, Range *range) {
  if (size != REFERENCE_SIZE || memcmp(text, PREFIX, PREFIX_SIZE)) return false;
  range->shard_id = text += PREFIX_SIZE;
  uint64_t id;
  return read_hex(&text, SHARD_ID_SIZE, &id) && read_hex(&text, 12, &range->offset) &&
         read_hex(&text, 8, &range->length) && read_hex(&text, 8, &range->checksum);
}

static uint32_t crc_of_byte[256];

__attribute__((constructor)) static void fill_crc_table(void) {
  for (uint32_t byte = 0; byte < 256; byte++) {
    uint32_t crc = byte;
    for (int bit = 0; bit < 8; bit++) crc = crc >> 1 ^ (crc & 1 ? 0x82F63B78 : 0);
    crc_of_byte[byte] = crc;
  }
}

#ifdef __x86_64__
__attribute__((target("sse4.2"))) static uint32_t crc_of_words(uint64_t crc, const char *bytes,
                                                               size_t count) {
  for (uint64_t word; count--; bytes += sizeof word) {
    memcpy(&word, bytes, sizeof word);
    crc = __builtin_ia32_crc32di(crc, word);
  }
  return (uint32_t)crc;
}
#endif

static uint32_t crc32c(const char *bytes, size_t size) {
  uint32_t crc = 0xFFFFFFFF;
  size_t done = 0;
#ifdef __x86_64__
  if (__builtin_cpu_supports("sse4.2")) {
    crc = crc_of_words(crc, bytes, size / 8);
    done = size / 8 * 8;
  }
#endif
  for (; done < size; done++) crc = crc >> 8 ^ crc_of_byte[(uint8_t)(crc ^ (uint8_t)bytes[done])];
  return ~crc;
}

void announce_range(int file, const Range *range) {
#ifdef POSIX_FADV_WILLNEED
  posix_fadvise(file, (off_t)range->offset, (off_t)range->length, POSIX_FADV_WILLNEED);
#endif
}

int read_range(int file, const Range *range, char *bytes) {
  for (uint64_t done = 0; done < range->length;) {
    ssize_t count = pread(file, bytes + done, range->length - done, (off_t)(range->offset + done));
    if (count == 0) return RANGE_DAMAGED;
    if (count < 0 && errno != EINTR) return errno;
    if (count > 0) done += (uint64_t)count;
  }
  return crc32c(bytes, range->length) == range->checksum ? 0 : RANGE_DAMAGED;
}
