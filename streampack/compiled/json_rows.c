// The text of the usual JSON row, in UTF-8. A JSON library would make a string of it, which the engine turns back.
//
// This is no judge of JSON. It gives up on a row at the least doubt, and formats/json_rows.py then decodes that.
// Each function takes the place of something and gives the place after it, or NULL to give up.

#include "python.h"

enum { BLOCK = 64, DEEPEST = 32 };

typedef struct {
    const char *column;
    u8 *text, *stop;  // of the column's value. The second is NULL until that has been found, and is a string.
    u8 *free;         // the end of the last string that was written
} Row;

static const u8 escapes[256] = {['"'] = '"',  ['\\'] = '\\', ['/'] = '/',  ['b'] = '\b',
                                ['f'] = '\f', ['n'] = '\n',  ['r'] = '\r', ['t'] = '\t'};

// The number in an escape such as \u00e9, or -1.
static int32_t escaped_unit(const u8 *at) {
    int32_t unit = 0;
    for (int place = 2; place < 6; place++) {
        u32 digit = at[place] - '0', letter = (at[place] | 32) - 'a';
        if (digit > 9 && letter > 5) return -1;
        unit = unit << 4 | (int32_t)(digit > 9 ? letter + 10 : digit);
    }
    return at[0] == '\\' && at[1] == 'u' ? unit : -1;
}

static inline const u8 *copy_character(const u8 *at, u8 **to) {
    if (at[0] == '\\' && escapes[at[1]]) return *(*to)++ = escapes[at[1]], at + 2;
    if (at[0] == '\\') {
        int32_t code = escaped_unit(at), low;
        if (code >> 10 == 0x36 && (low = escaped_unit(at += 6)) >> 10 == 0x37)  // a pair of surrogates
            code = 0x10000 + ((code & 1023) << 10 | (low & 1023));
        if (code < 0 || code >> 11 == 0x1B) return NULL;
        return *to += write_character((u32)code, *to), at + 6;
    }
    static const u32 lowest[] = {0, ' ', 0x80, 0x800, 0x10000};  // by the size
    size_t size = 0;
    u32 code = next_character(at, &size);
    bool has_stray_byte = ((load(at) & 0xC0C0C000) ^ 0x80808000) << (64 - 8 * size) || at[0] >> 6 == 2 || at[0] > 0xF4;
    if (has_stray_byte || code < lowest[size] || code > 0x10FFFF || code >> 11 == 0x1B) return NULL;
    return memcpy(*to, at, 4), *to += size, at + size;
}

typedef int8_t Bytes __attribute__((vector_size(16)));

// A bit for each byte that a comparison has set.
static inline u64 bits_of(Bytes flags) {
#ifdef __SSE2__
    return (u32)__builtin_ia32_pmovmskb128((char __attribute__((vector_size(16))))flags);
#else
    u64 __attribute__((vector_size(16))) bits = (__typeof__(bits))flags & 0x8040201008040201u;
    return bits[0] * 0x0101010101010101u >> 56 | bits[1] * 0x0101010101010101u >> 56 << 8;
#endif
}

// A bit for each byte of a block that is a quote, a backslash, a control character or not ASCII.
static inline u64 marks_in(const u8 *block) {
    u64 marks = 0;
    for (int at = 0; at < BLOCK; at += 16) {
        Bytes bytes;
        memcpy(&bytes, block + at, 16);
        marks |= bits_of((bytes == '"') | (bytes == '\\') | (bytes < ' ')) << at;
    }
    return marks;
}

// Writes it after the text, if there is one yet. Whole blocks are copied, and what was too much is written over.
static const u8 *after_string(const u8 *at, Row *row) {
    if (*at++ != '"') return NULL;
    for (u8 *to = row->stop ? row->stop : row->text;;) {
        const u8 *block = at, *mark = NULL;
        u64 marks = marks_in(block);
        for (int place; marks; marks &= ~((u64)3 << place)) {
            mark = block + (place = __builtin_ctzll(marks));
            memcpy(to, at, BLOCK), to += mark - at;
            if (RARELY(*mark != '\\' || !escapes[mark[1]])) break;
            *to++ = escapes[mark[1]], at = mark + 2;
        }
        if (marks) {
            at = mark;
            do {
                if (*at == '"') return row->free = to, at + 1;
                if (!(at = copy_character(at, &to))) return NULL;
            } while ((at[0] | at[1]) & 0x80 || at[0] == '\\');
        } else if (at < block + BLOCK) {
            memcpy(to, at, BLOCK), to += block + BLOCK - at, at = block + BLOCK;
        }
    }
}

static inline const u8 *after_spaces(const u8 *at) {
    while (*at == ' ' || *at == '\n' || *at == '\r' || *at == '\t') at++;
    return at;
}

static const u8 *after_digits(const u8 *at) {
    const u8 *first = at;
    while (*at >= '0' && *at <= '9') at++;
    return at > first ? at : NULL;
}

static const u8 *after_number(const u8 *at) {
    at += *at == '-';
    at = *at == '0' ? at + 1 : after_digits(at);
    if (at && *at == '.') at = after_digits(at + 1);
    return at && (*at | 32) == 'e' ? after_digits(at + 1 + (at[1] == '+' || at[1] == '-')) : at;
}

static const u8 *after_value(const u8 *at, Row *row, int depth);

static const u8 *after_key_and_value(const u8 *at, Row *row, int depth) {
    u8 *key = row->stop ? row->stop : row->text;
    if (!(at = after_string(at, row)) || *(at = after_spaces(at)) != ':') return NULL;
    size_t size = (size_t)(row->free - key);
    at = after_spaces(at + 1);
    if (depth > 1 || size != strlen(row->column) || memcmp(key, row->column, size)) return after_value(at, row, depth);
    row->stop = NULL, at = after_string(at, row), row->stop = row->free;
    return at;
}

static const u8 *after_value(const u8 *at, Row *row, int depth) {
    if (*at == '"') return after_string(at, row);
    if (!memcmp(at, "true", 4) || !memcmp(at, "null", 4)) return at + 4;
    if (!memcmp(at, "false", 5)) return at + 5;
    if (*at != '{' && *at != '[') return after_number(at);
    u8 closing = *at == '{' ? '}' : ']';
    if (*(at = after_spaces(at + 1)) == closing) return at + 1;
    for (; depth < DEEPEST; at = after_spaces(at + 1)) {
        if (!(at = (closing == '}' ? after_key_and_value : after_value)(at, row, depth + 1))) return NULL;
        if (*(at = after_spaces(at)) != ',') return *at == closing ? at + 1 : NULL;
    }
    return NULL;
}

// Whether it has a character that is surely no space, as Python's `isspace` knows a few more than Unicode.
static bool has_content(const u8 *text, size_t size) {
    for (size_t at = 0; at < size;) {
        u32 code = next_character(text, &at);
        if (code > ' ' && !is_whitespace(code)) return true;
    }
    return false;
}

// Puts a bytearray into `texts` for each of the `lines` that is `bytes`, at most `longest`, and not given up on.
EXPORTED void texts_in_rows(Object *lines, Object *texts, ptrdiff_t count, const char *column, ptrdiff_t longest) {
    Buffer scratch = {0};
    for (ptrdiff_t number = 0, size; number < count; number++) {
        Object *line = python.PyList_GetItem(lines, number), *text;
        char *bytes;
        if (python.PyObject_IsInstance(line, python.PyBytes_Type) != 1) continue;
        python.PyBytes_AsStringAndSize(line, &bytes, &size);
        u8 *json = size <= longest ? reserve(&scratch, (size_t)size + 2 * BLOCK) : NULL;
        if (!json) continue;
        memcpy(json, bytes, (size_t)size), memset(json + size, 0, 2 * BLOCK);  // nothing reads on after a zero
        if (!(text = python.PyByteArray_FromStringAndSize(NULL, size + 2 * BLOCK))) break;
        Row row = {column, (u8 *)python.PyByteArray_AsString(text), NULL, NULL};
        const u8 *end = after_value(after_spaces(json), &row, 0);
        size_t length = end && after_spaces(end) == json + size && row.stop ? (size_t)(row.stop - row.text) : 0;
        if (!has_content(row.text, length)) {
            python.Py_DecRef(text);
            continue;
        }
        python.PyList_SetItem(texts, number, text);
        if (python.PyByteArray_Resize(text, (ptrdiff_t)length)) break;
    }
    free(scratch.data);
}
