// What all parts of the engine use: whitespace, and one kind of hash table.
//
// Every text is valid UTF-8, because Python has encoded it or json_rows.c has checked it, and PADDING more bytes may be
// read after its end. A function that gives `false` has given up on a text, which then goes to the user's own
// tokenizer.

#include "../common.h"

enum { NONE = -1, METASPACE = 0x2581 };

static size_t after_whitespace(const u8 *text, size_t start, size_t end) {
    for (size_t at = start; at < end && is_whitespace(next_character(text, &at));) start = at;
    return start;
}

static size_t before_whitespace(const u8 *text, size_t start, size_t end) {
    while (end > start) {
        size_t last = end - 1;
        while ((text[last] & 0xC0) == 0x80) last--;
        size_t at = last;
        if (!is_whitespace(next_character(text, &at))) break;
        end = last;
    }
    return end;
}

// A table from two numbers to a third, by linear probing. What is put in first is found quickest.
//
// It also serves as a trie: the first number is then the slot of a node, and the second is the next character.
typedef struct __attribute__((packed, aligned(4))) {
    u64 key;  // 0 in an empty slot
    int32_t value;
} Slot;

typedef struct {
    Slot *slots;
    u32 size, used;  // the size is a power of two, and also the number of a trie's root
} Table;

// Marks a slot that another key had to pass. Nearly every search can thus end at its first slot, found or not, and
// the CPU need not guess which.
#define PASSED ((u64)1 << 63)

static inline u64 key_of(u32 first, u32 second) { return (u64)(first + 1) << 32 | second; }

static inline u32 home_of(const Table *table, u64 key) {
    return (u32)((key * 0x9E3779B97F4A7C15u >> 32) * table->size >> 32);
}

// The slot that has this key, or else one that has not.
static inline const Slot *slot_for(const Table *table, u64 key) {
    u32 at = home_of(table, key);
    while (RARELY((table->slots[at].key ^ key) > PASSED)) at = (at + 1) & (table->size - 1);
    return table->slots + at;
}

static inline int32_t value_of(const Table *table, u32 first, u32 second) {
    u64 key = key_of(first, second);
    const Slot *slot = slot_for(table, key);
    return slot->value | -(int32_t)((slot->key ^ key) << 1 != 0);
}

// Where `value_of` will look first.
static inline const Slot *first_slot(const Table *table, u32 first, u32 second) {
    return table->slots + home_of(table, key_of(first, second));
}

// Go down a trie by one character. NULL if no word goes on in that way.
static inline const Slot *descend(const Table *trie, u32 *node, u32 character) {
    u64 key = key_of(*node, character);
    const Slot *slot = slot_for(trie, key);
    *node = (u32)(slot - trie->slots);
    return (slot->key ^ key) << 1 ? NULL : slot;
}

static int32_t value_of_word(const Table *trie, const u32 *characters, size_t count) {
    const Slot *slot = NULL;
    u32 node = trie->size;
    for (size_t at = 0; at < count; at++)
        if (!(slot = descend(trie, &node, characters[at]))) break;
    return slot ? slot->value : NONE;
}

// NULL if the table is too full to be quick.
static Slot *claim(Table *table, u32 first, u32 second) {
    u64 key = key_of(first, second);
    for (u32 at = home_of(table, key);; at = (at + 1) & (table->size - 1)) {
        Slot *slot = table->slots + at;
        if ((slot->key & ~PASSED) == key) return slot;
        if (slot->key) {
            slot->key |= PASSED;
        } else if (table->used < table->size / 8 * 5) {
            table->used++;
            *slot = (Slot){key, NONE};
            return slot;
        } else {
            return NULL;
        }
    }
}

// Each pair's value is its number. False if the table is too small.
EXPORTED bool put_pairs(Table *table, const u32 *firsts, const u32 *seconds, size_t count) {
    for (size_t at = 0; at < count; at++) {
        Slot *slot = claim(table, firsts[at], seconds[at]);
        if (!slot) return false;
        slot->value = (int32_t)at;
    }
    return true;
}

// Lays the strings of a vocabulary or of its merges end to end, each with the number that follows it, and counts them.
// The JSON is as a library has just written it. Python would take most of a run's start to make an object of each.
EXPORTED size_t read_words(const u8 *json, size_t size, u32 *characters, u32 *lengths, int32_t *values) {
    static const char escapes[128] = {['b'] = '\b', ['f'] = '\f', ['n'] = '\n', ['r'] = '\r', ['t'] = '\t'};
    size_t count = 0;
    for (size_t at = 0; at < size;) {
        if (json[at++] != '"') continue;
        const u32 *first = characters;
        for (u32 code; (code = next_character(json, &at)) != '"'; *characters++ = code) {
            if (code != '\\') continue;
            code = json[at++];
            if (code == 'u')
                code = (u32)strtoul((char[5]){json[at], json[at + 1], json[at + 2], json[at + 3]}, NULL, 16), at += 4;
            else if (escapes[code])
                code = (u32)escapes[code];
        }
        u32 value = 0;
        for (at += json[at] == ':'; json[at] >= '0' && json[at] <= '9'; at++) value = 10 * value + (json[at] - '0');
        lengths[count] = (u32)(characters - first), values[count++] = (int32_t)value;
    }
    return count;
}

// The words lie end to end. Writes the value of each, or NONE.
EXPORTED void find_words(const Table *trie, const u32 *characters, const u32 *lengths, int32_t *values, size_t count) {
    for (; count--; characters += *lengths++) *values++ = value_of_word(trie, characters, *lengths);
}

// The words lie end to end. False if the trie is too small.
EXPORTED bool put_words(Table *trie, const u32 *characters, const u32 *lengths, const int32_t *values, size_t count) {
    for (size_t word = 0; word < count; word++) {
        u32 node = trie->size;
        for (u32 at = 0; at < lengths[word]; at++) {
            Slot *slot = claim(trie, node, *characters++);
            if (!slot) return false;
            node = (u32)(slot - trie->slots);
        }
        if (lengths[word]) trie->slots[node].value = values[word];
    }
    return true;
}
