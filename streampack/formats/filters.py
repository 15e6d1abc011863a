"""`Source(filters=...)`. Every format hands its values to the same code, so all of them keep the same rows."""

import operator
import re
from bisect import bisect_left
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import date, datetime, timezone
from decimal import Decimal
from functools import partial, reduce
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np
import xxhash

from .._util.threads import cached
from .reader import FILTERED, BadRow

MOST_SAVED = 1000  # a state has only the digest of a longer list
Saved = list[list[list[Any]]]  # the clauses, in JSON types

_COMPARISONS = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_OPERATORS = (*_COMPARISONS, "in", "not in")
_KINDS = {str: "a string", int: "a number", float: "a number", bool: "True or False", datetime: "a date"}
_TRUTH = {"true": True, "false": False, "1": True, "0": False}
_LENGTH = re.compile(r"len\((.+)\)")
_FORM = (
    'filters must be a list of (column, operator, value), such as [("score", ">=", 3)], or a list of such lists, of '
    "which a row has to match one"
)


class Cell(str):
    """A field of a CSV file. It has no type, so it is read as the type that it is compared with."""


class Column(NamedTuple):
    """What a condition looks at."""

    path: str
    is_length: bool

    def __str__(self) -> str:
        return f"len({self.path})" if self.is_length else self.path


class Condition:
    """One (column, operator, value). `values` has the one value, or all those of a list."""

    def __init__(self, given: Any) -> None:
        if not (_is_condition(given) and len(given) == 3):
            raise ValueError(f"{_FORM}. This is no such condition: {given!r:.100}")
        name, sign, value = given
        self.sign = "==" if sign == "=" else sign
        if self.sign not in _OPERATORS:
            raise ValueError(f"The operator of a filter must be one of {', '.join(_OPERATORS)}, not {sign!r}")
        length = _LENGTH.fullmatch(name)
        self.column = Column(length[1] if length else name, bool(length))
        value = _unwrapped(value)
        is_list = isinstance(value, Iterable) and not isinstance(value, str | bytes)
        if is_list == (self.sign in _COMPARISONS):
            wanted = "one value. For several, use 'in' or 'not in'" if is_list else "a list or a set of values"
            raise ValueError(f"In the filter on {name!r}, {sign!r} takes {wanted}.")
        values = list(map(plain, value if is_list else [value]))
        if type(None) in (types := set(map(type, values))):
            raise ValueError(f"The filter on {name!r} has None or NaN as a value, and a null never matches. Remove it.")
        kinds = {_KINDS.get(each) for each in types}
        if None in kinds or len(kinds) > 1 or (length and kinds - {"a number"}):
            wanted = "numbers" if length else "all strings, all numbers, all True or False, or all dates"
            found = " and ".join(sorted(each.__name__ for each in types))
            raise ValueError(f"The values of the filter on {name!r} must be {wanted}, not {found}.")
        self.values, self._kind = frozenset(values), kinds.pop() if kinds else None
        self._types = {each for each, kind in _KINDS.items() if self._kind in (kind, None)}

    def __repr__(self) -> str:
        if len(self.values) > 5:
            return f"({str(self.column)!r}, {self.sign!r}, <{len(self.values):,} values>)"
        return repr((str(self.column), self.sign, self._sorted[0] if self.sign in _COMPARISONS else self._sorted))

    @cached
    def _sorted(self) -> list[Any]:
        return sorted(self.values)

    @cached
    def saved(self) -> list[Any]:
        """It depends neither on the order of a list nor on the process."""
        values: Any = self._sorted
        if len(values) > MOST_SAVED:
            digest = xxhash.xxh3_128()
            for start in range(0, len(values), MOST_SAVED):
                digest.update(ascii(values[start : start + MOST_SAVED]).encode())
            values = {"count": len(values), "digest": digest.hexdigest()}
        elif self._kind == "a date" or float("inf") in map(abs, values if self._kind == "a number" else ()):
            values = {"dates" if self._kind == "a date" else "numbers": list(map(str, values))}  # JSON has neither
        return [str(self.column), self.sign, values]

    def matches(self, values: list[Any], faults: dict[int, BadRow]) -> list[bool]:
        """Notes in `faults` the rows whose value cannot be compared."""
        types = set(map(type, values))
        if not types <= self._types or datetime in types or (float in types and any(map(operator.ne, values, values))):
            values = list(map(self._comparable, values))
            faults |= {row: value for row, value in enumerate(values) if type(value) is BadRow}
            return [value is not None and type(value) is not BadRow and self._holds(value) for value in values]
        if self.sign in _COMPARISONS:
            return list(map(_COMPARISONS[self.sign], values, repeat(self._sorted[0])))
        return list(map(self._holds, values))

    def may_match(self, least: Any, most: Any) -> bool:
        """Whether a value between these two could."""
        least, most = plain(least), plain(most)
        if not {type(least), type(most)} <= self._types:
            return True
        if self.sign in ("==", "in"):
            at = bisect_left(self._sorted, least)
            return at < len(self.values) and self._sorted[at] <= most
        return self._holds(least) or self._holds(most) or (self.sign in ("!=", "not in") and least != most)

    def _holds(self, value: Any) -> bool:
        if compare := _COMPARISONS.get(self.sign):
            return bool(compare(value, self._sorted[0]))
        return (value in self.values) == (self.sign == "in")

    def _comparable(self, given: Any) -> Any:
        if isinstance(given, BadRow):
            return given
        value = plain(given)
        with suppress(ValueError, KeyError):
            if isinstance(given, str) and self._kind == "a date":  # JSON has no other dates
                value = plain(datetime.fromisoformat(given.replace("Z", "+00:00")))
            elif type(given) is Cell and self._kind == "a number":
                value = int(given) if given.strip().lstrip("+-").isdecimal() else plain(float(given))
            elif type(given) is Cell and self._kind == "True or False":
                value = _TRUTH[given.strip().lower()]
            elif type(given) is Cell and self.sign[0] in "<>" and float(self._sorted[0]) is not None:
                value = float(given)  # as strings, "10" would come before "9"
        if value is None or type(value) in self._types:
            return value
        return BadRow(
            f"the filter {self} compares with {self._kind or 'single values'}, but the column holds {value!r:.60}, "
            f"which is {_KINDS.get(type(value), f'a {type(value).__name__}')}. Give the filter a value of that type"
        )


class Filter:
    """A row is kept if it meets all the conditions of any one clause."""

    def __init__(self, clauses: Iterable[Iterable[Condition]]) -> None:
        self.clauses = [list(clause) for clause in clauses]
        self.columns = list(dict.fromkeys(condition.column for clause in self.clauses for condition in clause))
        self.paths = tuple(column.path for column in self.columns)  # all that it needs of a row; () for the whole

    @classmethod
    def of(cls, given: Any) -> "Filter | None":
        """From what the user passes."""
        if given is None or isinstance(given, Filter):
            return given
        if not _is_list(given) or _is_condition(given):
            raise ValueError(f"{_FORM}, not {given!r:.100}")
        clauses = [given] if any(map(_is_condition, given)) else given
        if not all(_is_list(clause) and len(clause) for clause in clauses):
            raise ValueError(f"{_FORM}, not {given!r:.100}")
        return cls(map(Condition, clause) for clause in clauses) if clauses else None

    @classmethod
    def from_saved(cls, saved: Saved, known: Iterable["Filter | None"] = ()) -> "Filter | None":
        """None if it has a long list that none of the `known` filters has."""
        conditions = [condition for other in known if other for clause in other.clauses for condition in clause]

        def restored(name: str, sign: str, values: Any) -> Condition:
            if isinstance(values, dict) and "digest" in values:
                (values, *_) = (each.values for each in conditions if each.saved[2] == values)
            elif isinstance(values, dict):
                values = [
                    *map(datetime.fromisoformat, values.get("dates", ())),
                    *map(Decimal, values.get("numbers", ())),
                ]
            return Condition((name, sign, values[0] if sign in _COMPARISONS else values))

        with suppress(ValueError):
            return cls((restored(*condition) for condition in clause) for clause in saved)
        return None

    def __repr__(self) -> str:
        return self._text

    @cached
    def _text(self) -> str:
        return repr(self.clauses[0] if len(self.clauses) == 1 else self.clauses)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Filter) and self.saved == other.saved

    def __hash__(self) -> int:
        return hash(frozenset(self.columns))

    @cached
    def saved(self) -> Saved:
        """The order of the conditions makes no difference."""
        return sorted((sorted((each.saved for each in clause), key=ascii) for clause in self.clauses), key=ascii)

    def verdicts(self, values_of: Callable[[Column], list[Any]]) -> list[Any]:
        """For each row of some columns: None if it is kept, FILTERED if not, or a BadRow."""
        columns, faults = {column: values_of(column) for column in self.columns}, dict[int, BadRow]()
        met: list[list[Any]] = [
            [each.matches(columns[each.column], faults) for each in clause] for clause in self.clauses
        ]
        is_kept = reduce(partial(map, operator.or_), [reduce(partial(map, operator.and_), each) for each in met])
        verdicts: list[Any] = [None if keeps else FILTERED for keeps in is_kept]
        for row, fault in faults.items():
            verdicts[row] = fault
        return verdicts

    def of_rows(self, rows: Sequence[Any]) -> list[Any]:
        """The verdicts on rows that are Python objects. One that lacks a key has a null there."""
        return self.verdicts(lambda column: values_in(rows, column))

    def may_keep(self, may_match: Callable[[Condition], bool]) -> bool:
        return any(all(map(may_match, clause)) for clause in self.clauses)


def saved_form(filter: Filter | None) -> Saved | None:
    return filter.saved if filter else None


def are_apart(one: Saved | None, other: Saved | None) -> bool:
    """Whether no row can match both, because they ask for different values of one column, as those of `by` do."""
    if not (one and other):
        return False
    return all(
        any(a[:2] == b[:2] and a[1] == "==" and a[2] != b[2] for a in ours for b in theirs)
        for ours in one
        for theirs in other
    )


def describe(saved: Saved | None) -> str:
    def shown(name: str, sign: str, values: Any) -> str:
        if isinstance(values, dict) and "digest" in values:
            return f"{name} {sign} <{values['count']:,} values, digest {values['digest'][:8]}>"
        (values,) = values.values() if isinstance(values, dict) else [values]
        text = repr(values[0] if sign in _COMPARISONS else values)
        return f"{name} {sign} {text if len(text) < 80 else f'{text[:60]}... <{len(values):,} values>'}"

    return " or ".join(" and ".join(shown(*each) for each in clause) for clause in saved or ()) or "none"


def values_in(rows: Sequence[Any], column: Column) -> list[Any]:
    path = column.path
    values = [row[path] if type(row) is dict and path in row else follow(row, path) for row in rows]
    return list(map(_length, values)) if column.is_length else values


def follow(row: Any, path: str) -> Any:
    """The value that a path with dots leads to, or None."""
    if isinstance(row, BadRow) or not path:
        return row
    first, _, rest = path.partition(".")
    if isinstance(row, Mapping):
        return row[path] if path in row else follow(row.get(first), rest)
    is_index = isinstance(row, list) and first.isdecimal() and int(first) < len(row)
    return follow(row[int(first)], rest) if is_index else None


def decode_kept(decode: Callable[[list[Any]], list[Any]], items: Sequence[Any], verdicts: list[Any]) -> list[Any]:
    """The verdicts, with what `decode` makes of the kept items in their places."""
    if rows := [row for row, verdict in enumerate(verdicts) if verdict is None]:
        for row, value in zip(rows, decode([items[row] for row in rows]), strict=True):
            verdicts[row] = value
    return verdicts


def plain(value: Any) -> Any:
    """In the form in which it is compared. NaN is how pandas writes a null, and a time without a zone is in UTC."""
    if value is None or type(value) in (str, int, bool):
        return value
    value = _unwrapped(value)
    if isinstance(value, float | Decimal):
        return None if value != value else int(value) if float(value).is_integer() else float(value)
    if isinstance(value, datetime):
        return None if value != value else datetime.combine((utc := _in_utc(value)).date(), utc.time())
    if isinstance(value, date):
        return datetime(value.year, value.month, value.day)
    return str.__str__(value) if isinstance(value, str) else value


def _in_utc(time: datetime) -> datetime:
    return time.astimezone(timezone.utc) if time.tzinfo else time


def _unwrapped(value: Any) -> Any:
    """From the arrays and scalars of NumPy, pandas, torch and pyarrow."""
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind == "M":
        value = value.astype("datetime64[us]")
    return next((getattr(value, name)() for name in ("tolist", "as_py") if hasattr(value, name)), value)


def _length(value: Any) -> Any:
    if value is None or isinstance(value, BadRow):
        return value
    if isinstance(value, str | bytes | list | tuple):
        return len(value)
    return BadRow(f"a filter asks for the length of {value!r:.60}. Only texts and lists have one")


def _is_list(given: Any) -> bool:
    return isinstance(given, Sequence) and not isinstance(given, str | bytes)


def _is_condition(given: Any) -> bool:
    return _is_list(given) and len(given) > 0 and isinstance(given[0], str)
