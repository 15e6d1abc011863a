"""Cutting a line of prose into sentences.

It names its characters itself, since Python's classes of them change with the version of Unicode.
"""

import re
from itertools import pairwise

_LOWER = "a-z\u00df-\u00f6\u00f8-\u00ff\u03ac-\u03ce\u0430-\u045f"  # Latin, Greek and Cyrillic
_CLOSERS = r"""["')\]\u2019\u201d\u00bb\u300d\u300f\uff09]"""
_STOP = re.compile(
    rf"([.!?\u0964\u061f\u06d4]+){_CLOSERS}*(?:\[[0-9]+\])*(?=[ \t]+([^ \t]))"  # with a closing quote or a footnote
    rf"|[\u3002\uff01\uff1f\uff61]+{_CLOSERS}*(?=[ \t]*[^ \t])"  # Chinese and Japanese put no space after a stop
)
_SHORT_FORMS = (
    "mr mrs ms dr prof st mt jr sr gen col lt sgt capt rev gov sen no nos vol pp fig eq vs cf ca al inc ltd co"
)
_ABBREVIATION = re.compile(rf"""(?:^|[ ("'.])(?:[a-z]|{_SHORT_FORMS.replace(" ", "|")}) ?$""", re.I | re.A)
_IS_LOWER, _HAS_CAPITAL = re.compile(f"[{_LOWER},;:]").match, re.compile("[A-Z\u0391-\u03a9\u0410-\u042f]").search
_LONG_LINE_BYTES = 200


def sentences_in(line: str, is_alone: bool) -> list[str]:
    """Parts that add up to the line. `is_alone` says that its document has no other line.

    One stop in a short line is too little to go by, so that text with a sentence on each line stays as it is.
    """
    cuts, has_capitals = [], None
    for stop in _STOP.finditer(line):
        if stop[1] == "." and _ABBREVIATION.search(line, max(0, stop.start() - 6), stop.start()):
            continue
        if stop[2] and _IS_LOWER(stop[2]):
            has_capitals = bool(_HAS_CAPITAL(line)) if has_capitals is None else has_capitals
            if has_capitals or stop[2] in ",;:":
                continue
        cuts.append(stop.end())
    if len(cuts) == 1 and not is_alone and len(line.encode()) <= _LONG_LINE_BYTES:
        return [line]
    return [line[start:end] for start, end in pairwise([0, *cuts, len(line)])]
