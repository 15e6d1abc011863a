"""Putting names, text and sizes before a reader. Nothing from a corpus reaches one as a control character."""

import re

# Controls, line separators, marks that reorder text, and surrogates from file names.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def escaped(text: str, keep_lines: bool = False) -> str:
    def escape(match: re.Match[str]) -> str:
        return match[0] if keep_lines and match[0] in "\n\t" else match[0].encode("unicode_escape").decode()

    return _UNSAFE.sub(escape, text)


def in_units(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.2f} TB"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
