/* The renderer on 4-lane NEON vectors, which every 64-bit Arm processor has. */
#include "render.h"

#ifdef __AARCH64EL__
#include <arm_neon.h>
#include <string.h>

#define LANES 4
#define RENDER render_neon
#define KERNEL
#define INLINE static inline __attribute__((always_inline))

typedef float32x4_t Vec;

INLINE Vec splat(float value) { return vdupq_n_f32(value); }
/* The forms that pass over a NaN, so that clipping turns one into 0 as it does on x86. */
INLINE Vec min(Vec a, Vec b) { return vminnmq_f32(a, b); }
INLINE Vec max(Vec a, Vec b) { return vmaxnmq_f32(a, b); }
INLINE Vec absolute(Vec a) { return vabsq_f32(a); }

INLINE Vec if_less(Vec a, Vec b, Vec then, Vec otherwise) {
  return vbslq_f32(vcltq_f32(a, b), then, otherwise);
}

/* A table lookup widens the bytes in one step, since an index beyond the table gives zero. */
INLINE Vec load_bytes(const uint8_t *bytes) {
  uint32x4_t places = {0xFFFFFF00, 0xFFFFFF01, 0xFFFFFF02, 0xFFFFFF03};
  uint32_t word;
  memcpy(&word, bytes, sizeof word);
  uint8x16_t table = vcombine_u8(vcreate_u8(word), vdup_n_u8(0));
  return vcvtq_f32_u32((uint32x4_t)vqtbl1q_u8(table, (uint8x16_t)places));
}

/* Rounds to the nearest, and saturates. */
INLINE uint16x8_t whole_levels(Vec low, Vec high) {
  return vqmovn_high_u32(vqmovn_u32(vcvtnq_u32_f32(low)), vcvtnq_u32_f32(high));
}

INLINE void store_bytes(uint8_t *bytes, Vec levels) {
  uint8x8_t twice = vqmovn_u16(whole_levels(levels, levels));
  memcpy(bytes, &twice, LANES);
}

INLINE void transpose(Vec block[LANES]) {
  float32x4x2_t even = vzipq_f32(block[0], block[2]), odd = vzipq_f32(block[1], block[3]);
  for (int i = 0; i < 2; i++) {
    block[2 * i] = vzip1q_f32(even.val[i], odd.val[i]);
    block[2 * i + 1] = vzip2q_f32(even.val[i], odd.val[i]);
  }
}

/* Writes TILE values of each row of a strip. They are narrowed first, which leaves a quarter as
 * much to transpose. */
#define TILE 16
INLINE void store_tile(const Vec *strip, uint8_t *bytes, int64_t row_length) {
  uint8x16_t quads[4];
  for (int i = 0; i < 4; i++, strip += 4)
    quads[i] = vqmovn_high_u16(vqmovn_u16(whole_levels(strip[0] * 255.0f, strip[1] * 255.0f)),
                               whole_levels(strip[2] * 255.0f, strip[3] * 255.0f));
  uint8x16x2_t left = vuzpq_u8(quads[0], quads[1]), right = vuzpq_u8(quads[2], quads[3]);
  for (int row = 0; row < 2; row++) {
    vst1q_u8(bytes + row * row_length, vuzp1q_u8(left.val[row], right.val[row]));
    vst1q_u8(bytes + (row + 2) * row_length, vuzp2q_u8(left.val[row], right.val[row]));
  }
}

#include "strips.h"
#endif
