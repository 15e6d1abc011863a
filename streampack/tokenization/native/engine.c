// The built-in engine. It takes the steps of `tokenizers` in their order, and remembers the ids of each word:
//
//     added tokens -> normalizer -> normalized added tokens -> prefix -> splitters -> cache of words -> model
//
// library.py repeats the structs that Python fills in. Python owns all that they point to.

#include <math.h>
#include <stddef.h>

#include "base.h"
#include "models.h"
#include "normalizer.h"
#include "splitter.h"

enum { MOST_SPLITTERS = 8 };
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
    const u32 *spelling;  // for a byte-level model, the character of each byte; else NULL
    int32_t splitter_count, prefix;
    int32_t has_metaspace, strips_words, marks_words;  // see `characters_of`
} Tokenizer;

// The cache has two entries in each line of the CPU's cache. A new word pushes the older one out.
enum { LINE_BITS = 18, STORE = 1 << 22, IN_KEY = 15, IN_ENTRY = 3, LONGEST_CACHED = 255, BATCH = 64 };

typedef struct {
    u64 low, high;  // the first IN_KEY bytes of a word, and its size
} Key;

typedef struct {
    Key key;
    int32_t ids[IN_ENTRY];  // or the place in the store of its ids, and of its bytes if the key lacks some
    u32 count;              // of the ids; or if they are in the store, of those and IN_ENTRY + 1 more
} Entry;

typedef struct {
    Entry lines[1 << LINE_BITS][2];
    int32_t store[STORE];
    size_t stored;
    Buffer output, normal[2], prefixed, ends[MOST_SPLITTERS], word, scratch;
    size_t count;  // of the ids in the output
} Workspace;

// The characters that the model gets. Spaces stay in the text until here, so that most words are never rewritten.
static size_t characters_of(const Tokenizer *tokenizer, const u8 *text, size_t size, u32 *word) {
    size_t length = 0, at = tokenizer->strips_words ? after_whitespace(text, 0, size) : 0, next = at;
    if (tokenizer->marks_words && at < size && next_character(text, &next) != METASPACE) word[length++] = METASPACE;
    while (at < size) {
        u32 code = tokenizer->spelling ? tokenizer->spelling[text[at++]] : next_character(text, &at);
        word[length++] = code == ' ' && tokenizer->has_metaspace ? METASPACE : code;
    }
    return length;
}

// The end of the output, with room for so many ids and for a batch of short words.
static inline int32_t *room_for(Workspace *own, size_t count) {
    int32_t *ids = reserve(&own->output, (own->count + count + BATCH * IN_ENTRY) * sizeof(int32_t));
    return ids ? ids + own->count : NULL;
}

static void remember(Workspace *own, Entry *line, Key key, const u8 *text, size_t size, int32_t *ids, size_t count) {
    Entry entry = {key, {ids[0], ids[1], ids[2]}, (u32)count};
    if (size > IN_KEY || count > IN_ENTRY) {
        size_t bytes = size > IN_KEY ? size : 0, needed = count + (bytes + 3) / 4;
        if (own->stored + needed + PADDING > STORE) memset(own->lines, 0, sizeof own->lines), own->stored = 0;
        memcpy(own->store + own->stored, ids, count * sizeof(int32_t));
        memcpy(own->store + own->stored + count, text, bytes);
        entry.ids[0] = (int32_t)own->stored, entry.count += IN_ENTRY + 1;
        own->stored += needed;
    }
    line[1] = line[0], line[0] = entry;
}

static inline bool has_key(const Entry *entry, Key key) {
    return !((entry->key.low ^ key.low) | (entry->key.high ^ key.high));
}

// For a word whose ids are in the store, or not known yet.
static __attribute__((noinline)) bool encode_word(const Tokenizer *tokenizer, Workspace *own, Entry *line, Key key,
                                                  const u8 *text, size_t size) {
    int32_t *ids = room_for(own, 4 * (size + 1));
    if (!ids) return false;
    for (const Entry *entry = line; entry < line + 2 && size <= LONGEST_CACHED; entry++) {
        if (!has_key(entry, key) || entry->count <= IN_ENTRY) continue;
        const int32_t *stored = own->store + entry->ids[0];
        size_t count = entry->count - (IN_ENTRY + 1);
        if (size > IN_KEY && memcmp(stored + count, text, size)) continue;
        for (size_t at = 0; at < count; at += 8) memcpy(ids + at, stored + at, 8 * sizeof(int32_t));
        own->count += count;
        return true;
    }
    u32 *word = reserve(&own->word, (size + 1) * sizeof(u32));
    if (!word) return false;
    ptrdiff_t count = by_model(&tokenizer->model, &own->scratch, word, characters_of(tokenizer, text, size, word), ids);
    if (count == NONE) return false;
    if (size <= LONGEST_CACHED) remember(own, line, key, text, size, ids, (size_t)count);
    own->count += (size_t)count;
    return true;
}

static inline u64 load(const u8 *bytes) {
    u64 value;
    memcpy(&value, bytes, sizeof value);
    return value;
}

// A batch's lines are fetched from memory all at once, before the first of them is needed.
static bool encode_words(const Tokenizer *tokenizer, Workspace *own, const u8 *text, const u32 *ends, size_t count) {
    static const u8 mask[2 * IN_KEY + 2] = {255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255};
    struct {
        Key key;
        Entry *line;
        u32 start, size;
    } words[BATCH];
    for (u32 start = 0, taken; count; ends += taken, count -= taken) {
        taken = count < BATCH ? (u32)count : BATCH;
        for (u32 at = 0; at < taken; start = ends[at++] & ~DROPPED) {
            u32 size = ends[at] & DROPPED ? 0 : ends[at] - start, kept = size < IN_KEY ? size : IN_KEY;
            const u8 *bytes = text + start, *own_mask = mask + IN_KEY - kept;
            Key key = {load(bytes) & load(own_mask), load(bytes + 8) & load(own_mask + 8)};
            key.high |= (u64)(size < LONGEST_CACHED ? size : LONGEST_CACHED) << 56;
            u64 last = load(bytes + size - kept + 7) & -(u64)(size > IN_KEY);
            u64 hash = key.low * 0x9E3779B97F4A7C15u + key.high * 0xBF58476D1CE4E5B9u + last;
            Entry *line = own->lines[(hash ^ hash >> 32) * 0x94D049BB133111EBu >> (64 - LINE_BITS)];
            __builtin_prefetch(line);
            words[at].key = key, words[at].line = line, words[at].start = start, words[at].size = size;
        }
        int32_t *ids = room_for(own, 0);
        if (!ids) return false;
        for (u32 at = 0; at < taken; at++) {
            Key key = words[at].key;
            const Entry *entry = words[at].line + !has_key(words[at].line, key);
            if (RARELY(!has_key(entry, key) || entry->count > IN_ENTRY)) {
                own->count = (size_t)(ids - (int32_t *)own->output.data);
                if (!encode_word(tokenizer, own, words[at].line, key, text + words[at].start, words[at].size))
                    return false;
                ids = (int32_t *)own->output.data + own->count;
                continue;
            }
            u32 found = entry->count;
            memcpy(ids, (const u8 *)entry + sizeof(Key), sizeof(Entry) - sizeof(Key));  // one move, with the count
            ids += found;
        }
        own->count = (size_t)(ids - (int32_t *)own->output.data);
    }
    return true;
}

// Each splitter cuts the words of the one before.
static bool encode_by_splitter(const Tokenizer *tokenizer, Workspace *own, int number, const u8 *text, size_t size) {
    u32 *ends = size < DROPPED / 16 ? reserve(&own->ends[number], (size + 1) * sizeof(u32)) : NULL;
    if (!ends) return false;
    size_t count = split(&tokenizer->splitters[number], text, size, ends);
    if (number + 1 == tokenizer->splitter_count) return encode_words(tokenizer, own, text, ends, count);
    for (size_t at = 0, start = 0; at < count; start = ends[at++] & ~DROPPED)
        if (!(ends[at] & DROPPED) && !encode_by_splitter(tokenizer, own, number + 1, text + start, ends[at] - start))
            return false;
    return true;
}

static bool encode_around(const Tokenizer *, Workspace *, bool is_normal, const u8 *text, size_t size, bool is_first);

// A part of a text in which there is no added token of one kind.
static bool encode_part(const Tokenizer *tokenizer, Workspace *own, bool is_normal, const u8 *text, size_t size,
                        bool is_first) {
    if (!size) return true;
    if (!is_normal) {
        if (tokenizer->normalizer.is_used && !normalize(&tokenizer->normalizer, own->normal, &text, &size)) return false;
        return encode_around(tokenizer, own, true, text, size, is_first);
    }
    size_t at = 0, written = 0;
    u32 first = next_character(text, &at);
    bool has_space = first == ' ' || (first == METASPACE && tokenizer->has_metaspace);
    if (!has_space && (tokenizer->prefix == ALWAYS || (tokenizer->prefix == FIRST && is_first))) {
        if (!append(&own->prefixed, &written, " ", 1) || !append(&own->prefixed, &written, text, size)) return false;
        text = own->prefixed.data, size = written;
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
            int32_t *id = room_for(own, 1);
            if (!id) return false;
            *id = token >> FLAG_BITS, own->count++;
            done = token & STRIPS_RIGHT ? after_whitespace(text, end, size) : end;
        }
        start = end - 1;
    }
    return encode_part(tokenizer, own, is_normal, text + done, size - done, is_first && !done);
}

// Each of the next three takes texts that lie end to end, with their sizes. It leaves its result in the output.

// Gives the number of ids. Each size becomes that text's number of ids, or NONE.
EXPORTED size_t encode(const Tokenizer *tokenizer, Workspace *own, const u8 *text, int64_t *sizes, size_t count) {
    own->count = 0;
    for (size_t number = 0; number < count; number++) {
        size_t size = (size_t)sizes[number], before = own->count;
        bool is_done = encode_around(tokenizer, own, false, text, size, true);
        sizes[number] = is_done ? (int64_t)(own->count - before) : NONE;
        own->count = is_done ? own->count : before;
        text += size;
    }
    return own->count;
}

// Gives the bytes of the characters that are not KNOWN, and marks them so. NONE if there is no memory left.
EXPORTED ptrdiff_t new_characters(const Tokenizer *tokenizer, Workspace *own, const u8 *text, const int64_t *sizes,
                                  size_t count) {
    size_t size = 0, written = 0;
    while (count--) size += (size_t)sizes[count];
    for (size_t at = 0, start; (start = at) < size;) {
        if (!((load(text + at) | load(text + at + 8)) & 0x8080808080808080u)) {
            at += 16;
            continue;
        }
        u8 *traits = tokenizer->normalizer.traits + next_character(text, &at);
        if (RARELY(!*traits) && (*traits = KNOWN, !append(&own->output, &written, text + start, at - start))) return NONE;
    }
    return (ptrdiff_t)written;
}

// Gives the bytes of the clusters that the normalizer's table lacks, each followed by 0xFF. NONE as above.
EXPORTED ptrdiff_t new_clusters(const Tokenizer *tokenizer, Workspace *own, const u8 *text, const int64_t *sizes,
                                size_t count) {
    const Normalizer *normalizer = &tokenizer->normalizer;
    size_t written = 0;
    for (; count--; text += *sizes++) {
        for (size_t at = 0, size = (size_t)*sizes, start; (start = at = after_simple(normalizer, text, at, size)) < size;)
            if (next_cluster(normalizer, text, &at, size) == unknown &&
                !(append(&own->output, &written, text + start, at - start) && append(&own->output, &written, "\xFF", 1)))
                return NONE;
    }
    return (ptrdiff_t)written;
}

EXPORTED const void *output_of(const Workspace *own) { return own->output.data; }

// A workspace begins as so many zero bytes.
EXPORTED size_t workspace_bytes(void) { return sizeof(Workspace); }

EXPORTED void free_buffers(Workspace *own) {
    Buffer *buffers[] = {&own->output, own->normal, own->normal + 1, &own->prefixed, &own->word, &own->scratch};
    for (size_t at = 0; at < sizeof buffers / sizeof *buffers; at++) free(buffers[at]->data);
    for (int at = 0; at < MOST_SPLITTERS; at++) free(own->ends[at].data);
}
