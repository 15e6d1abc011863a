// From the characters of one word to its ids, as the three models of `tokenizers` do it.
//
// Each function writes at most four ids for a character, and gives their number, or NONE if it gives up.

enum { BPE, WORDPIECE, UNIGRAM };
enum { LOW = 512, EDGE = 1 << 27 };  // the second is above every id

typedef struct {
    Table vocabulary;          // a trie of ids
    Table ranks;               // BPE: of the merges, by their two ids
    const int32_t *merged;     // BPE: NONE, and then the id that each rank gives
    const int32_t *low_ids;    // BPE: as `vocabulary` for the characters below LOW, and quicker
    const int32_t *low_ranks;  // BPE: as `ranks` for two ids below LOW, as those of bytes mostly are
    const double *scores;      // Unigram: minus infinity for NONE, and then by id
    const int32_t *of_byte;    // the ids that spell an unknown character in bytes; NULL without byte fallback
    double unknown_score;
    int32_t kind, unknown;
    int32_t fuses_unknown, ignores_merges;             // BPE
    int32_t longest_word;                              // WordPiece
    const u32 *continuation;                           // WordPiece: "##", and then a zero
    const u32 *spelling;                               // if it is byte-level, the character of each byte
    int32_t has_metaspace, strips_words, marks_words;  // as in splitters.py
} Model;

// The characters that the model gets. Spaces stay in the text until here, so that most words are never rewritten.
static size_t characters_of(const Model *model, const u8 *text, size_t size, u32 *word) {
    size_t length = 0, at = model->strips_words ? after_whitespace(text, 0, size) : 0, next = at;
    if (model->marks_words && at < size && next_character(text, &next) != METASPACE) word[length++] = METASPACE;
    for (u32 space = model->has_metaspace ? METASPACE : ' '; at < size;) {
        u32 code = model->spelling ? model->spelling[text[at++]] : next_character(text, &at);
        word[length++] = code == ' ' ? space : code;
    }
    return length;
}

static ptrdiff_t spell_in_bytes(const Model *model, u32 code, int32_t *ids) {
    u8 bytes[4];
    size_t count = write_character(code, bytes);
    for (size_t at = 0; at < count; at++)
        if ((ids[at] = model->of_byte[bytes[at]]) == NONE) return NONE;
    return (ptrdiff_t)count;
}

typedef struct {
    int32_t id;
    u32 before, after;
} Token;

// A merge that is waiting is its rank and then its place, so the least comes first. NONE makes the largest rank.
static inline u64 waiting_merge(const Table *ranks, const Token *tokens, u32 left, u32 right) {
    return (u64)(u32)value_of(ranks, (u32)tokens[left].id, (u32)tokens[right].id) << 32 | left;
}

static inline u64 least(u64 one, u64 other) { return one < other ? one : other; }

// The tree has a leaf for each place, and every other node holds the least of its two children.
static inline void set_leaf(u64 *tree, size_t node, u64 merge) {
    tree[node] = merge;
    for (; node > 1; node /= 2) tree[node / 2] = merge = least(tree[node ^ 1], merge);
}

// Where the ids of a word lie, and their number or NONE.
typedef struct {
    size_t start;
    ptrdiff_t count;
} Span;

enum { TOGETHER = 16 };

// Merges in up to TOGETHER words by turns. Each merge has to wait for memory, and so they all wait at once.
static bool merge_together(const Model *model, Buffer *scratch, int32_t *ids, Span **spans, size_t count) {
    struct {
        u64 *tree;
        Token *tokens;  // between two that merge with nothing
        Span *span;
        u32 leaves, left;
    } words[TOGETHER], *word, *end = words;
    const Table ranks = model->ranks;
    const int32_t *low_ranks = model->low_ranks;
    size_t room = 0;
    for (size_t number = 0; number < count; number++) {
        if (spans[number]->count < 2) continue;
        end->span = spans[number], end->leaves = 2u << (31 - __builtin_clz((u32)spans[number]->count));
        room += 4 * (size_t)end++->leaves + 2;
    }
    u64 *memory = reserve(scratch, room * sizeof(u64));
    if (!memory) return false;
    for (word = words; word < end; memory += 4 * (size_t)word++->leaves + 2) {
        u32 length = (u32)word->span->count, leaves = word->leaves;
        u64 *tree = word->tree = memory;
        Token *tokens = word->tokens = (Token *)(tree + 2 * (size_t)leaves);
        tokens[0] = (Token){EDGE, 0, 1}, tokens[length + 1] = (Token){EDGE, length, 0};
        for (u32 at = 1; at <= length; at++) tokens[at] = (Token){ids[word->span->start + at - 1], at - 1, at + 1};
        memset(tree + leaves, 0xFF, leaves * sizeof(u64));
        for (u32 at = 1; at < length; at++) {
            u32 first = (u32)tokens[at].id, second = (u32)tokens[at + 1].id;
            int32_t rank = (first | second) < LOW ? low_ranks[first * LOW + second] : value_of(&ranks, first, second);
            tree[leaves + at] = (u64)(u32)rank << 32 | at;
        }
        for (size_t at = leaves - 1; at > 0; at--) tree[at] = least(tree[2 * at], tree[2 * at + 1]);
    }
    while (end > words) {
        for (word = words; word < end;) {
            Token *tokens = word->tokens;
            u32 rank = (u32)(word->tree[1] >> 32), left = (u32)word->tree[1];
            if (rank == UINT32_MAX) {
                int32_t *own = ids + word->span->start, *kept = own;
                for (u32 at = 1; tokens[at].id != EDGE; at = tokens[at].after) *kept++ = tokens[at].id;
                word->span->count = kept - own;
                *word = *--end;
                continue;
            }
            u32 right = tokens[left].after, next = tokens[left].after = tokens[right].after;
            u32 id = (u32)(tokens[left].id = model->merged[rank + 1]);
            tokens[next].before = word->left = left;
            __builtin_prefetch(first_slot(&ranks, id, (u32)tokens[next].id));
            __builtin_prefetch(first_slot(&ranks, (u32)tokens[tokens[left].before].id, id));
            set_leaf(word->tree, (size_t)word->leaves + right, UINT64_MAX);
            word++;
        }
        for (word = words; word < end; word++) {
            const Token *tokens = word->tokens;
            u32 left = word->left, last = tokens[left].before;
            u64 *tree = word->tree, with_next = waiting_merge(&ranks, tokens, left, tokens[left].after);
            u64 with_last = waiting_merge(&ranks, tokens, last, left);
            size_t leaves = word->leaves;
            set_leaf(tree, leaves + left, with_next), set_leaf(tree, leaves + last, with_last);
            __builtin_prefetch(model->merged + (u32)((tree[1] >> 32) + 1));
        }
    }
    return true;
}

// Only the tokens that merging begins with.
static ptrdiff_t by_bpe(const Model *model, const u32 *word, size_t length, int32_t *ids) {
    if (model->ignores_merges && (ids[0] = value_of_word(&model->vocabulary, word, length)) != NONE) return 1;
    const Table trie = model->vocabulary;
    ptrdiff_t count = 0, spelt;
    for (size_t at = 0, after_unknown = SIZE_MAX; at < length; at++) {
        ids[count] = word[at] < LOW ? model->low_ids[word[at]] : value_of(&trie, trie.size, word[at]);
        if (ids[count] != NONE) {
            count++;
        } else if (model->of_byte) {
            if ((spelt = spell_in_bytes(model, word[at], ids + count)) == NONE) return NONE;
            count += spelt;
        } else if (model->unknown != NONE) {
            if (!model->fuses_unknown || at != after_unknown) ids[count++] = model->unknown;
            after_unknown = at + 1;
        } else if (!model->spelling) {  // it is dropped, so its neighbours may merge across the end of a word
            return NONE;
        }
    }
    return count;
}

// Turns the characters of up to TOGETHER words into their pieces, in place. As above, the words take turns.
static void match_together(const Model *model, int32_t *ids, Span **spans, size_t count) {
    struct {
        Span *span;
        int32_t *written;
        const int32_t *next, *after_piece, *last;  // the second is NULL until some piece fits
        u32 node;
        int32_t piece;
    } words[TOGETHER], *word, *end = words;
    const Table trie = model->vocabulary;
    u32 inside = trie.size;  // the node after "##"
    bool may_go_on = true;
    for (const u32 *mark = model->continuation; may_go_on && *mark; mark++) may_go_on = descend(&trie, &inside, *mark);
    for (size_t number = 0; number < count; number++) {
        if (spans[number]->count < 1) continue;
        end->span = spans[number], end->next = end->written = ids + end->span->start, end->after_piece = NULL;
        end->last = end->next + (end->span->count > model->longest_word ? 0 : end->span->count);
        end++->node = trie.size;
    }
    while (end > words) {
        for (word = words; word < end;) {
            const Slot *slot = word->next < word->last ? descend(&trie, &word->node, (u32)*word->next++) : NULL;
            if (slot) {
                if (slot->value != NONE) word->piece = slot->value, word->after_piece = word->next;
            } else if (word->after_piece && word->after_piece < word->last && may_go_on) {
                *word->written++ = word->piece;
                word->next = word->after_piece, word->after_piece = NULL, word->node = inside;
            } else {
                int32_t *first = ids + word->span->start;
                if (word->after_piece != word->last) word->written = first, word->piece = model->unknown;
                *word->written = word->piece;
                word->span->count = word->piece == NONE ? NONE : word->written + 1 - first;
                *word = *--end;
                continue;
            }
            __builtin_prefetch(first_slot(&trie, word->node, (u32)*word->next));
            word++;
        }
    }
}

typedef struct {
    double score;
    u32 other_end;  // where its last piece starts; and once the path is known, where its next piece ends
    int32_t id;
} Path;

static inline void offer(Path *paths, size_t start, size_t end, int32_t id, double score) {
    score += paths[start].score;
    Path spare, *better = score > paths[end].score ? paths + end : &spare;  // a branch would be guessed wrongly
    *better = (Path){score, (u32)start, id};
}

static ptrdiff_t by_unigram(const Model *model, Buffer *scratch, const u32 *word, size_t length, int32_t *ids) {
    const Table *trie = &model->vocabulary;
    Path *paths = reserve(scratch, (length + 1) * sizeof(Path));  // the best one that ends at each place
    if (!paths) return NONE;
    for (size_t at = 0; at <= length; at++) paths[at] = (Path){at ? -INFINITY : 0, 0, NONE};
    for (size_t start = 0; start < length; start++) {
        bool is_known = false;
        u32 node = trie->size;
        const Slot *slot;
        for (size_t at = start; at < length && (slot = descend(trie, &node, word[at])); at++) {
            offer(paths, start, at + 1, slot->value, model->scores[slot->value + 1]);
            is_known |= (at == start) & (slot->value != NONE);
        }
        if (!is_known && model->unknown == NONE) return NONE;
        if (!is_known) offer(paths, start, start + 1, model->unknown, model->unknown_score);
    }
    for (u32 end = (u32)length, start = paths[end].other_end; end;) {
        u32 earlier = paths[start].other_end;
        paths[start].other_end = end;
        end = start, start = earlier;
    }
    ptrdiff_t count = 0, spelt;
    for (size_t start = 0, end; start < length; start = end) {
        end = paths[start].other_end;
        int32_t id = paths[end].id;
        if (id == model->unknown) {  // a run of unknown characters is one piece
            while (end < length && paths[paths[end].other_end].id == model->unknown) end = paths[end].other_end;
            id = value_of_word(trie, word + start, end - start);
        }
        if (id != NONE || !model->of_byte) {
            ids[count++] = id == NONE ? model->unknown : id;
            continue;
        }
        for (size_t at = start; at < end; at++, count += spelt)
            if ((spelt = spell_in_bytes(model, word[at], ids + count)) == NONE) return NONE;
    }
    return count;
}

// For BPE and WordPiece this is only the first step.
static ptrdiff_t by_model(const Model *model, Buffer *scratch, const u32 *word, size_t length, int32_t *ids) {
    if (model->kind == WORDPIECE) return memcpy(ids, word, length * sizeof *word), (ptrdiff_t)length;
    return model->kind == BPE ? by_bpe(model, word, length, ids) : by_unigram(model, scratch, word, length, ids);
}
