// From words to ids, by remembering what the model has made of each word.
//
// A word that is not known leaves a *hole* in the output. The model gets many new words at once, which is several
// times as quick, and the holes are filled as the ids are handed over.

enum { LINE_BITS = 18, STORE = 1 << 22, IN_KEY = 15, IN_ENTRY = 3, LONGEST_CACHED = 255, BATCH = 256 };
enum { FIRST_LINES = 1 << 15 };
enum { IS_NEW = IN_ENTRY + 1, IS_STORED };  // in place of a count

typedef struct {
    u64 low, high;  // the first IN_KEY bytes of a word, and its size
} Key;

typedef struct {
    Key key;
    int32_t ids[IN_ENTRY];  // or the number of a new word; or a place in the store, and the count of the ids there
    u32 count;
} Entry;

typedef struct {
    Key key;
    Entry *line;
    size_t start, size;  // of its bytes
} Word;

typedef struct {
    Word word;
    Span ids;
} NewWord;

typedef struct {
    size_t place, word;  // in bytes of the output; and the number of a new word
} Hole;

typedef struct {
    Entry lines[1 << LINE_BITS][2];  // each is a line of the CPU's cache, with the word that was used last in front
    int32_t store[STORE];            // ids that do not fit an entry, and after them a word that does not fit its key
    size_t words_met, line_count;    // the first counts new ones, and the second the lines that are in use
    size_t stored;
    Buffer output, holes, new_words, new_bytes, new_ids, characters, scratch;
} Cache;

static inline bool has_key(const Entry *entry, Key key) {
    return !((entry->key.low ^ key.low) | (entry->key.high ^ key.high));
}

static size_t new_count(const Cache *cache) { return cache->new_words.used / sizeof(NewWord); }

// All new words must have been resolved. New memory is slow to get, so the lines are doubled only as words come.
static void begin_round(Cache *cache) {
    cache->output.used = cache->holes.used = cache->new_words.used = cache->new_bytes.used = cache->new_ids.used = 0;
    if (!cache->line_count) cache->line_count = FIRST_LINES;
    for (size_t count; (count = cache->line_count) < 1 << LINE_BITS && cache->words_met > 2 * count;)
        memcpy(cache->lines + count, cache->lines, count * sizeof *cache->lines), cache->line_count *= 2;
}

// Puts the ids of a new word into its entry, if it still has one.
static void remember(Cache *cache, size_t number) {
    const NewWord *own = (NewWord *)cache->new_words.data + number;
    size_t count = (size_t)own->ids.count, bytes = own->word.size > IN_KEY ? own->word.size : 0;
    for (Entry *entry = own->word.line; entry < own->word.line + 2; entry++) {
        if (entry->count != IS_NEW || (size_t)entry->ids[0] != number) continue;
        const int32_t *ids = (int32_t *)cache->new_ids.data + own->ids.start;
        if (own->ids.count == NONE) {
            memset(entry, 0, sizeof *entry);
        } else if (!bytes && count <= IN_ENTRY) {
            memcpy(entry->ids, ids, sizeof entry->ids), entry->count = (u32)count;
        } else if (cache->stored + count + bytes + PADDING > STORE) {
            memset(cache->lines, 0, cache->line_count * sizeof *cache->lines), cache->stored = 0;
        } else {
            *entry = (Entry){entry->key, {(int32_t)cache->stored, (int32_t)count}, IS_STORED};
            memcpy(cache->store + cache->stored, ids, count * sizeof(int32_t));
            memcpy(cache->store + cache->stored + count, (u8 *)cache->new_bytes.data + own->word.start, bytes);
            cache->stored += count + (bytes + 3) / 4;
        }
    }
}

static void resolve_together(const Model *model, Cache *cache, const u32 *numbers, size_t count) {
    NewWord *words = cache->new_words.data;
    Span *spans[TOGETHER];
    for (size_t at = 0; at < count; at++) {
        const Word *word = &words[numbers[at]].word;
        Span *span = spans[at] = &words[numbers[at]].ids;
        __builtin_prefetch(word->line);
        u32 *characters = reserve(&cache->characters, (word->size + 1) * sizeof(u32));
        int32_t *ids = end_of(&cache->new_ids, 4 * (word->size + 1) * sizeof(int32_t));
        if (!characters || !ids) continue;
        size_t length = characters_of(model, (u8 *)cache->new_bytes.data + word->start, word->size, characters);
        *span =
            (Span){cache->new_ids.used / sizeof(int32_t), by_model(model, &cache->scratch, characters, length, ids)};
        cache->new_ids.used += span->count == NONE ? 0 : (size_t)span->count * sizeof(int32_t);
    }
    if (model->kind == WORDPIECE) match_together(model, cache->new_ids.data, spans, count);
    bool has_failed = model->kind == BPE && !merge_together(model, &cache->scratch, cache->new_ids.data, spans, count);
    for (size_t at = 0; at < count; at++) {
        if (has_failed) spans[at]->count = NONE;
        remember(cache, numbers[at]);
    }
}

// Finds the ids of all new words. Those of one size go together, so that the CPU can guess the length of each loop.
static void resolve(const Model *model, Cache *cache) {
    enum { SIZES = 40 };
    u32 waiting[SIZES][TOGETHER];
    size_t counts[SIZES] = {0};
    for (size_t number = 0; number < new_count(cache); number++) {
        size_t size = least(((NewWord *)cache->new_words.data)[number].word.size, SIZES - 1);
        waiting[size][counts[size]++] = (u32)number;
        if (counts[size] == TOGETHER) resolve_together(model, cache, waiting[size], TOGETHER), counts[size] = 0;
    }
    for (size_t size = 0; size < SIZES; size++) resolve_together(model, cache, waiting[size], counts[size]);
}

// For a word whose ids are not in the first entry of its line. A new word takes the second, so the many words that
// come only once push out only each other.
static __attribute__((noinline)) bool encode_word(Cache *cache, const u8 *text, const Word *word) {
    const NewWord *new_words = cache->new_words.data;
    Hole hole = {cache->output.used, new_count(cache)};
    size_t size = word->size;
    text += word->start;
    for (Entry *place = word->line; place < word->line + 2 && size <= LONGEST_CACHED; place++) {
        if (!has_key(place, word->key)) continue;
        const Entry entry = *place;
        const int32_t *found = entry.count == IS_STORED ? cache->store + entry.ids[0] : entry.ids;
        size_t count = entry.count == IS_STORED ? (size_t)entry.ids[1] : entry.count;
        if (size > IN_KEY) {
            const u8 *bytes = entry.count == IS_NEW ? (u8 *)cache->new_bytes.data + new_words[*found].word.start
                                                    : (const u8 *)(found + count);
            if (memcmp(bytes, text, size)) continue;
        }
        if (place > word->line) *place = word->line[0], word->line[0] = entry;
        if (entry.count == IS_NEW) return hole.word = (size_t)*found, append(&cache->holes, &hole, sizeof hole);
        int32_t *ids = end_of(&cache->output, (count + 8) * sizeof(int32_t));
        if (!ids) return false;
        memcpy(ids, found, sizeof entry.ids);
        for (size_t at = IN_ENTRY; at < count; at += 8) memcpy(ids + at, found + at, 8 * sizeof(int32_t));
        cache->output.used += count * sizeof(int32_t);
        return true;
    }
    NewWord own = {{word->key, word->line, cache->new_bytes.used, size}, {0, NONE}};
    if (hole.word >= INT32_MAX || !append(&cache->new_bytes, text, size)) return false;
    if (!append(&cache->new_words, &own, sizeof own)) return false;
    cache->words_met++;
    if (size <= LONGEST_CACHED)
        word->line[word->line[0].key.high != 0] = (Entry){word->key, {(int32_t)hole.word}, IS_NEW};
    return append(&cache->holes, &hole, sizeof hole);
}

// A batch's lines are fetched from memory all at once, before the first of them is needed.
static bool encode_words(Cache *cache, const u8 *text, const u32 *ends, size_t count, bool drops_unmatched) {
    static const u8 mask[2 * IN_KEY + 2] = {255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255};
    size_t last_line = cache->line_count - 1;
    Word words[BATCH], *word, *end;
    for (const u32 *last = ends + count; ends < last;) {
        for (word = words, end = words + least((size_t)(last - ends), BATCH); word < end; word++, ends++) {
            size_t start = word->start = ends[0] & PLACE, size = word->size = ends[1] - start, kept = size;
            u64 tail = 0;
            if (RARELY(size > IN_KEY)) {
                word->size = size = ends[1] & UNMATCHED && drops_unmatched ? 0 : size & PLACE;
                tail = size > IN_KEY ? load(text + start + size - 8) : 0;
                kept = least(size, IN_KEY), size = least(size, LONGEST_CACHED);
            }
            const u8 *bytes = text + start, *own_mask = mask + IN_KEY - kept;
            Key key = {load(bytes) & load(own_mask), (load(bytes + 8) & load(own_mask + 8)) | (u64)size << 56};
            u64 hash = (key.low + (key.high + tail) * 0xBF58476D1CE4E5B9u) * 0x9E3779B97F4A7C15u;
            word->key = key, word->line = cache->lines[hash >> (64 - LINE_BITS) & last_line];
            __builtin_prefetch(word->line);
        }
        for (word = words; word < end; word++) {
            u8 *ids = end_of(&cache->output, BATCH * sizeof(Entry)), *output = cache->output.data;
            if (!ids) return false;
            for (; word < end; word++) {
                const Entry *entry = word->line;
                u32 found = entry->count;
                if (RARELY(!has_key(entry, word->key) || found > IN_ENTRY)) break;
                memcpy(ids, (const u8 *)entry + sizeof(Key), sizeof(Entry) - sizeof(Key));  // one move, count and all
                ids += found * sizeof(int32_t);
            }
            cache->output.used = (size_t)(ids - output);
            if (word == end) break;
            if (!encode_word(cache, text, word)) return false;
        }
    }
    return true;
}
