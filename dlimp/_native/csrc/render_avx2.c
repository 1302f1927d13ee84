/* The renderer on 8-lane AVX2 vectors. Only this file uses the instruction set, so the library
 * loads on any x86-64 processor. */
#include "render.h"

#ifdef __x86_64__
#include <immintrin.h>

#define LANES 8
#define RENDER render_avx2
#define KERNEL __attribute__((target("avx2,fma")))
#define INLINE static inline __attribute__((always_inline)) KERNEL

typedef __m256 Vec;

INLINE Vec splat(float value) { return _mm256_set1_ps(value); }
INLINE Vec min(Vec a, Vec b) { return _mm256_min_ps(a, b); }
INLINE Vec max(Vec a, Vec b) { return _mm256_max_ps(a, b); }
INLINE Vec absolute(Vec a) { return _mm256_andnot_ps(splat(-0.0f), a); }

INLINE Vec if_less(Vec a, Vec b, Vec then, Vec otherwise) {
  return _mm256_blendv_ps(otherwise, then, _mm256_cmp_ps(a, b, _CMP_LT_OQ));
}

INLINE Vec load_bytes(const uint8_t *bytes) {
  return _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i *)bytes)));
}

INLINE void store_bytes(uint8_t *bytes, Vec levels) {
  __m256i whole = _mm256_cvtps_epi32(levels);
  __m128i halves =
      _mm_packs_epi32(_mm256_castsi256_si128(whole), _mm256_extracti128_si256(whole, 1));
  _mm_storel_epi64((__m128i *)bytes, _mm_packus_epi16(halves, halves));
}

INLINE void transpose(Vec block[LANES]) {
  Vec pairs[LANES], quads[LANES];
  for (int i = 0; i < LANES; i += 2) {
    pairs[i] = _mm256_unpacklo_ps(block[i], block[i + 1]);
    pairs[i + 1] = _mm256_unpackhi_ps(block[i], block[i + 1]);
  }
  for (int i = 0; i < LANES; i += 4) {
    for (int j = 0; j < 2; j++) {
      quads[i + 2 * j] = _mm256_shuffle_ps(pairs[i + j], pairs[i + j + 2], 0x44);
      quads[i + 2 * j + 1] = _mm256_shuffle_ps(pairs[i + j], pairs[i + j + 2], 0xee);
    }
  }
  for (int i = 0; i < 4; i++) {
    block[i] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x20);
    block[i + 4] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x31);
  }
}

/* Writes TILE values of each row of a strip. Transposing bytes takes a third of the shuffles that
 * transposing floats does. */
#define TILE 16
INLINE void store_tile(const Vec *strip, uint8_t *bytes, int64_t row_length) {
  __m256i by_row = _mm256_broadcastsi128_si256(
      _mm_setr_epi8(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15));
  __m256i quads[4];
  for (int i = 0; i < 4; i++) {
    __m256i levels[4];
    for (int j = 0; j < 4; j++) levels[j] = _mm256_cvtps_epi32(strip[4 * i + j] * 255.0f);
    __m256i packed = _mm256_packus_epi16(_mm256_packs_epi32(levels[0], levels[1]),
                                         _mm256_packs_epi32(levels[2], levels[3]));
    quads[i] = _mm256_shuffle_epi8(packed, by_row);
  }
  __m256i pairs[4] = {
      _mm256_unpacklo_epi32(quads[0], quads[1]), _mm256_unpacklo_epi32(quads[2], quads[3]),
      _mm256_unpackhi_epi32(quads[0], quads[1]), _mm256_unpackhi_epi32(quads[2], quads[3])};
  for (int row = 0; row < 4; row++) {
    __m256i left = pairs[row & 2], right = pairs[(row & 2) + 1];
    __m256i two = row & 1 ? _mm256_unpackhi_epi64(left, right) : _mm256_unpacklo_epi64(left, right);
    _mm_storeu_si128((__m128i *)(bytes + row * row_length), _mm256_castsi256_si128(two));
    _mm_storeu_si128((__m128i *)(bytes + (row + 4) * row_length), _mm256_extracti128_si256(two, 1));
  }
}

#include "strips.h"
#endif
