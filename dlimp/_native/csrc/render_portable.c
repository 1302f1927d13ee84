/* The renderer on generic 4-lane vectors, which GCC and Clang lower to what the target has. */
#include "render.h"

#define LANES 4
#define RENDER render_portable
#define KERNEL
#define INLINE static inline __attribute__((always_inline))

typedef float Vec __attribute__((vector_size(16)));
typedef int32_t Ints __attribute__((vector_size(16)));

INLINE Vec splat(float value) { return (Vec){value, value, value, value}; }

INLINE Vec if_less(Vec a, Vec b, Vec then, Vec otherwise) {
  Ints less = a < b;
  return (Vec)((less & (Ints)then) | (~less & (Ints)otherwise));
}

INLINE Vec min(Vec a, Vec b) { return if_less(a, b, a, b); }
INLINE Vec max(Vec a, Vec b) { return if_less(b, a, a, b); }
INLINE Vec absolute(Vec a) { return (Vec)((Ints)a & INT32_MAX); }

INLINE Vec load_bytes(const uint8_t *bytes) {
  return __builtin_convertvector(((Ints){bytes[0], bytes[1], bytes[2], bytes[3]}), Vec);
}

INLINE void store_bytes(uint8_t *bytes, Vec levels) {
  Ints whole = __builtin_convertvector(min(max(levels, splat(0)), splat(255)) + 0.5f, Ints);
  for (int i = 0; i < LANES; i++) bytes[i] = (uint8_t)whole[i];
}

INLINE void transpose(Vec block[LANES]) {
  Vec a = block[0], b = block[1], c = block[2], d = block[3];
  for (int i = 0; i < LANES; i++) block[i] = (Vec){a[i], b[i], c[i], d[i]};
}

#include "strips.h"
