// Copying many runs of one array into another, for `copy_runs` in _util/arrays.py.

#include "common.h"

static void widen(int64_t *restrict target, const int32_t *restrict source, size_t length) {
    size_t at = 0;
    for (; at + 8 <= length; at += 8)  // a fixed count lets the compiler take several at once
        for (size_t own = 0; own < 8; own++) target[at + own] = source[at + own];
    for (; at < length; at++) target[at] = source[at];
}

// `runs` has all the places in the target, then all the starts in the source, and then all the lengths.
// Entries keep their size, or grow from int32 to int64. False if a run lies outside either array.
EXPORTED bool copy_runs(u8 *target, size_t target_length, size_t target_bytes, const u8 *source, size_t source_length,
                        size_t source_bytes, const u64 *runs, size_t count) {
    for (const u64 *run = runs; run < runs + count; run++) {
        u64 place = run[0], start = run[count], length = run[2 * count];
        if (!length) continue;
        if (length > target_length || place > target_length - length) return false;
        if (length > source_length || start > source_length - length) return false;
        if (target_bytes == source_bytes)
            memcpy(target + place * target_bytes, source + start * source_bytes, length * source_bytes);
        else
            widen((int64_t *)target + place, (const int32_t *)source + start, length);
    }
    return true;
}
