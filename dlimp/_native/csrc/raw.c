#include "raw.h"

#include <string.h>

/* Where the header holds them. */
enum { MARK = 6, START = 10, WIDTH = 18, HEIGHT = 22, BITS = 28 };

static int64_t number_at(const uint8_t *bytes) {
  return bytes[0] | bytes[1] << 8 | bytes[2] << 16 | (int64_t)bytes[3] << 24;
}

bool parse_raw(const uint8_t *bytes, size_t size, int64_t *height, int64_t *width) {
  if (size < RAW_HEADER_SIZE || memcmp(bytes, "BM", 2) || memcmp(bytes + MARK, "dlmp", 4) ||
      number_at(bytes + START) != RAW_HEADER_SIZE || number_at(bytes + BITS) != 24)
    return false;
  *height = number_at(bytes + HEIGHT);
  *width = number_at(bytes + WIDTH);
  return *height >= 1 && *width >= 1 && *height <= 1 << 27 && *width <= 1 << 27 &&
         (uint64_t)(*height * raw_stride(*width)) == size - RAW_HEADER_SIZE;
}

#ifdef __x86_64__
#include <immintrin.h>

/* Five pixels at a time, and a byte that the next store overwrites. Returns how many it did. */
__attribute__((target("ssse3"))) static int64_t swap_most(const uint8_t *source, uint8_t *target,
                                                          int64_t width) {
  __m128i order = _mm_setr_epi8(2, 1, 0, 5, 4, 3, 8, 7, 6, 11, 10, 9, 14, 13, 12, 15);
  int64_t x = 0;
  for (; x + 6 <= width; x += 5) {
    __m128i pixels = _mm_loadu_si128((const __m128i *)(source + 3 * x));
    _mm_storeu_si128((__m128i *)(target + 3 * x), _mm_shuffle_epi8(pixels, order));
  }
  return x;
}
#endif

static void swap_row(const uint8_t *restrict source, uint8_t *restrict target, int64_t width) {
  int64_t x = 0;
#ifdef __x86_64__
  if (__builtin_cpu_supports("ssse3")) x = swap_most(source, target, width);
#endif
  for (; x < width; x++)
    for (int c = 0; c < 3; c++) target[3 * x + c] = source[3 * x + 2 - c];
}

void turn_rows(const uint8_t *source, int64_t source_stride, uint8_t *target,
               int64_t target_stride, int64_t height, int64_t width) {
  /* The target is the one that is not in the cache, so it is written in order. */
  for (int64_t y = 0; y < height; y++)
    swap_row(source + (height - 1 - y) * source_stride, target + y * target_stride, width);
}
