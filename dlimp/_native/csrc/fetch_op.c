/* Registers the op DlimpFetch, which replaces references by the bytes that they stand for. Its
 * fallback must take Python's lock for every read, and so stalls beside a busy training loop. */
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "ranges.h"
#include "tensorflow_api.h"

#define OP_NAME "DlimpFetch"

/* The first inputs describe the shards, sorted by id. The strings follow. */
enum { IDS, PATHS, SIZES, STRINGS };
/* Also the most files that one call has open. */
enum { READS_AT_ONCE = 16 };

typedef struct {
  const TF_TString *ids, *paths;
  const int64_t *sizes;
  int64_t count;
} Shards;

typedef struct {
  Range range;
  const char *path;
  int file;
  TF_TString *target;
} Read;

typedef struct {
  Read reads[READS_AT_ONCE];
  int count;
  TF_Status *status;
} Queue;

static int compare_id(const void *id, const void *known) {
  if (TF_StringGetSize(known) != SHARD_ID_SIZE) return -1;
  return memcmp(id, TF_StringGetDataPointer(known), SHARD_ID_SIZE);
}

/* The path of the shard that holds the range, or NULL if none does. */
static const char *locate(const Shards *shards, const Range *range) {
  const TF_TString *id =
      bsearch(range->shard_id, shards->ids, (size_t)shards->count, sizeof *id, compare_id);
  if (!id || (int64_t)(range->offset + range->length) > shards->sizes[id - shards->ids]) return NULL;
  return TF_StringGetDataPointer(&shards->paths[id - shards->ids]);
}

static void fail(TF_Status *status, const Read *read, int error) {
  char message[4400];
  if (error == RANGE_DAMAGED)
    snprintf(message, sizeof message,
             "%s is damaged at byte %" PRIu64 ", or has changed since it was indexed. "
             "Restore the file, or load the dataset and build any table again.",
             read->path, read->range.offset);
  else if (error == ENOENT)
    snprintf(message, sizeof message,
             "%s is gone, as after `dlimp cache --clear` or a move. "
             "Load the dataset again, and build any table again.",
             read->path);
  else
    snprintf(message, sizeof message, "%s cannot be read: %s.", read->path, strerror(error));
  TF_SetStatus(status, TF_DATA_LOSS, message);
}

static void drain(Queue *queue) {
  for (Read *read = queue->reads; read < queue->reads + queue->count; read++) {
    if (TF_GetCode(queue->status) == TF_OK) {
      char *bytes = malloc(read->range.length + 1);
      int error = bytes ? read_range(read->file, &read->range, bytes) : ENOMEM;
      if (error)
        fail(queue->status, read, error);
      else
        TF_StringCopy(read->target, bytes, read->range.length);
      free(bytes);
    }
    close(read->file);
  }
  queue->count = 0;
}

static void fetch(const Shards *shards, const TF_TString *given, TF_TString *target, Queue *queue) {
  const char *text = TF_StringGetDataPointer(given);
  size_t size = TF_StringGetSize(given);
  Read read = {.target = target};
  if (!parse_reference(text, size, &read.range) || !(read.path = locate(shards, &read.range))) {
    TF_StringCopy(target, text, size);
  } else if ((read.file = open(read.path, O_RDONLY | O_CLOEXEC)) < 0) {
    fail(queue->status, &read, errno);
  } else {
    announce_range(read.file, &read.range);
    queue->reads[queue->count++] = read;
    if (queue->count == READS_AT_ONCE) drain(queue);
  }
}

static void fetch_tensor(TF_OpKernelContext *context, int number, const Shards *shards,
                         Queue *queue) {
  TF_Tensor *input = NULL, *output = NULL;
  TF_GetInput(context, STRINGS + number, &input, queue->status);
  if (TF_GetCode(queue->status) != TF_OK) return;
  int64_t shape[UINT8_MAX], count = TF_TensorElementCount(input);
  for (int i = 0; i < TF_NumDims(input); i++) shape[i] = TF_Dim(input, i);
  output = TF_AllocateOutput(context, number, TF_STRING, shape, TF_NumDims(input),
                             (size_t)count * sizeof(TF_TString), queue->status);
  if (output) {
    const TF_TString *given = TF_TensorData(input);
    TF_TString *targets = TF_TensorData(output);
    for (int64_t i = 0; i < count && TF_GetCode(queue->status) == TF_OK; i++)
      fetch(shards, &given[i], &targets[i], queue);
  }
  /* The context keeps the output's memory, which queued reads have yet to fill. */
  TF_DeleteTensor(output);
  TF_DeleteTensor(input);
}

static void fetch_all(TF_OpKernelContext *context, TF_Tensor *const *known, TF_Status *status) {
  Shards shards = {TF_TensorData(known[IDS]), TF_TensorData(known[PATHS]),
                   TF_TensorData(known[SIZES]), TF_TensorElementCount(known[IDS])};
  if (TF_TensorElementCount(known[PATHS]) != shards.count ||
      TF_TensorElementCount(known[SIZES]) != shards.count) {
    TF_SetStatus(status, TF_INVALID_ARGUMENT, "each shard needs an id, a path and a size");
    return;
  }
  Queue queue = {.status = status};
  for (int i = 0; i < TF_NumInputs(context) - STRINGS && TF_GetCode(status) == TF_OK; i++)
    fetch_tensor(context, i, &shards, &queue);
  drain(&queue);
}

static void compute(void *state, TF_OpKernelContext *context) {
  (void)state;
  with_inputs(context, STRINGS, fetch_all);
}

__attribute__((constructor)) static void register_fetch(void) {
  static const char *const attributes[] = {"N: int >= 1", NULL};
  static const char *const inputs[] = {"ids: string", "paths: string", "sizes: int64",
                                       "strings: N * string", NULL};
  if (find_tensorflow() && find_strings())
    register_op(OP_NAME, attributes, inputs, "fetched: N * string", compute);
}
