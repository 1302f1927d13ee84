/* Decodes colour JPEGs as TensorFlow does, with the libjpeg-turbo that Pillow has loaded. Through
 * Python, each image would wait for the interpreter's lock. */
#ifndef DLIMP_JPEG_H
#define DLIMP_JPEG_H

#include "render.h"

/* `library` is the path of a loaded library that links to libjpeg-turbo. */
bool find_libjpeg(const char *library);

/* Decodes into the pixels of `image` if it has some and the JPEG has its size, and otherwise into
 * new ones that the caller frees. False for a JPEG that is grey, damaged or at all unusual. */
bool decode_jpeg(const uint8_t *bytes, size_t size, Image *image);

#endif
