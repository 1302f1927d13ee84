/* The renderer on 16-lane AVX-512 vectors. render.c gives it the jobs for which its pixels are
 * exactly those of AVX2. */
#include "render.h"

#ifdef __x86_64__
#include <immintrin.h>

#define LANES 16
#define RENDER render_avx512
#define KERNEL __attribute__((target("avx512f,avx512bw,fma")))
#define INLINE static inline __attribute__((always_inline)) KERNEL

typedef __m512 Vec;

INLINE Vec splat(float value) { return _mm512_set1_ps(value); }
INLINE Vec min(Vec a, Vec b) { return _mm512_min_ps(a, b); }
INLINE Vec max(Vec a, Vec b) { return _mm512_max_ps(a, b); }
INLINE Vec absolute(Vec a) { return _mm512_abs_ps(a); }

INLINE Vec if_less(Vec a, Vec b, Vec then, Vec otherwise) {
  return _mm512_mask_blend_ps(_mm512_cmp_ps_mask(a, b, _CMP_LT_OQ), otherwise, then);
}

INLINE Vec load_bytes(const uint8_t *bytes) {
  return _mm512_cvtepi32_ps(_mm512_cvtepu8_epi32(_mm_loadu_si128((const __m128i *)bytes)));
}

INLINE void store_bytes(uint8_t *bytes, Vec levels) {
  __m512i whole = _mm512_max_epi32(_mm512_cvtps_epi32(levels), _mm512_setzero_si512());
  _mm_storeu_si128((__m128i *)bytes, _mm512_cvtusepi32_epi8(whole));
}

/* Interleaving the two halves of a block four times over transposes it. */
INLINE void transpose(Vec block[LANES]) {
  __m512i low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
  __m512i high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
  for (int round = 0; round < 4; round++) {
    Vec mixed[LANES];
    for (int i = 0; i < 8; i++) {
      mixed[2 * i] = _mm512_permutex2var_ps(block[i], low, block[i + 8]);
      mixed[2 * i + 1] = _mm512_permutex2var_ps(block[i], high, block[i + 8]);
    }
    for (int i = 0; i < LANES; i++) block[i] = mixed[i];
  }
}

/* Writes TILE values of each row of a strip. Transposing bytes takes far fewer shuffles than
 * transposing floats does. */
#define TILE 16
INLINE void store_tile(const Vec *strip, uint8_t *bytes, int64_t row_length) {
  __m512i by_row =
      _mm512_broadcast_i32x4(_mm_setr_epi8(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15));
  __m512i quads[4];
  for (int i = 0; i < 4; i++) {
    __m512i levels[4];
    for (int j = 0; j < 4; j++) levels[j] = _mm512_cvtps_epi32(strip[4 * i + j] * 255.0f);
    __m512i packed = _mm512_packus_epi16(_mm512_packs_epi32(levels[0], levels[1]),
                                         _mm512_packs_epi32(levels[2], levels[3]));
    quads[i] = _mm512_shuffle_epi8(packed, by_row);
  }
  __m512i pairs[4] = {
      _mm512_unpacklo_epi32(quads[0], quads[1]), _mm512_unpacklo_epi32(quads[2], quads[3]),
      _mm512_unpackhi_epi32(quads[0], quads[1]), _mm512_unpackhi_epi32(quads[2], quads[3])};
  for (int row = 0; row < 4; row++) {
    __m512i left = pairs[row & 2], right = pairs[(row & 2) + 1];
    union {
      __m512i whole;
      __m128i rows[4];
    } four = {row & 1 ? _mm512_unpackhi_epi64(left, right) : _mm512_unpacklo_epi64(left, right)};
    for (int i = 0; i < 4; i++)
      _mm_storeu_si128((__m128i *)(bytes + (row + 4 * i) * row_length), four.rows[i]);
  }
}

#include "strips.h"
#endif
