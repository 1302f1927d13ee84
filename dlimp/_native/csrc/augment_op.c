/* Registers the op DlimpAugment, which draws a crop and colours for each image, and renders it. It
 * reads raw images from their strings. As TensorFlow ops, which are its fallback, the draws alone
 * take a quarter as long as the rendering. */
#include <string.h>

#include "augment.h"
#include "raw.h"
#include "tensorflow_api.h"

#define OP_NAME "DlimpAugment"

enum { IMAGES, SEEDS, SETTINGS, STEPS, RANGES, INPUT_COUNT };
enum { MAX_RANK = 16 };

static const char *const INPUT_SPECS[INPUT_COUNT + 1] = {
    [IMAGES] = "images: T",         /* [..., height, width, channels], or strings [...] */
    [SEEDS] = "seeds: int64",       /* pairs that images share in equal runs, or none: central */
    [SETTINGS] = "settings: int32", /* as the struct */
    [STEPS] = "steps: int32",       /* [steps, 3], as the struct */
    [RANGES] = "ranges: float",     /* [steps, 4]: as for crop_at, or a width and a low end */
};

/* NULL for a string that is not a whole raw image. */
static const uint8_t *raw_image(const TF_TString *string, Image *image) {
  const uint8_t *bytes = (const uint8_t *)TF_StringGetDataPointer(string);
  return parse_raw(bytes, TF_StringGetSize(string), &image->height, &image->width) ? bytes : NULL;
}

/* Describes the images in `job`, and the output in `shape`. Returns NULL or the fault. */
static const char *read_inputs(TF_Tensor *const *inputs, const Augmentation *how, Job *job,
                               int64_t *shape, int *rank, int64_t *count) {
  if (TF_TensorElementCount(inputs[SETTINGS]) != sizeof(Settings) / sizeof(int32_t) ||
      TF_TensorElementCount(inputs[STEPS]) != 3 * how->step_count || how->step_count > MAX_STEPS ||
      (uint32_t)how->settings->fit >= FIT_COUNT)
    return "the settings or the steps are malformed";
  bool has_strings = TF_TensorType(inputs[IMAGES]) == TF_STRING;
  *rank = TF_NumDims(inputs[IMAGES]) + 3 * has_strings;
  if (*rank < 3 || *rank > MAX_RANK) return "images must have shape [..., height, width, channels]";
  int64_t *sides = shape + *rank - 3;
  sides[0] = sides[1] = 1, sides[2] = 3;
  for (int i = 0; i < TF_NumDims(inputs[IMAGES]); i++) shape[i] = TF_Dim(inputs[IMAGES], i);
  *job = (Job){.source = {NULL, sides[0], sides[1], sides[2], false},
               .sampler = how->settings->sampler,
               .box = WHOLE_IMAGE};
  if (how->settings->height || has_strings)
    sides[0] = how->settings->height, sides[1] = how->settings->width;
  job->target = (Image){NULL, sides[0], sides[1], sides[2], false};
  const char *fault = job_fault(job);
  if (fault) return fault;

  *count = TF_TensorElementCount(inputs[IMAGES]) / (has_strings ? 1 : byte_size(&job->source));
  if ((double)*count * (double)byte_size(&job->target) > 0x1p40)
    return "the output would exceed 1 TiB";
  int64_t words = TF_TensorElementCount(inputs[SEEDS]);
  return words % 2 || (words && *count % (words / 2)) ? "the seeds do not fit the images" : NULL;
}

static void augment_all(TF_OpKernelContext *context, TF_Tensor *const *inputs, TF_Status *status) {
  Augmentation how = {TF_TensorData(inputs[SETTINGS]), TF_TensorData(inputs[STEPS]),
                      TF_TensorData(inputs[RANGES]), TF_TensorElementCount(inputs[RANGES]) / 4};
  Job job;
  int rank;
  int64_t shape[MAX_RANK], count;
  const char *fault = read_inputs(inputs, &how, &job, shape, &rank, &count);
  if (fault) return TF_SetStatus(status, TF_INVALID_ARGUMENT, fault);

  /* One string that needs a decoder makes the result empty, for the caller to take another way. */
  const TF_TString *strings =
      TF_TensorType(inputs[IMAGES]) == TF_STRING ? TF_TensorData(inputs[IMAGES]) : NULL;
  for (int64_t i = 0; strings && i < count; i++)
    if (TF_StringGetSize(&strings[i]) && !raw_image(&strings[i], &job.source))
      count = shape[rank - 3] = 0;
  size_t size = byte_size(&job.target);
  TF_Tensor *output = TF_AllocateOutput(context, 0, TF_UINT8, shape, rank, count * size, status);
  if (!output) return;

  const Seed *seeds = TF_TensorData(inputs[SEEDS]);
  int64_t seed_count = TF_TensorElementCount(inputs[SEEDS]) / 2;
  for (int64_t i = 0; i < count && !fault; i++) {
    job.target.pixels = (char *)TF_TensorData(output) + i * size;
    const uint8_t *raw = strings ? raw_image(&strings[i], &job.source) : NULL;
    if (strings && !raw) {
      memset(job.target.pixels, 0, size);
      continue;
    }
    if (!raw) job.source.pixels = (char *)TF_TensorData(inputs[IMAGES]) + i * byte_size(&job.source);
    fault = augment(&how, seed_count ? &seeds[i / (count / seed_count)] : NULL, job, raw);
  }
  TF_DeleteTensor(output);
  if (fault)
    TF_SetStatus(status, fault == OUT_OF_MEMORY ? TF_RESOURCE_EXHAUSTED : TF_INVALID_ARGUMENT, fault);
}

static void compute(void *state, TF_OpKernelContext *context) {
  (void)state;
  with_inputs(context, INPUT_COUNT, augment_all);
}

__attribute__((constructor)) static void register_augment(void) {
  static const char *const attributes[] = {"T: {uint8, string}", NULL};
  if (find_tensorflow() && find_strings())
    register_op(OP_NAME, attributes, INPUT_SPECS, "augmented: uint8", compute);
}
