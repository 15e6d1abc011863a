// Cutting a text into words, by tables of states that splitters.py has made from a regular expression.

enum { STUCK = UINT16_MAX };                          // the state in which no match goes on
enum { UNMATCHED = 1 << 30, PLACE = UNMATCHED - 1 };  // the first marks the end of what lies between two matches

// What one character does in one state, or two characters.
typedef struct __attribute__((aligned(8))) {
    uint16_t state;  // the next one, as the bytes from the start of a row to its move
    u8 matched;      // 1 if a match may end before the first character, 2 if before the second, else 0
    u8 begins[2];    // whether a match does end before each, so that the next one begins
} Move;

typedef struct {
    const u8 *classes;          // by character. None has the class 0, which is that of a text's end.
    const u8 *moves, *pairs;    // a row for each class, and one for each two classes of ASCII
    const u32 (*offsets)[256];  // for two bytes, these add up to the place of their row among the pairs
    int32_t row_bytes, drops_unmatched;
} Splitter;

// Writes 0 and then where each word ends, and gives the number of words. There must be room for `size + 2` entries.
//
// Most words end without any going back. Those cost no branch, since the CPU would often guess it wrongly.
static size_t split(const Splitter *splitter, const u8 *text, size_t size, u32 *ends) {
    const Splitter own = *splitter;
    u32 *end = ends + 1;
    ends[0] = 0;
    for (size_t at = 0, state = 0, matched = 0; (end[-1] & PLACE) < size;) {
        for (; at + 1 < size; at += 2) {
            const u8 *row = own.pairs + (own.offsets[0][text[at]] + own.offsets[1][text[at + 1]]);
            __asm__("" : "+r"(row));  // or the compiler adds the state first, and each step waits longer
            const Move *move = (const Move *)(row + state);
            size_t next = move->state, after = move->matched, first = move->begins[0], second = move->begins[1];
            if (RARELY(next == STUCK)) break;
            state = next, matched = after ? at + after - 1 : matched;
            *end = (u32)at, end += first;
            *end = (u32)at + 1, end += second;
        }
        do {
            size_t here = at, class = at < size ? own.classes[next_character(text, &at)] : 0;
            const Move *move = (const Move *)(own.moves + class * (size_t)own.row_bytes + state);
            state = move->state, matched = move->matched ? here : matched;
            *end = (u32)here, end += move->begins[0];
        } while (state != STUCK && (text[at] | text[at + 1]) & 0x80);
        if (state != STUCK) continue;
        state = 0, at = end[-1] & PLACE;
        if (matched > at) {
            *end++ = (u32)(at = matched);
        } else {
            next_character(text, &at);
            end -= end[-1] & UNMATCHED ? 1 : 0;
            *end++ = (u32)at | UNMATCHED;
        }
    }
    return (size_t)(end - ends - 1);
}
