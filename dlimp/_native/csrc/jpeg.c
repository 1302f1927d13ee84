#include "jpeg.h"

#include <dlfcn.h>
#include <setjmp.h>
#include <stdlib.h>

/* A build needs no headers of libjpeg. Each of its versions begins its two structs in this way, and
 * the last member leaves room for the rest. */
typedef struct Decoder Decoder;

typedef struct {
  void (*on_error)(Decoder *), (*on_message)(Decoder *, int level), *other_methods[3];
  int code, parameters[20];
  void *rest[16];
} Errors;

struct Decoder {
  Errors *errors;
  void *memory, *progress;
  jmp_buf *escape;
  int is_decoder, state;
  void *source;
  unsigned width, height;
  int channels, stored_colours, decoded_colours;
  unsigned scale[2];
  double gamma;
  int is_buffered, is_raw, transform;
  void *rest[256];
};

enum { RGB = 2, QUICK_TRANSFORM = 1, ROWS_AT_ONCE = 16, MAX_PIXELS = 1 << 27 };

static struct {
  Errors *(*std_error)(Errors *);
  void (*CreateDecompress)(Decoder *, int version, size_t size);
  void (*mem_src)(Decoder *, const uint8_t *, unsigned long size);
  int (*read_header)(Decoder *, int needs_image);
  int (*start_decompress)(Decoder *);
  unsigned (*read_scanlines)(Decoder *, uint8_t **rows, unsigned count);
  int (*finish_decompress)(Decoder *);
  void (*destroy_decompress)(Decoder *);
  int version, size;
  bool is_found;
} jpeg;

static void give_up(Decoder *decoder) { longjmp(*decoder->escape, 1); }

static void give_up_on_warning(Decoder *decoder, int level) {
  if (level < 0) give_up(decoder);
}

static void prepare(Decoder *decoder, Errors *errors, jmp_buf *escape) {
  *decoder = (Decoder){.errors = jpeg.std_error(errors), .escape = escape};
  errors->on_error = give_up, errors->on_message = give_up_on_warning;
}

/* The library refuses a wrong version or size, and its error holds the right one. */
static int expected_in_place_of(int version) {
  /* Two workers may load the kernels at once, and locals would not outlast the jump. */
  static _Thread_local Decoder decoder;
  static _Thread_local Errors errors;
  jmp_buf escape;
  prepare(&decoder, &errors, &escape);
  if (!setjmp(escape)) jpeg.CreateDecompress(&decoder, version, 0);
  return errors.parameters[0];
}

bool find_libjpeg(const char *library) {
  void *handle = dlopen(library, RTLD_LAZY | RTLD_NOLOAD);
#define FIND(name) (*(void **)&jpeg.name = dlsym(handle, "jpeg_" #name))
  /* Only libjpeg-turbo can skip rows. Another libjpeg would give other pixels. */
  if (!(handle && dlsym(handle, "jpeg_skip_scanlines") && FIND(std_error) &&
        FIND(CreateDecompress) && FIND(mem_src) && FIND(read_header) && FIND(start_decompress) &&
        FIND(read_scanlines) && FIND(finish_decompress) && FIND(destroy_decompress)))
    return false;
  jpeg.version = expected_in_place_of(0);
  jpeg.size = expected_in_place_of(jpeg.version);
  return jpeg.is_found = jpeg.version >= 62 && jpeg.version <= 80 &&
                         (size_t)jpeg.size <= sizeof(Decoder);
}

static bool decode(Decoder *decoder, const uint8_t *bytes, size_t size, Image *image) {
  jmp_buf *escape = decoder->escape;
  if (setjmp(*escape)) return false;
  jpeg.CreateDecompress(decoder, jpeg.version, (size_t)jpeg.size);
  jpeg.mem_src(decoder, bytes, size);
  jpeg.read_header(decoder, true);
  int64_t height = decoder->height, width = decoder->width;
  /* The default gamma also shows that the struct is laid out as above. */
  if (decoder->channels != 3 || decoder->decoded_colours != RGB || decoder->gamma != 1 ||
      height * width > MAX_PIXELS)
    return false;
  if (!image->pixels || image->height != height || image->width != width)
    *image = (Image){malloc(3 * height * width), height, width, 3, false};
  if (!image->pixels) return false;

  decoder->transform = QUICK_TRANSFORM;
  jpeg.start_decompress(decoder);
  for (int64_t y = 0; y < height;) {
    uint8_t *rows[ROWS_AT_ONCE];
    unsigned count = height - y < ROWS_AT_ONCE ? height - y : ROWS_AT_ONCE;
    for (unsigned i = 0; i < count; i++) rows[i] = (uint8_t *)image->pixels + 3 * width * (y + i);
    if (!(count = jpeg.read_scanlines(decoder, rows, count))) return false;
    y += count;
  }
  return jpeg.finish_decompress(decoder);
}

bool decode_jpeg(const uint8_t *bytes, size_t size, Image *image) {
  if (!jpeg.is_found || size < 2 || bytes[0] != 0xFF || bytes[1] != 0xD8) return false;
  Decoder decoder;
  Errors errors;
  jmp_buf escape;
  prepare(&decoder, &errors, &escape);
  void *given = image->pixels;
  bool is_done = decode(&decoder, bytes, size, image);
  jpeg.destroy_decompress(&decoder);
  if (!is_done && image->pixels != given) free(image->pixels), image->pixels = given;
  return is_done;
}
