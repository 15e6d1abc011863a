"""How vocabularies write spaces and bytes."""

SPACE = "\u2581"  # SentencePiece's
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
SPELLING = {byte: chr(byte) for byte in _PRINTABLE}  # GPT-2's character for each byte
SPELLING |= {byte: chr(256 + at) for at, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))}
