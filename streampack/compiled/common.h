// What all the C files use: a few types, UTF-8, and arrays that grow.

#pragma once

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

enum { PADDING = 16 };  // the bytes that may be read after the end of a buffer

// The character at `*at`, which moves past it.
static inline u32 next_character(const u8 *text, size_t *at) {
    const u8 *own = text + *at;
    if (own[0] < 0x80) return *at += 1, own[0];
    if (own[0] < 0xE0) return *at += 2, (own[0] & 31u) << 6 | (own[1] & 63);
    if (own[0] < 0xF0) return *at += 3, (own[0] & 15u) << 12 | (own[1] & 63u) << 6 | (own[2] & 63);
    return *at += 4, (own[0] & 7u) << 18 | (own[1] & 63u) << 12 | (own[2] & 63u) << 6 | (own[3] & 63);
}

// Gives the number of its bytes.
static inline size_t write_character(u32 code, u8 *to) {
    if (code < 0x80) return *to = (u8)code, 1;
    size_t size = 2 + (code >= 0x800) + (code >= 0x10000);
    for (size_t at = size - 1; at > 0; at--, code >>= 6) to[at] = 0x80 | (code & 63);
    return *to = (u8)(0xF00u >> size | code), size;
}

// Unicode's White_Space, which is the same in all its versions since 2013.
static inline bool is_whitespace(u32 code) {
    if (code < 0x85) return code == ' ' || (code >= '\t' && code <= '\r');
    return code == 0x85 || code == 0xA0 || code == 0x1680 || (code >= 0x2000 && code <= 0x200A) || code == 0x2028 ||
           code == 0x2029 || code == 0x202F || code == 0x205F || code == 0x3000;
}

typedef struct {
    void *data;
    size_t room, used;  // in bytes
} Buffer;

// The buffer's memory, with at least so many bytes and its old contents. NULL if there is no memory left.
static inline void *reserve(Buffer *buffer, size_t bytes) {
    if (RARELY(bytes + PADDING > buffer->room)) {
        size_t room = bytes + bytes / 2 + PADDING;
        void *data = realloc(buffer->data, room);
        if (!data) return NULL;
        buffer->data = data, buffer->room = room;
    }
    return buffer->data;
}

// The end of what is used, with room for so many bytes after it; or NULL.
static inline void *end_of(Buffer *buffer, size_t bytes) {
    u8 *data = reserve(buffer, buffer->used + bytes);
    return data ? data + buffer->used : NULL;
}

static inline bool append(Buffer *buffer, const void *bytes, size_t count) {
    void *end = end_of(buffer, count);
    if (end) memcpy(end, bytes, count), buffer->used += count;
    return end;
}

static inline u64 load(const u8 *bytes) {
    u64 value;
    memcpy(&value, bytes, sizeof value);
    return value;
}
