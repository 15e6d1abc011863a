// Choosing single tokens for a masked language model, and hiding them, as blocks/objectives/masked.py does it.

#include "common.h"

enum { IGNORED = -100 };

// masked.py repeats this struct.
typedef struct {
    const bool *is_ordinary;  // by id
    const int64_t *ordinary_ids;
    u64 id_count, ordinary_count;
    u64 rank_key, fate_key, drawn_key;
    u64 likely_rank;                 // that of a chosen token is hardly ever higher
    double mask_share, drawn_share;  // the second includes the first
    int64_t mask;
} Masking;

// As `hashes` in _util/randomness.py.
static inline u64 hash(u64 key, u64 index) {
    u64 value = index * 0x9E3779B97F4A7C15u + key;
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9u;
    value = (value ^ value >> 27) * 0x94D049BB133111EBu;
    return value ^ value >> 31;
}

static inline double fate_of(const Masking *own, u64 place) {
    return (double)(int64_t)(hash(own->fate_key, place) >> 11) * 0x1p-53;
}

// The highest of the `count` lowest ranks, found four bits at a time. No two are equal, and they are written over.
static u64 highest_chosen(u64 *ranks, size_t size, size_t count) {
    for (int shift = 60; size > 1; shift -= 4) {
        size_t with_digit[16] = {0}, digit = 0, kept = 0;
        for (size_t at = 0; at < size; at++) with_digit[ranks[at] >> shift & 15]++;
        while (with_digit[digit] < count) count -= with_digit[digit++];
        for (size_t at = 0; at < size; at++) kept += ((ranks[kept] = ranks[at]) >> shift & 15) == digit;
        size = kept;
    }
    return ranks[0];
}

// Writes the places of up to `count` tokens to the start of `chosen`, and gives their number.
static size_t choose(const Masking *own, const int64_t *ids, size_t width, u64 first, size_t count, u64 *chosen) {
    u64 *ranks = chosen + width, *spare = ranks + width, key = own->rank_key, last_id = own->id_count - 1;
    const bool *is_ordinary = own->is_ordinary;
    size_t found = 0, kept = 0;
    for (u64 most = own->likely_rank;; most = UINT64_MAX, found = 0) {
        size_t low = 0;
        for (size_t at = 0; at < width; at++) chosen[low] = at, low += hash(key, first + at) <= most;
        for (size_t number = 0; number < low; number++) {
            u64 at = chosen[found] = chosen[number], id = (u64)ids[at];
            ranks[found] = hash(key, first + at), found += is_ordinary[id < last_id ? id : last_id];
        }
        if (found > count) break;
        if (most == UINT64_MAX) return found;
    }
    u64 highest = highest_chosen(memcpy(spare, ranks, found * sizeof *ranks), found, count);
    for (size_t at = 0; at < found; at++) chosen[kept] = chosen[at], kept += ranks[at] <= highest;
    return kept;
}

// `counts` has the wanted targets of each block, and then those that it got. `scratch` has room for three blocks.
EXPORTED void mask_tokens(const Masking *masking, int64_t *ids, int64_t *labels, const int64_t *numbers,
                          int64_t *counts, u64 *scratch, size_t blocks, size_t width) {
    const Masking own = *masking;
    for (size_t block = 0; block < blocks; block++, ids += width, labels += width) {
        for (size_t at = 0; at < width; at++) labels[at] = IGNORED;
        u64 first = (u64)numbers[block] * width;
        size_t count = choose(&own, ids, width, first, (size_t)counts[block], scratch), unmasked = 0;
        for (size_t number = 0; number < count; number++) {
            u64 at = scratch[unmasked] = scratch[number];
            labels[at] = ids[at], ids[at] = own.mask;
            unmasked += fate_of(&own, first + at) >= own.mask_share;
        }
        for (u64 *at = scratch; at < scratch + unmasked; at++) {
            int64_t drawn = own.ordinary_ids[(hash(own.drawn_key, first + *at) >> 1) % own.ordinary_count];
            ids[*at] = fate_of(&own, first + *at) < own.drawn_share ? drawn : labels[*at];
        }
        counts[block] = (int64_t)count;
    }
}
