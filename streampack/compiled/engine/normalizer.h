// Normalizing by a table, which normalizers.py fills in from the user's tokenizer as new characters turn up.
//
// A *cluster* is a character together with those that can change what it becomes, such as its accents.

enum { KNOWN = 1, JOINS_BEFORE = 2, JOINS_AFTER = 4, CHANGES = 8 };  // the traits of a character
enum { LEFT = 1, RIGHT = 2 };
enum { LONGEST_CLUSTER = 64 };

typedef struct {
    u8 *traits;            // by character
    const u8 (*ascii)[4];  // by byte: up to three bytes that it becomes, and their number; or 4 if it is not so simple
    Table clusters;        // a trie of places in `forms`
    const u8 *forms;       // what the clusters become, each ended by 0xFF
    const char *prefix, *for_spaces;  // the second replaces two or more spaces; NULL if nothing does
    int32_t is_used, strips_first, strips_last;
} Normalizer;

// The end of the characters from `at` on that are simple, and that nothing joins.
static inline size_t after_simple(const Normalizer *normalizer, const u8 *text, size_t at, size_t size) {
    const u8(*ascii)[4] = normalizer->ascii;
    size_t end = at;
    while (end + 4 <= size &&
           !((ascii[text[end]][3] | ascii[text[end + 1]][3] | ascii[text[end + 2]][3] | ascii[text[end + 3]][3]) & 4))
        end += 4;
    while (end < size && ascii[text[end]][3] < 4) end++;
    return end - (end > at && end < size);
}

// Reads one cluster, and gives its form: NULL if it stays as it is, and `unknown` if the table lacks it.
static const u8 unknown[1];
static inline const u8 *next_cluster(const Normalizer *normalizer, const u8 *text, size_t *at, size_t size) {
    u32 characters[LONGEST_CLUSTER];
    size_t count = 1;
    u8 traits = normalizer->traits[characters[0] = next_character(text, at)];
    for (size_t next = *at; next < size; *at = next, count++) {
        u32 code = next_character(text, &next);
        u8 own = normalizer->traits[code];
        if (!(own & JOINS_BEFORE || traits & JOINS_AFTER)) break;
        traits = own & JOINS_BEFORE ? traits | own : own;
        if (count < LONGEST_CLUSTER) characters[count] = code;
    }
    if (count == 1 && !(traits & CHANGES)) return NULL;
    int32_t place = count > LONGEST_CLUSTER ? NONE : value_of_word(&normalizer->clusters, characters, count);
    return place == NONE ? unknown : normalizer->forms + place;
}

static void strip(int sides, const u8 **text, size_t *size) {
    size_t start = sides & LEFT ? after_whitespace(*text, 0, *size) : 0;
    *size = (sides & RIGHT ? before_whitespace(*text, start, *size) : *size) - start;
    *text += start;
}

// The usual case, in which each of many simple characters becomes one byte. Gives how many it has replaced.
static inline size_t replace_bytes(const u8 (*ascii)[4], const u8 *restrict from, size_t size, u8 *restrict to) {
    size_t done = 0;
    for (; done + 8 < size; done += 8) {
        u32 others = ascii[from[done + 8]][3] & 4;
#pragma GCC unroll 8
        for (size_t at = done; at < done + 8; at++) {
            u32 form;
            memcpy(&form, ascii[from[at]], sizeof form);
            to[at] = (u8)form, others |= (form >> 24) ^ 1;
        }
        if (others) break;
    }
    return done;
}

static bool replace_clusters(const Normalizer *normalizer, Buffer *buffer, const u8 **text, size_t *size) {
    const u8 *from = *text, (*ascii)[4] = normalizer->ascii;
    size_t length = *size;
    buffer->used = 0;
    if (!append(buffer, normalizer->prefix, length ? strlen(normalizer->prefix) : 0)) return false;
    for (size_t at = 0; at < length;) {
        u8 *to = end_of(buffer, 3 * (length - at));
        if (!to) return false;
        size_t written = replace_bytes(ascii, from + at, length - at, to);
        size_t start = after_simple(normalizer, from, at += written, length);
        for (; at < start; at++) {
            u32 form;
            memcpy(&form, ascii[from[at]], sizeof form);
            memcpy(to + written, &form, sizeof form);
            written += form >> 24;
        }
        buffer->used += written;
        if (at == length) break;
        const u8 *form = next_cluster(normalizer, from, &at, length);
        size_t count = form ? 0 : at - start;
        if (form == unknown) return false;
        while (form && form[count] != 0xFF) count++;
        if (!append(buffer, form ? form : from + start, count)) return false;
    }
    *text = buffer->data, *size = buffer->used;
    return true;
}

static bool replace_spaces(const char *replacement, Buffer *buffer, const u8 **text, size_t *size) {
    const u8 *from = *text;
    size_t start = buffer->used = 0;
    for (size_t at = 0; at + 1 < *size; at++) {
        if (!((from[at] == ' ') & (from[at + 1] == ' '))) continue;
        if (!append(buffer, from + start, at - start) || !append(buffer, replacement, strlen(replacement)))
            return false;
        while (at < *size && from[at] == ' ') start = ++at;
    }
    if (!append(buffer, from + start, *size - start)) return false;
    *text = buffer->data, *size = buffer->used;
    return true;
}

// Afterwards the text may lie in one of the two buffers.
static bool normalize(const Normalizer *normalizer, Buffer buffers[2], const u8 **text, size_t *size) {
    strip(normalizer->strips_first, text, size);
    if (!replace_clusters(normalizer, buffers, text, size)) return false;
    strip(normalizer->strips_last, text, size);
    return !normalizer->for_spaces || replace_spaces(normalizer->for_spaces, buffers + 1, text, size);
}
