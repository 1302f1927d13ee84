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

#include "strips.h"
#endif
