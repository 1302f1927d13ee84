#include "ranges.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <unistd.h>

/* The processor's own CRC-32C of eight bytes, and whether this one has it. */
#ifdef __x86_64__
#define CRC_TARGET __attribute__((target("sse4.2")))
#define CRC_OF_WORD __builtin_ia32_crc32di
#define HAS_CRC __builtin_cpu_supports("sse4.2")
#elif defined(__AARCH64EL__) && (defined(__linux__) || defined(__APPLE__))
/* Before Clang 16, arm_acle.h hides the instruction from a build for every Arm processor. */
#ifdef __clang__
#define CRC_TARGET __attribute__((target("crc")))
#define CRC_OF_WORD __builtin_arm_crc32cd
#else
#define CRC_TARGET __attribute__((target("+crc")))
#define CRC_OF_WORD __builtin_aarch64_crc32cx
#endif
#ifdef __APPLE__
#define HAS_CRC true
#else
#include <sys/auxv.h>
#define HAS_CRC (getauxval(AT_HWCAP) & HWCAP_CRC32)
#endif
#endif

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

#ifdef HAS_CRC
/* The instruction takes up to three cycles and can start in each, so three blocks go at once. */
enum { BLOCK = 2048 };
/* What a block of zeros turns each byte of a sum into. */
static uint32_t after_block[4][256];

static void fill_block_table(void) {
  for (int bit = 0; bit < 32; bit++) {
    uint32_t crc = 1u << bit, *table = after_block[bit / 8], count = 1u << bit % 8;
    for (int i = 0; i < BLOCK; i++) crc = crc >> 8 ^ crc_of_byte[(uint8_t)crc];
    for (uint32_t low = 0; low < count; low++) table[count + low] = table[low] ^ crc;
  }
}

static uint64_t past_block(uint64_t crc) {
  return after_block[0][crc & 255] ^ after_block[1][crc >> 8 & 255] ^
         after_block[2][crc >> 16 & 255] ^ after_block[3][crc >> 24];
}

CRC_TARGET static inline uint64_t with_word(uint64_t crc, const char *bytes) {
  uint64_t word;
  memcpy(&word, bytes, sizeof word);
  return CRC_OF_WORD(crc, word);
}

CRC_TARGET static uint32_t crc_of_words(uint64_t crc, const char *bytes, size_t count) {
  for (; count >= 3 * BLOCK / 8; count -= 3 * BLOCK / 8, bytes += 3 * BLOCK) {
    uint64_t sums[3] = {crc, 0, 0};
    for (int i = 0; i < BLOCK; i += 8)
      for (int j = 0; j < 3; j++) sums[j] = with_word(sums[j], bytes + j * BLOCK + i);
    crc = past_block(past_block(sums[0]) ^ sums[1]) ^ sums[2];
  }
  for (; count--; bytes += 8) crc = with_word(crc, bytes);
  return (uint32_t)crc;
}
#endif

__attribute__((constructor)) static void fill_tables(void) {
  for (uint32_t byte = 0; byte < 256; byte++) {
    uint32_t crc = byte;
    for (int bit = 0; bit < 8; bit++) crc = crc >> 1 ^ (crc & 1 ? 0x82F63B78 : 0);
    crc_of_byte[byte] = crc;
  }
#ifdef HAS_CRC
  fill_block_table();
#endif
}

static uint32_t crc32c(const char *bytes, size_t size) {
  uint32_t crc = 0xFFFFFFFF;
  size_t done = 0;
#ifdef HAS_CRC
  if (HAS_CRC) {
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
#else
  (void)file, (void)range;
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
