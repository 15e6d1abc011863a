// Cutting a text into words, by a table of states that splitters.py has made from a regular expression.

enum { STUCK = UINT16_MAX };  // the state in which no match goes on
#define DROPPED 0x80000000u   // marks the end of a stretch that is no word

typedef struct {
    uint16_t state;  // the next one, as the bytes from a row's start to its move
    u8 has_matched;  // whether a match may end before this character
    u8 begins;       // whether it does, and the next one begins with this character
} Move;

typedef struct {
    const u8 *classes;  // by character. No character has the class 0, which is that of a text's end.
    const Move *moves;  // a row for each class, with a move for each state
    int32_t states, drops_unmatched;
} Splitter;

// Writes where each word ends, which takes up to `size + 1` entries, and gives their number.
//
// Most words end without any going back. The loop has no branch for those, since it could not be predicted.
static size_t split(const Splitter *splitter, const u8 *text, size_t size, u32 *ends) {
    const u8 *classes = splitter->classes, *moves = (const u8 *)splitter->moves;
    size_t count = 0, row_bytes = (size_t)splitter->states * sizeof(Move), after_unmatched = SIZE_MAX;
    for (size_t at = 0; at < size;) {
        size_t state = 0, matched = at;
        do {
            size_t here = at;
            const u8 *row = moves + classes[RARELY(text[at] >= 0x80) ? next_character(text, &at) : text[at++]] * row_bytes;
            __asm__("" : "+r"(row));  // or the compiler adds the state first, and each character waits a step longer
            Move move;
            memcpy(&move, row + state, sizeof move);
            state = move.state;
            matched = move.has_matched ? here : matched;
            ends[count] = (u32)here;
            count += move.begins;
        } while (at < size && state != STUCK);
        if (state != STUCK && ((const Move *)(moves + state))->has_matched) matched = size;
        size_t start = count ? ends[count - 1] & ~DROPPED : 0;
        if (matched > start) {
            ends[count++] = (u32)(at = matched);
            continue;
        }
        at = start, next_character(text, &at);
        count -= start == after_unmatched;
        ends[count++] = (u32)(after_unmatched = at) | (splitter->drops_unmatched ? DROPPED : 0);
    }
    return count;
}
