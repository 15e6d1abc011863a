// Copying many runs of one array into another, for `copy_runs` in _util/arrays.py.

#include "common.h"

// `runs` has all the places in the target, then all the starts in the source, and then all the sizes, in bytes.
// False if a run lies outside either array.
EXPORTED bool copy_runs(u8 *target, size_t target_size, const u8 *source, size_t source_size, const u64 *runs,
                        size_t count) {
    for (const u64 *run = runs; run < runs + count; run++) {
        u64 place = run[0], start = run[count], size = run[2 * count];
        if (!size) continue;
        if (size > target_size || place > target_size - size) return false;
        if (size > source_size || start > source_size - size) return false;
        memcpy(target + place, source + start, size);
    }
    return true;
}
