// What all the C files use.

#include <math.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "This code needs a little-endian processor."
#endif

#ifdef _WIN32
#define EXPORTED __declspec(dllexport)
#else
#define EXPORTED __attribute__((visibility("default")))
#endif
#define RARELY(condition) __builtin_expect(!!(condition), 0)

typedef uint8_t u8;
typedef uint32_t u32;
typedef uint64_t u64;
