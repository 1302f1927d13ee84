/* The order of weighted frames, bit for bit as `ClassTree` in _table/order.py gives it. */
#include <stdbool.h>
#include <stdint.h>

/* So many turns go through each step together, since each one's steps wait for each other. */
enum { AT_ONCE = 64, ROUNDS = 8 };

typedef struct {
  int64_t share, children[2];
} Node;

typedef struct {
  uint64_t first, size, height, width;
} Class;

static inline uint64_t hashed(uint64_t value, uint64_t part) {
  value += (part + 1) * 0x9E3779B97F4A7C15u;
  value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9u;
  value = (value ^ value >> 27) * 0x94D049BB133111EBu;
  return value ^ value >> 31;
}

/* Leaves each turn's class in `at`, as its complement. */
static void descend(const Node *nodes, const uint64_t *salts, uint64_t *turns, int64_t *at,
                    int count) {
  int live[AT_ONCE], left = 0;
  for (int i = 0; i < count; i++) live[left] = i, left += at[i] >= 0;
  while (left) {
    int kept = 0;
    for (int n = 0; n < left; n++) {
      int i = live[n];
      const Node *node = nodes + at[i];
      uint64_t share = node->share, salt = salts[at[i]], is_odd = turns[i] & 1;
      uint64_t pair = turns[i] - is_odd, due = (uint32_t)pair * share + (uint32_t)salt;
      uint64_t before = (pair >> 32) * share + (due >> 32);
      uint64_t firsts = ((uint32_t)due + 2 * share) >> 32, is_split = firsts & 1;
      uint64_t is_second = (firsts == 0) | (is_split & (is_odd ^ hashed(salt, pair) >> 63));
      turns[i] = before + (-is_second & (pair - 2 * before)) + (is_odd & ~is_split);
      at[i] = node->children[is_second];
      live[kept] = i, kept += at[i] >= 0;
    }
    left = kept;
  }
}

static void permute(const Class **classes, const uint64_t *keys, uint64_t *places, int count) {
  int live[AT_ONCE], left = 0;
  for (int i = 0; i < count; i++) live[left] = i, left += classes[i]->size > 1;
  while (left) {
    uint64_t halves[2][AT_ONCE], sides[2][AT_ONCE], own[AT_ONCE];
    for (int n = 0; n < left; n++) {
      uint32_t place = places[live[n]], width = classes[live[n]]->width;
      halves[0][n] = place / width, halves[1][n] = place % width;
      sides[0][n] = classes[live[n]]->height, sides[1][n] = width, own[n] = keys[live[n]];
    }
    for (int round = 0; round < ROUNDS; round++) {
      uint64_t *half = halves[round & 1], *other = halves[~round & 1], *side = sides[round & 1];
      for (int n = 0; n < left; n++) {
        uint64_t sum = half[n] + ((hashed(own[n], other[n] * ROUNDS + round) >> 32) * side[n] >> 32);
        half[n] = sum - (sum >= side[n] ? side[n] : 0);
      }
    }
    int kept = 0;
    for (int n = 0; n < left; n++) {
      int i = live[n];
      places[i] = halves[0][n] * sides[1][n] + halves[1][n];
      live[kept] = i, kept += places[i] >= classes[i]->size;
    }
    left = kept;
  }
}

/* Turns `places`, which holds the turns, into the places of their frames. */
__attribute__((visibility("default"))) bool take_turns(uint64_t *places, uint64_t *keys,
                                                       const Node *nodes, const uint64_t *salts,
                                                       const Class *classes, int64_t count,
                                                       int64_t root, uint64_t key, bool shuffles) {
  for (; count > 0; count -= AT_ONCE, places += AT_ONCE, keys += AT_ONCE) {
    int some = count < AT_ONCE ? (int)count : AT_ONCE;
    int64_t at[AT_ONCE];
    const Class *own[AT_ONCE];
    for (int i = 0; i < some; i++) at[i] = root;
    descend(nodes, salts, places, at, some);
    for (int i = 0; i < some; i++) {
      own[i] = classes + ~at[i];
      keys[i] = hashed(hashed(key, ~at[i]), places[i] / own[i]->size);
      places[i] %= own[i]->size;
    }
    if (shuffles) permute(own, keys, places, some);
    for (int i = 0; i < some; i++) places[i] += own[i]->first;
  }
  return true;
}
