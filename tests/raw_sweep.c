/* Unpacks seeded, mutated raw images between exactly sized buffers. scripts/check_kernels.sh runs it
 * under sanitizers. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "raw.h"

int main(int argc, char **argv) {
  int jobs = argc > 1 ? atoi(argv[1]) : 1000, unpacked = 0;
  srand(0);
  for (int n = 0; n < jobs; n++) {
    int64_t height = 1 + rand() % 5, width = 1 + rand() % 40;
    size_t whole = RAW_HEADER_SIZE + height * raw_stride(width), size = rand() % 4 ? whole : 1 + rand() % whole;
    uint8_t header[RAW_HEADER_SIZE] = {'B', 'M', [6] = 'd', 'l', 'm', 'p', RAW_HEADER_SIZE,
                                       [18] = width, [22] = height, [28] = 24};
    if (rand() % 2) header[rand() % RAW_HEADER_SIZE] = rand();
    uint8_t *bytes = malloc(size);
    for (size_t i = 0; i < size; i++) bytes[i] = i < RAW_HEADER_SIZE ? header[i] : rand();
    if (parse_raw(bytes, size, &height, &width)) {
      uint8_t *pixels = malloc(3 * height * width), *rows = bytes + RAW_HEADER_SIZE;
      turn_rows(rows, raw_stride(width), pixels, 3 * width, height, width);
      for (int64_t i = 0; i < 3 * height * width; i++) {
        int64_t y = i / 3 / width, x = i / 3 % width;
        if (pixels[i] != rows[(height - 1 - y) * raw_stride(width) + 3 * x + 2 - i % 3]) return 1;
      }
      free(pixels);
      unpacked++;
    }
    free(bytes);
  }
  printf("%d raw images unpacked, %d refused\n", unpacked, jobs - unpacked);
  return 0;
}
