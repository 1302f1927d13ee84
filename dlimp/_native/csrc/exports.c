/* The kernels for _media/kernels.py, whose processes need no TensorFlow. One call does many images,
 * since Python's lock may take milliseconds to get back. */
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "augment.h"
#include "jpeg.h"
#include "ranges.h"
#include "raw.h"

#define EXPORT __attribute__((visibility("default")))

/* Also the most files that one call has open. */
enum { READS_AT_ONCE = 16 };

typedef struct {
  char id[SHARD_ID_SIZE];
  /* `path` counts the bytes from the first shard on. */
  int64_t size, path;
} Shard;

/* Some images of one camera. String i lies between bounds i and i + 1 of `text`. */
typedef struct {
  const Settings *settings;
  int64_t step_count;
  const char *text;
  const int64_t *bounds;
  const Seed *seeds;
  bool *is_left;
  int64_t count;
  Image target;
} Camera;

/* A string, and if it is a reference, its open file. */
typedef struct {
  const char *bytes;
  size_t size;
  Range range;
  int file;
} String;

EXPORT bool use_libjpeg(const char *library) { return find_libjpeg(library); }

EXPORT bool render_pixels(const Image *source, const Image *target, int32_t sampler,
                          const float *box, int64_t count, const int32_t *adjustments,
                          const float *amounts) {
  Job job = {*source, *target, sampler, box, count, adjustments, amounts};
  return !job_fault(&job) && render(&job);
}

EXPORT void pack_pixels(const uint8_t *source, int64_t height, int64_t width, uint8_t *rows) {
  turn_rows(source, 3 * width, rows, raw_stride(width), height, width);
}

/* The steps follow the settings, and their ranges follow them. */
static Augmentation unpacked(const Settings *settings, int64_t count) {
  const Step *steps = (const Step *)(settings + 1);
  return (Augmentation){settings, steps, (const float (*)[4])(steps + count), count};
}

static Image nth(Image image, int64_t number) {
  image.pixels = (char *)image.pixels + number * byte_size(&image);
  return image;
}

/* `source` and `target` are each the first of `count` images. `seeds` may be NULL. */
EXPORT bool augment_pixels(const Settings *settings, int64_t step_count, const Seed *seeds,
                           int64_t count, const Image *target, const Image *source) {
  Augmentation how = unpacked(settings, step_count);
  for (int64_t i = 0; i < count; i++) {
    Job job = {.source = nth(*source, i), .target = nth(*target, i), .sampler = settings->sampler};
    if (augment(&how, seeds ? seeds + i : NULL, job, NULL)) return false;
  }
  return true;
}

static bool augment_string(const Augmentation *how, const Seed *seed, Image target,
                           const uint8_t *bytes, size_t size) {
  if (!size) return memset(target.pixels, 0, byte_size(&target));
  Job job = {.source = target, .target = target, .sampler = how->settings->sampler};
  Image *source = &job.source;
  /* Without steps, a JPEG that has its size already is decoded straight into its place. */
  if (how->step_count) source->pixels = NULL;
  bool is_raw = parse_raw(bytes, size, &source->height, &source->width);
  if (!is_raw && !decode_jpeg(bytes, size, source)) return false;
  bool fits =
      how->settings->height || (source->height == target.height && source->width == target.width);
  bool is_done = fits && !augment(how, seed, job, is_raw ? bytes : NULL);
  if (source->pixels != target.pixels) free(source->pixels);
  return is_done;
}

static int compare_id(const void *id, const void *shard) { return memcmp(id, shard, SHARD_ID_SIZE); }

static String opened(const char *bytes, size_t size, const Shard *shards, int64_t shard_count) {
  String string = {bytes, size, .file = -1};
  if (!parse_reference(bytes, size, &string.range)) return string;
  const Shard *shard =
      bsearch(string.range.shard_id, shards, (size_t)shard_count, sizeof *shard, compare_id);
  if (shard && (int64_t)(string.range.offset + string.range.length) <= shard->size)
    string.file = open((const char *)shards + shard->path, O_RDONLY | O_CLOEXEC);
  if (string.file >= 0) announce_range(string.file, &string.range);
  return string;
}

static int64_t augment_camera(const Camera *camera, const Shard *shards, int64_t shard_count) {
  Augmentation how = unpacked(camera->settings, camera->step_count);
  const int64_t *bounds = camera->bounds;
  int64_t left = 0;
  for (int64_t first = 0; first < camera->count; first += READS_AT_ONCE) {
    String strings[READS_AT_ONCE];
    int64_t stop = first + READS_AT_ONCE < camera->count ? first + READS_AT_ONCE : camera->count;
    for (int64_t i = first; i < stop; i++)
      if (camera->is_left[i])
        strings[i - first] =
            opened(camera->text + bounds[i], bounds[i + 1] - bounds[i], shards, shard_count);
    for (int64_t i = first; i < stop; i++) {
      if (!camera->is_left[i]) continue;
      String *string = strings + i - first;
      char *read = string->file < 0 ? NULL : malloc(string->range.length + 1);
      if (read && !read_range(string->file, &string->range, read))
        string->bytes = read, string->size = string->range.length;
      if (string->file >= 0) close(string->file);
      const Seed *seed = camera->seeds ? camera->seeds + i : NULL;
      left += camera->is_left[i] = !augment_string(&how, seed, nth(camera->target, i),
                                                   (const uint8_t *)string->bytes, string->size);
      free(read);
    }
  }
  return left;
}

/* Renders the strings that `is_left` marks, if they are padding, raw or JPEG, or refer to such in
 * `shards`. Any other keeps its mark, for Python to decode it or to name its fault. Returns whether
 * all are done. */
EXPORT bool augment_strings(const Camera *cameras, int64_t count, const Shard *shards,
                            int64_t shard_count) {
  int64_t left = 0;
  for (int64_t i = 0; i < count; i++) left += augment_camera(cameras + i, shards, shard_count);
  return !left;
}
