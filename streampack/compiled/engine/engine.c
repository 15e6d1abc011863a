// The built-in engine. It takes the steps of `tokenizers` in their order, and remembers the ids of each word:
//
//     added tokens -> normalizer -> normalized added tokens -> prefix -> splitters -> cache of words -> model
//
// tokenization/native/library.py repeats the structs that Python fills in. Python owns all that they point to.

#include "../python.h"
#include "base.h"
#include "models.h"
#include "normalizer.h"
#include "splitter.h"
// It needs the three above.
#include "cache.h"

enum { MOST_SPLITTERS = 8, MOST_WAITING = 192 << 10 };  // the second in bytes of ids, which so stay in the CPU's cache
enum { STRIPS_LEFT = 1, STRIPS_RIGHT = 2, IS_TEXT = 4, IS_DOUBTFUL = 8, FLAG_BITS = 4 };  // below an added token's id
enum { NEVER, FIRST, ALWAYS };  // which parts of a text get a space in front

typedef struct {
    Table names;      // a trie of ids with their flags
    const u8 *first;  // by byte: whether a name begins with it. NULL if there is nothing to look for.
} AddedTokens;

typedef struct {
    Model model;
    AddedTokens added[2];  // those that are looked for before normalizing, and those after it
    Normalizer normalizer;
    Splitter splitters[MOST_SPLITTERS];
    int32_t splitter_count, prefix;
} Tokenizer;

typedef struct {
    size_t end, holes_end;  // of a text, in the bytes of the output and among the holes
} Mark;

typedef struct {
    Cache cache;
    Buffer answer, marks, padded, normal[2], prefixed, ends[MOST_SPLITTERS];
} Workspace;

// Each splitter cuts the words of the one before.
static bool encode_by_splitter(const Tokenizer *tokenizer, Workspace *own, int number, const u8 *text, size_t size) {
    const Splitter *splitter = &tokenizer->splitters[number];
    u32 *ends = size < PLACE / 8 ? reserve(&own->ends[number], (size + 2) * sizeof(u32)) : NULL;
    if (!ends) return false;
    size_t count = split(splitter, text, size, ends);
    if (number + 1 == tokenizer->splitter_count)
        return encode_words(&own->cache, text, ends, count, splitter->drops_unmatched);
    for (; count--; ends++) {
        size_t start = ends[0] & PLACE, end = ends[1] & PLACE;
        if (ends[1] & UNMATCHED && splitter->drops_unmatched) continue;
        if (!encode_by_splitter(tokenizer, own, number + 1, text + start, end - start)) return false;
    }
    return true;
}

static bool encode_around(const Tokenizer *, Workspace *, bool is_normal, const u8 *text, size_t size, bool is_first);

// A part of a text in which there is no added token of one kind.
static bool encode_part(const Tokenizer *tokenizer, Workspace *own, bool is_normal, const u8 *text, size_t size,
                        bool is_first) {
    if (!size) return true;
    if (!is_normal) {
        const Normalizer *normalizer = &tokenizer->normalizer;
        if (normalizer->is_used && !normalize(normalizer, own->normal, &text, &size)) return false;
        return encode_around(tokenizer, own, true, text, size, is_first);
    }
    size_t at = own->prefixed.used = 0;
    u32 first = next_character(text, &at);
    bool has_space = first == ' ' || (first == METASPACE && tokenizer->model.has_metaspace);
    if (!has_space && (tokenizer->prefix == ALWAYS || (tokenizer->prefix == FIRST && is_first))) {
        if (!append(&own->prefixed, " ", 1) || !append(&own->prefixed, text, size)) return false;
        text = own->prefixed.data, size = own->prefixed.used;
    }
    return encode_by_splitter(tokenizer, own, 0, text, size);
}

// The first name wins, and of those the longest. As in `tokenizers`, the next one may begin in stripped whitespace.
static bool encode_around(const Tokenizer *tokenizer, Workspace *own, bool is_normal, const u8 *text, size_t size,
                          bool is_first) {
    const AddedTokens *added = &tokenizer->added[is_normal];
    size_t done = 0;
    for (size_t start = 0; added->first && start < size; start++) {
        if (!added->first[text[start]]) continue;
        int32_t token = NONE;
        size_t end = start;
        u32 node = added->names.size;
        const Slot *slot;
        for (size_t at = start; at < size && (slot = descend(&added->names, &node, next_character(text, &at)));)
            if (slot->value != NONE) token = slot->value, end = at;
        if (token == NONE) continue;
        if (!(token & IS_TEXT)) {
            if (token & IS_DOUBTFUL || (token & STRIPS_LEFT && start < done)) return false;
            size_t before = start < done ? done : token & STRIPS_LEFT ? before_whitespace(text, done, start) : start;
            if (!encode_part(tokenizer, own, is_normal, text + done, before - done, is_first && !done)) return false;
            int32_t id = token >> FLAG_BITS;
            if (!append(&own->cache.output, &id, sizeof id)) return false;
            done = token & STRIPS_RIGHT ? after_whitespace(text, end, size) : end;
        }
        start = end - 1;
    }
    return encode_part(tokenizer, own, is_normal, text + done, size - done, is_first && !done);
}

typedef struct {
    const u8 *bytes;
    ptrdiff_t size, characters;  // the second is NONE if it is not known
} Text;

// Finds the UTF-8 of a list's strings or bytearrays, which spares copying them.
EXPORTED void find_texts(Object *list, Text *texts, ptrdiff_t count) {
    for (ptrdiff_t at = 0; at < count; at++, texts++) {
        Object *text = python.PyList_GetItem(list, at);
        if (python.PyObject_IsInstance(text, python.PyByteArray_Type) == 1)
            *texts = (Text){(u8 *)python.PyByteArray_AsString(text), python.PyByteArray_Size(text), NONE};
        else if ((texts->bytes = (const u8 *)python.PyUnicode_AsUTF8AndSize(text, &texts->size)))
            texts->characters = python.PyUnicode_GetLength(text);
        else
            return;
    }
}

// Writes the ids of a text with its holes filled.
static void fill(const Cache *cache, const Mark *mark, u8 *ids) {
    const u8 *output = cache->output.data;
    size_t done = mark->end;
    for (size_t at = mark->holes_end; at < mark[1].holes_end; at++) {
        Hole hole = ((Hole *)cache->holes.data)[at];
        Span span = ((NewWord *)cache->new_words.data)[hole.word].ids;
        memcpy(ids, output + done, hole.place - done);
        ids += hole.place - done, done = hole.place;
        memcpy(ids, (int32_t *)cache->new_ids.data + span.start, (size_t)span.count * sizeof(int32_t));
        ids += (size_t)span.count * sizeof(int32_t);
    }
    memcpy(ids, output + done, mark[1].end - done);
}

// The number of ids that `fill` would write, or NONE.
static ptrdiff_t length_of(const Cache *cache, const Mark *mark) {
    ptrdiff_t length = (ptrdiff_t)((mark[1].end - mark->end) / sizeof(int32_t));
    for (size_t at = mark->holes_end; at < mark[1].holes_end; at++) {
        ptrdiff_t more = ((NewWord *)cache->new_words.data)[((Hole *)cache->holes.data)[at].word].ids.count;
        if (length += more, more == NONE) return NONE;
    }
    return length;
}

// Each of the next three leaves something in the workspace's `answer`, and gives its size, or NONE if memory runs out.

// Writes the ids of the texts, and leaves those that find no room. Each text's `size` becomes their number, or NONE.
EXPORTED ptrdiff_t encode(const Tokenizer *tokenizer, Workspace *own, Text *texts, size_t count, int32_t *ids,
                          size_t room) {
    Cache *cache = &own->cache;
    Mark *marks = reserve(&own->marks, (count + 1) * sizeof(Mark));
    if (!marks || !reserve(&cache->output, 0) || !reserve(&cache->new_ids, 0)) return NONE;
    own->answer.used = 0;
    for (Text *text = texts, *last = texts + count; texts < last;) {
        begin_round(cache);
        for (marks[0] = (Mark){0, 0}; text < last && cache->output.used + cache->new_words.used < MOST_WAITING;
             text++) {
            own->padded.used = 0;
            if (!append(&own->padded, text->bytes, (size_t)text->size)) return NONE;
            text->size = encode_around(tokenizer, own, false, own->padded.data, own->padded.used, true) ? 0 : NONE;
            marks[text - texts + 1] = (Mark){cache->output.used, cache->holes.used / sizeof(Hole)};
        }
        resolve(&tokenizer->model, cache);
        for (const Mark *mark = marks; texts < text; texts++, mark++) {
            if (texts->size == NONE || (texts->size = length_of(cache, mark)) == NONE) continue;
            size_t length = (size_t)texts->size;
            if (length <= room) {
                fill(cache, mark, (u8 *)ids), ids += length, room -= length;
                continue;
            }
            u8 *end = end_of(&own->answer, length * sizeof *ids);
            if (!end) return NONE;
            fill(cache, mark, end), own->answer.used += length * sizeof *ids, room = 0;
        }
    }
    return (ptrdiff_t)own->answer.used;
}

static inline bool is_ascii(const u8 *text, size_t size) {
    u64 bits = 0;
#pragma GCC unroll 8
    for (size_t at = 0; at < size; at += 8) bits |= load(text + at);
    return !(bits & 0x8080808080808080u);
}

// Leaves the characters that are not KNOWN, and marks them so.
EXPORTED ptrdiff_t new_characters(const Tokenizer *tokenizer, Workspace *own, const Text *texts, size_t count) {
    Buffer *answer = &own->answer;
    u8 *traits = tokenizer->normalizer.traits;
    for (answer->used = 0; count--; texts++) {
        const u8 *text = texts->bytes;
        size_t size = texts->size == texts->characters ? 0 : (size_t)texts->size;
        for (size_t at = 0, start; at < size;) {
            while (at + 64 <= size && is_ascii(text + at, 64)) at += 64;
            while (at + 16 <= size && is_ascii(text + at, 16)) at += 16;
            for (size_t end = least(at + 16, size); (start = at) < end;) {
                u32 code = next_character(text, &at);
                if (RARELY(!traits[code]) && (traits[code] = KNOWN, !append(answer, text + start, at - start)))
                    return NONE;
            }
        }
    }
    return (ptrdiff_t)answer->used;
}

// Leaves the clusters that the normalizer's table lacks. Each is followed by 0xFF.
EXPORTED ptrdiff_t new_clusters(const Tokenizer *tokenizer, Workspace *own, const Text *texts, size_t count) {
    const Normalizer *normalizer = &tokenizer->normalizer;
    Buffer *answer = &own->answer;
    for (answer->used = 0; count--; texts++) {
        const u8 *text = texts->bytes;
        size_t size = (size_t)texts->size;
        for (size_t at = 0, start; (start = at = after_simple(normalizer, text, at, size)) < size;) {
            if (next_cluster(normalizer, text, &at, size) != unknown) continue;
            if (!append(answer, text + start, at - start) || !append(answer, "\xFF", 1)) return NONE;
        }
    }
    return (ptrdiff_t)answer->used;
}

EXPORTED const void *answer_of(const Workspace *own) { return own->answer.data; }

// A workspace begins as so many zero bytes.
EXPORTED size_t workspace_bytes(void) { return sizeof(Workspace); }

static void free_from(size_t least, Buffer *buffer) {
    if (buffer->room >= least) free(buffer->data), *buffer = (Buffer){NULL, 0, 0};
}

// Frees those that have at least so many bytes.
EXPORTED void free_buffers(Workspace *own, size_t least) {
    Cache *cache = &own->cache;
    Buffer *buffers[] = {&cache->output,     &cache->holes,   &cache->new_words, &cache->new_bytes, &cache->new_ids,
                         &cache->characters, &cache->scratch, &own->marks,       own->normal,       own->normal + 1,
                         &own->prefixed,     &own->padded,    &own->answer};
    for (size_t at = 0; at < sizeof buffers / sizeof *buffers; at++) free_from(least, buffers[at]);
    for (int at = 0; at < MOST_SPLITTERS; at++) free_from(least, &own->ends[at]);
}
