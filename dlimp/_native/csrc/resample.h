/* Source rows to a strip, and a strip to target rows (see strips.h). */

INLINE Vec load_floats(const float *floats) {
  Vec loaded;
  memcpy(&loaded, floats, sizeof loaded);
  return loaded;
}

INLINE Vec load(const void *pixels, bool is_float, int64_t index) {
  return is_float ? load_floats((const float *)pixels + index)
                  : load_bytes((const uint8_t *)pixels + index);
}

/* The vertical pass: one output row from `count` source rows that start at value `origin`. */
INLINE void blend_rows(const void *pixels, bool is_float, int64_t origin, int64_t length,
                       const float *weights, int64_t count, Vec *row) {
  /* Independent sums hide the latency of the additions. */
  enum { SUMS = 6 };
  int64_t i = 0;
  for (; i + SUMS * LANES <= length; i += SUMS * LANES) {
    Vec sums[SUMS] = {0};
    for (int64_t k = 0; k < count; k++)
      for (int j = 0; j < SUMS; j++)
        sums[j] += load(pixels, is_float, origin + k * length + i + j * LANES) * weights[k];
    for (int j = 0; j < SUMS; j++) row[i / LANES + j] = sums[j];
  }
  for (; i + LANES <= length; i += LANES) {
    Vec sum = splat(0);
    for (int64_t k = 0; k < count; k++)
      sum += load(pixels, is_float, origin + k * length + i) * weights[k];
    row[i / LANES] = sum;
  }
  if (i == length) return;
  Vec tail = splat(0);
  for (int lane = 0; i + lane < length; lane++) {
    for (int64_t k = 0; k < count; k++) {
      int64_t index = origin + k * length + i + lane;
      float value = is_float ? ((const float *)pixels)[index] : ((const uint8_t *)pixels)[index];
      tail[lane] += value * weights[k];
    }
  }
  row[i / LANES] = tail;
}

/* The horizontal pass, for `group` neighbouring channels at once. */
INLINE void blend_columns(const Vec *columns, const Taps *taps, int64_t width, int64_t channels,
                          int group, int64_t count, bool clipped, Vec *strip) {
  for (int64_t x = 0; x < width; x++) {
    const Vec *inputs = columns + taps->first[x] * channels;
    const float *weights = taps->weights + x * count;
    Vec sums[3] = {0};
    for (int64_t k = 0; k < count; k++)
      for (int c = 0; c < group; c++) sums[c] += inputs[k * channels + c] * weights[k];
    for (int c = 0; c < group; c++) strip[x * channels + c] = clipped ? clip(sums[c]) : sums[c];
  }
}

/* Fills the strip that starts at target row `top`. `scratch` holds two strips of source width. */
KERNEL static void resample_strip(const Job *job, const Taps *down, const Taps *across,
                                  int64_t top, Vec *scratch, Vec *strip) {
  const Image *source = &job->source, *target = &job->target;
  int64_t channels = source->channels, length = source->width * channels;
  int64_t blocks = vectors_for(length);
  Vec *rows = scratch, *columns = scratch + blocks * LANES;

  for (int lane = 0; lane < LANES; lane++) {
    int64_t y = top + lane < target->height ? top + lane : target->height - 1;
    const float *weights = down->weights + y * down->count;
    int64_t origin = down->first[y] * length;
    if (source->is_float)
      blend_rows(source->pixels, true, origin, length, weights, down->count, rows + lane * blocks);
    else if (down->count == 6)
      blend_rows(source->pixels, false, origin, length, weights, 6, rows + lane * blocks);
    else if (down->count == 7)
      blend_rows(source->pixels, false, origin, length, weights, 7, rows + lane * blocks);
    else
      blend_rows(source->pixels, false, origin, length, weights, down->count, rows + lane * blocks);
  }

  for (int64_t i = 0; i < blocks; i++) {
    Vec block[LANES];
    for (int lane = 0; lane < LANES; lane++) block[lane] = rows[lane * blocks + i];
    transpose(block);
    for (int lane = 0; lane < LANES; lane++) columns[i * LANES + lane] = block[lane];
  }

  bool clipped = job->sampler != SAMPLER_NONE;
  int64_t count = across->count, width = target->width;
  if (channels == 3) {
    /* The usual counts get loops that are unrolled. */
    if (count == 2)
      blend_columns(columns, across, width, 3, 3, 2, clipped, strip);
    else if (count == 6)
      blend_columns(columns, across, width, 3, 3, 6, clipped, strip);
    else if (count == 7)
      blend_columns(columns, across, width, 3, 3, 7, clipped, strip);
    else
      blend_columns(columns, across, width, 3, 3, count, clipped, strip);
  } else {
    for (int64_t c = 0; c < channels; c++)
      blend_columns(columns + c, across, width, channels, 1, count, clipped, strip + c);
  }
}

/* Writes the first `count` lanes of `values`. */
INLINE void store(void *pixels, bool is_float, int64_t index, Vec values, int64_t count) {
  if (is_float) {
    memcpy((float *)pixels + index, &values, count * sizeof(float));
  } else {
    uint8_t bytes[LANES];
    store_bytes(bytes, values * 255.0f);
    memcpy((uint8_t *)pixels + index, bytes, count);
  }
}

KERNEL static void store_strip(const Vec *strip, const Image *target, int64_t top, int rows) {
  void *pixels = target->pixels;
  bool is_float = target->is_float;
  int64_t length = target->width * target->channels;
  int64_t i = 0;
#ifdef TILE
  for (; !is_float && rows == LANES && i + TILE <= length; i += TILE)
    store_tile(strip + i, (uint8_t *)pixels + top * length + i, length);
#endif
  for (; i < length; i += LANES) {
    Vec block[LANES];
    if (rows == LANES && i + LANES <= length) {
      for (int lane = 0; lane < LANES; lane++) block[lane] = strip[i + lane];
      transpose(block);
      for (int lane = 0; lane < LANES; lane++)
        store(pixels, is_float, (top + lane) * length + i, block[lane], LANES);
    } else {
      int64_t count = length - i < LANES ? length - i : LANES;
      Vec edge[LANES] = {0};
      memcpy(edge, strip + i, count * sizeof(Vec));
      transpose(edge);
      for (int lane = 0; lane < rows; lane++)
        store(pixels, is_float, (top + lane) * length + i, edge[lane], count);
    }
  }
}
