// From the characters of one word to its ids, as the three models of `tokenizers` do it.
//
// Each function writes at most four ids for a character, and gives their number, or NONE if it gives up.

enum { BPE, WORDPIECE, UNIGRAM };
enum { EDGE = 1 << 27 };  // above every id

typedef struct {
    Table vocabulary;        // a trie of ids
    Table ranks;             // BPE: of the merges, by their two ids
    const int32_t *merged;   // BPE: the id that each rank gives
    const double *scores;    // Unigram: minus infinity for NONE, and then by id
    const int32_t *of_byte;  // the ids that spell an unknown character in bytes; NULL without byte fallback
    double unknown_score;
    int32_t kind, unknown;
    int32_t fuses_unknown, ignores_merges, drops_unknown;  // BPE
    int32_t longest_word;                                  // WordPiece
    const u32 *continuation;                               // WordPiece: "##", and then a zero
} Model;

static ptrdiff_t spell_in_bytes(const Model *model, u32 code, int32_t *ids) {
    int count = 1 + (code >= 0x80) + (code >= 0x800) + (code >= 0x10000);
    for (int at = count - 1; at > 0; at--, code >>= 6) ids[at] = model->of_byte[0x80 | (code & 63)];
    ids[0] = model->of_byte[count == 1 ? code : (0xF00u >> count & 0xF0) | code];
    for (int at = 0; at < count; at++)
        if (ids[at] == NONE) return NONE;
    return count;
}

typedef struct {
    int32_t id;
    u32 before, after;
} Token;

// A merge that is waiting is its rank and then its place, so the least comes first. NONE makes the largest rank.
static inline u64 waiting_merge(const Model *model, const Token *tokens, u32 left, u32 right) {
    int32_t rank = value_of(&model->ranks, (u32)tokens[left].id, (u32)tokens[right].id);
    __builtin_prefetch(model->merged + (rank + 1));
    return (u64)(u32)rank << 32 | left;
}

// The tree has a leaf for each place, and every other node holds the least of its two children.
static inline void set_leaf(u64 *tree, size_t node, u64 merge) {
    tree[node] = merge;
    for (; node > 1; node /= 2) tree[node / 2] = merge = tree[node ^ 1] < merge ? tree[node ^ 1] : merge;
}

static ptrdiff_t merge_all(const Model *model, Buffer *scratch, int32_t *ids, u32 count) {
    // The word lies between two tokens that merge with nothing, and the tree is full. That spares the loops all tests.
    size_t leaves = (size_t)2 << (31 - __builtin_clz(count | 1));
    u64 *tree = reserve(scratch, 2 * leaves * sizeof(u64) + (count + 2) * sizeof(Token));
    if (!tree) return NONE;
    Token *tokens = (Token *)(tree + 2 * leaves);
    for (u32 at = 0; at < count + 2; at++) tokens[at] = (Token){at - 1 < count ? ids[at - 1] : EDGE, at - 1, at + 1};
    memset(tree + leaves, 0xFF, leaves * sizeof(u64));
    for (u32 at = 1; at < count; at++) tree[leaves + at] = waiting_merge(model, tokens, at, at + 1);
    for (size_t at = leaves - 1; at > 0; at--) tree[at] = tree[2 * at] < tree[2 * at + 1] ? tree[2 * at] : tree[2 * at + 1];
    while (tree[1] >> 32 != UINT32_MAX) {
        u32 left = (u32)tree[1], right = tokens[left].after, next = tokens[right].after, last = tokens[left].before;
        tokens[left] = (Token){model->merged[tree[1] >> 32], last, next};
        tokens[next].before = left;
        u64 with_next = waiting_merge(model, tokens, left, next), with_last = waiting_merge(model, tokens, last, left);
        set_leaf(tree, leaves + right, UINT64_MAX);
        set_leaf(tree, leaves + left, with_next);
        set_leaf(tree, leaves + last, with_last);
    }
    ptrdiff_t kept = 0;
    for (u32 at = 1; at <= count; at = tokens[at].after) ids[kept++] = tokens[at].id;
    return kept;
}

static ptrdiff_t by_bpe(const Model *model, Buffer *scratch, const u32 *word, size_t length, int32_t *ids) {
    if (model->ignores_merges && (ids[0] = value_of_word(&model->vocabulary, word, length)) != NONE) return 1;
    ptrdiff_t count = 0, spelt;
    for (size_t at = 0, after_unknown = SIZE_MAX; at < length; at++) {
        if ((ids[count] = value_of(&model->vocabulary, model->vocabulary.size, word[at])) != NONE) {
            count++;
        } else if (model->of_byte) {
            if ((spelt = spell_in_bytes(model, word[at], ids + count)) == NONE) return NONE;
            count += spelt;
        } else if (model->unknown != NONE) {
            if (!model->fuses_unknown || at != after_unknown) ids[count++] = model->unknown;
            after_unknown = at + 1;
        } else if (!model->drops_unknown) {
            return NONE;
        }
    }
    return merge_all(model, scratch, ids, (u32)count);
}

static ptrdiff_t by_wordpiece(const Model *model, const u32 *word, size_t length, int32_t *ids) {
    const Table *trie = &model->vocabulary;
    ptrdiff_t count = 0;
    for (size_t start = 0; start < length;) {
        u32 node = trie->size;
        size_t end = start;
        bool may_match = length <= (size_t)model->longest_word;
        for (const u32 *mark = model->continuation; start && may_match && *mark; mark++)
            may_match = descend(trie, &node, *mark);
        const Slot *slot;
        for (size_t at = start; may_match && at < length && (slot = descend(trie, &node, word[at])); at++)
            if (slot->value != NONE) ids[count] = slot->value, end = at + 1;
        if (end == start) return (ids[0] = model->unknown) == NONE ? NONE : 1;
        start = end, count++;
    }
    return count;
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

static ptrdiff_t by_model(const Model *model, Buffer *scratch, const u32 *word, size_t length, int32_t *ids) {
    if (model->kind == WORDPIECE) return by_wordpiece(model, word, length, ids);
    return (model->kind == BPE ? by_bpe : by_unigram)(model, scratch, word, length, ids);
}
