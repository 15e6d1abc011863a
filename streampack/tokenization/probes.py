"""Texts that tell tokenizers apart."""

# What these tokenize to is part of every saved state, so they never change. They avoid recent characters,
# which a newer `tokenizers` may class differently.
FINGERPRINT = (
    "The quick brown fox doesn't jump; it's 1234567.89 km away, isn't it?",
    "  Two spaces,\ta tab,\n\nblank lines and a trailing space ",
    "def f(x):\n    return {'a': x ** 2}  # CamelCase snake_case HTTPServer",
    "Caf\u00e9 cafe\u0301 \u00c5ngstr\u00f6m STRASSE stra\u00dfe \ufb01n \uff21\uff22",
    "\u4e2d\u6587\u3002\u041f\u0440\u0438\u0432\u0435\u0442 \u0645\u0631\u062d\u0628\u0627 \ud55c\uad6d\uc5b4",
)

HARD = (
    *FINGERPRINT,
    "",
    " ",
    "a",
    " a",
    "\n",
    "a \n b\r\nc\rd\x0be\x0cf\x1cg\x85h\u00a0i\u2028j\u2029k\u3000l\u200bm\ufeffn\u00ado",
    "x" + " " * 70 + "y" + "\n" * 40 + "\t" * 20 + " \n \n  z   ",
    "I'LL we'Re 'tis o'clock''s \u2019s 'ſ 'd'd",
    "0 12 345 6789 00000000001 3.14e-10 \u0661\u0662\u0663 \u00b2\u00bd \u2167",
    "\x00\x01\x7f\x9f\ufffd\uffff\ue000\U0010ffff",
    "\U0001f468\u200d\U0001f469\u200d\U0001f467 \U0001f1eb\U0001f1f7 \u2764\ufe0f \U0001fae8 \U00020bb7\U0002ebf0",
    "\u0130stanbul \u0131 \u03a3\u039f\u03a6\u039f\u03a3 \u01c5 \u1e9e \u212b a\u0323\u0307\u0301 \u1112\u1161\u11ab",
    "\u0928\u092e\u0938\u094d\u0924\u0947 \u0e2a\u0e27\u0e31\u0e2a\u0e14\u0e35 \u05e9\u05c1\u05b8\u05dc",
    "\u30ac\uff76\uff9e",
    "a" * 99 + " " + "b" * 100 + " " + "c" * 101 + " " + "ab" * 150,
    "=" * 130 + "-->!!!???...///\\\\ ##ing #x ## $5^`~ https://example.org/a_b?c=d&e=%20",
    # Unigram scores several splits of these alike, so the last digit of a score decides.
    " ".join(mark * count for mark in "-.=*0_" for count in (*range(2, 24), 33, 47, 70, 79)),
    # SentencePiece BPE merges across spaces, and spells a character that has no token in bytes.
    "\u2581a\u2581 \u2581\u2581 b",
    "  a   (b)    c > </d>\r\n;\r\n\t\te <0x0A> \u4e00\u4e02\u4e04\u9fa0 \U0001f600\U0001f63f\U0001f9ff",
    # What follows a mark, a line end or an apostrophe decides where a word begins.
    "a.\n\n b,c;;d !\n \n  e\t(f) \u00a0g 'll''S'sx 'Ve.'d 1'M \r\n 12345 \u00e9\u00e9 \ud55c\uad6d ",
)


def around(token: str) -> tuple[str, str]:
    """An added token among the neighbours that its flags care about, and after the space that a text may be given."""
    among = f"{token} a {token}  b{token}c\n{token}{token} {token.lower()} {token.upper()} {token[:-1]} {token}"
    return among, f"{token[1:]} a"
