"""A regular expression that reads a character at a time, and finds the matches that a backtracking search would.

An *atom* is a part of it that stands for one character, such as `\\p{L}` or `[^ ]`. Which characters those are is left
to the library of the user's tokenizer. Here a character is only its *kind*: the set of the atoms that it fits.
"""

import re
from typing import Any, NamedTuple

Kind = frozenset[str]  # it is empty at the end of a text
State = tuple[int, ...]  # the nodes that the search may stand at, the preferred one first

_ATOM = re.compile(r"\\[pPx]\{[^}]+\}|\\x[0-7][0-9a-fA-F]|\\u[0-9a-fA-F]{4}|\\[dDsSwWfnrtv]|\\[^\w<>]|[^\\^$|()?*+{\[]")
_IN_BRACKETS = re.compile(r"\\.|\[\^?]?|]", re.DOTALL)
_REPEAT = re.compile(r"[?*+]|\{(\d{1,2})(,?)(\d{0,2})\}")
_GROUP = re.compile(r"\((\?:|\?i:|\?!|(?!\?))")
# Without regard to case, "ss" and a few other pairs also match one character, such as "ß".
_SIMPLE_IN_ANY_CASE = re.compile(r"(?i)(?:(?!s[st]|f[fil])[a-z'|\[\]])*\)", re.ASCII)
_MATCH, _MOST_NODES = 0, 2000


class _Tree(NamedTuple):
    form: str  # "atom", "not" (an atom that must not follow), "all", "any" or "loop"
    parts: Any
    may_be_empty: bool


def _all(parts: list[_Tree]) -> _Tree:
    return _Tree("all", parts, all(part.may_be_empty for part in parts))


def _any(parts: list[_Tree]) -> _Tree:
    return _Tree("any", parts, any(part.may_be_empty for part in parts))


class _Parser:
    """It knows what the patterns of tokenizers use, and raises ValueError for all else."""

    def __init__(self, pattern: str, is_oniguruma: bool) -> None:
        self._pattern, self._at, self._is_oniguruma = pattern, 0, is_oniguruma

    def parse(self) -> _Tree:
        tree = self._choice("{}")
        if self._at < len(self._pattern) or tree.may_be_empty:
            raise self._refusal()
        return tree

    def _refusal(self) -> ValueError:
        return ValueError(f"its pattern has something unusual near {self._pattern[max(0, self._at - 8) :][:24]!r}")

    def _take(self, expected: re.Pattern[str] | str) -> re.Match[str] | None:
        if found := re.compile(expected).match(self._pattern, self._at):
            self._at = found.end()
        return found

    def _choice(self, wrapping: str) -> _Tree:
        choices: list[list[_Tree]] = [[]]
        while self._pattern[self._at : self._at + 1] not in ("", ")"):
            if self._take(r"\|"):
                choices.append([])
            else:
                choices[-1].append(self._repeated(self._single(wrapping)))
        return _any(list(map(_all, choices)))

    def _single(self, wrapping: str) -> _Tree:
        if self._take(r"\$"):  # to Oniguruma it is the end of any line
            return _Tree("not", r"[^\n]" if self._is_oniguruma else r"[\s\S]", True)
        if not (group := self._take(_GROUP)):
            return _Tree("atom", wrapping.format(self._atom()), False)
        if group[1] == "?i:" and not _SIMPLE_IN_ANY_CASE.match(self._pattern, self._at):
            raise self._refusal()
        if group[1] == "?!":
            tree = _Tree("not", wrapping.format(self._atom()), True)
        else:
            tree = self._choice("(?i:{})" if group[1] == "?i:" else wrapping)
        if not self._take(r"\)"):
            raise self._refusal()
        return tree

    def _atom(self) -> str:
        if found := self._take(_ATOM):
            return found[0]
        start, depth = self._at, 0
        for mark in _IN_BRACKETS.finditer(self._pattern, start) if self._pattern.startswith("[", start) else ():
            if not (depth := depth + mark[0].startswith("[") - (mark[0] == "]")):
                self._at = mark.end()
                return self._pattern[start : self._at]
        raise self._refusal()

    def _repeated(self, tree: _Tree) -> _Tree:
        if not (found := self._take(_REPEAT)):
            return tree
        least, most = {"?": (0, 1), "*": (0, None), "+": (1, None)}.get(found[0]) or (
            int(found[1]),
            int(found[3] or found[1]) if found[3] or not found[2] else None,
        )
        # After braces, Oniguruma takes a "+" for a second repeat. Otherwise it says that nothing is given back.
        is_possessive = not (self._is_oniguruma and found[1]) and self._take(r"\+")
        is_reversed = most is not None and most < least
        if tree.may_be_empty or is_reversed or (is_possessive and tree.form != "atom") or self._take(r"\?"):
            raise self._refusal()
        stop = _Tree("not", tree.parts, True) if is_possessive else _all([])
        rest = _all([_Tree("loop", tree, True), stop]) if most is None else _all([])
        for _ in range(0 if most is None else most - least):
            rest = _any([_all([tree, rest]), stop])
        return self._repeated(_all([*[tree] * least, rest]))


class Pattern:
    """Oniguruma is the library in `tokenizers`. tiktoken has another, which reads two things differently."""

    def __init__(self, pattern: str, is_oniguruma: bool) -> None:
        self._nodes: list[tuple[str, Any, int]] = [("match", None, _MATCH)]  # the form, what it holds, and the next
        self.start: State = (self._link(_Parser(pattern, is_oniguruma).parse(), _MATCH),)
        self.atoms = sorted({atom for form, atom, _ in self._nodes if form in ("atom", "not")})

    def _add(self, form: str, content: Any, following: int) -> int:
        if len(self._nodes) == _MOST_NODES:
            raise ValueError("its pattern is too long")
        self._nodes.append((form, content, following))
        return len(self._nodes) - 1

    def _link(self, tree: _Tree, following: int) -> int:
        """The node at which a tree begins, given the one at which the search goes on after it."""
        if tree.form == "all":
            for part in reversed(tree.parts):
                following = self._link(part, following)
            return following
        if tree.form == "any":
            return self._add("any", [self._link(part, following) for part in tree.parts], following)
        if tree.form == "loop":
            node = self._add("any", choices := [following], following)
            choices.insert(0, self._link(tree.parts, node))
            return node
        return self._add(tree.form, tree.parts, following)

    def step(self, state: State, kind: Kind) -> tuple[State, bool]:
        """The state after a character, which is empty if no match goes on; and whether a match ends before it."""
        waiting, seen, following = list(reversed(state)), set[int](), dict[int, None]()
        while waiting:
            if (node := waiting.pop()) == _MATCH:  # what is left would be tried only if this failed
                return tuple(following), True
            form, content, after = self._nodes[node]
            if node in seen:
                continue
            seen.add(node)
            if form == "any":
                waiting += reversed(content)
            elif form == "not" and content not in kind:
                waiting.append(after)
            elif form == "atom" and content in kind:
                following[after] = None
        return tuple(following), False
