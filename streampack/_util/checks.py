"""Checks of the arguments of the public classes and functions.

An argument's annotation gives its type. A *rule* gives its range: a `Between`, a collection of choices, `NOT_EMPTY`, or
`OWN` where the function has a check of its own. Without a rule, a number has to be above 0 and fit into 64 bits.
The rule of a list or a dict holds for each of its values.

Numbers and truth values of NumPy and torch become Python's own, so nothing behind the check meets any other.
"""

import dataclasses
import inspect
import operator
import reprlib
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import wraps
from itertools import islice
from math import inf
from types import NoneType, UnionType
from typing import Any, Literal, NamedTuple, SupportsFloat, TypeVar, Union, cast, get_args, get_origin

from ..errors import ArgumentError
from . import limits

Function = TypeVar("Function", bound=Callable[..., Any])

_LARGEST = (1 << 63) - 1
_LISTS = (Sequence, Collection, Iterable)
_WORDS = {bool: "True or False", str: "a string", NoneType: "None", Mapping: "a dict", Callable: "a function"}
_WORDS |= dict.fromkeys(_LISTS, "a list")
_NO = object()  # in place of a value that does not fit


class Between(NamedTuple):
    """The range of a number."""

    least: float
    most: float = _LARGEST
    is_above: bool = False  # whether `least` itself is left out
    remedy: str = ""

    def holds(self, number: float) -> bool:
        return self.least <= number <= self.most and not (self.is_above and number == self.least)

    def describe(self, is_whole: bool) -> str:
        least = "above 0" if self.is_above and not is_whole else f"of at least {self.least + self.is_above:,}"
        most = {inf: "", _LARGEST: " and below 2**63"}.get(self.most, f" and at most {self.most:,}")
        return ("a whole number" if is_whole else "a number") + (f" {least}{most}" if self.least > -inf else "")


OWN, NOT_EMPTY = object(), object()
FROM_0, ABOVE_0, SHARE = Between(0), Between(0, is_above=True), Between(0, 1)
BLOCK_SIZE, WEIGHT = Between(1, limits.BLOCK_TOKENS), Between(0, limits.WEIGHT)
THREADS, PROCESSES = Between(1, limits.THREADS), Between(0, limits.THREADS)
TIME_LIMIT = Between(-inf, inf)  # what is left of a job's time may be less than nothing


def checked(**rules: Any) -> Callable[[Function], Function]:
    """Makes a function check its arguments, with these rules by their names."""

    def decorate(function: Function) -> Function:
        parameters = inspect.signature(function).parameters
        places = [name for name, one in parameters.items() if one.kind < one.VAR_POSITIONAL]

        def one(name: str, value: Any) -> Any:
            if (parameter := parameters.get(name)) is None or parameter.annotation is parameter.empty:
                return value
            return check(name, value, parameter.annotation, rules.get(name), parameter.default)

        @wraps(function)
        def checking(*given: Any, **named: Any) -> Any:
            first = map(one, places, given)
            return function(*first, *given[len(places) :], **{name: one(name, named[name]) for name in named})

        return cast(Function, checking)

    return decorate


def check_fields(instance: Any, kind: type, **rules: Any) -> None:
    """As `checked`, for the fields that the dataclass `kind` declares itself."""
    own = inspect.get_annotations(kind)
    for field in dataclasses.fields(kind):
        if (name := field.name) in own:
            value = check(name, getattr(instance, name), field.type, rules.get(name), field.default)
            object.__setattr__(instance, name, value)


def check(name: str, value: Any, annotation: Any, rule: Any = None, default: Any = _NO) -> Any:
    """The value to go on with. It is the very same object, unless a part of it had to be converted."""
    if rule is OWN or value is default:
        return value
    if value is None and (default is False or (isinstance(default, tuple) and not default)):
        return default
    annotation = float if annotation is SupportsFloat else annotation
    kinds = get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)
    for kind in kinds:
        plain = _plain(value) if kind in (bool, int, float, str) else value
        # 0 and 1 stand for truth values only where they cannot be meant as numbers.
        if kind is bool and int not in kinds and type(plain) is int and plain in (0, 1):
            return bool(plain)
        if (found := _as(kind, name, plain, rule)) is not _NO:
            return found
    words = list(dict.fromkeys(_describe(kind, rule) for kind in kinds))
    wanted = ", or ".join(filter(None, [", ".join(words[:-1]), words[-1]]))
    remedy = f" {rule.remedy}" if isinstance(rule, Between) and rule.remedy else ""
    raise ArgumentError(f"{name} must be {wanted}, not {_shown(value)}.{remedy}")


def check_batch(name: str, blocks: int, block_size: int) -> None:
    if blocks * block_size > limits.BATCH_TOKENS:
        raise ArgumentError(
            f"{name}={blocks:,} with blocks of {block_size:,} tokens is more than the {limits.BATCH_TOKENS:,} tokens "
            "that a batch may have. It counts blocks, and not tokens, so lower it."
        )


def _plain(value: Any) -> Any:
    """A scalar of NumPy or torch as Python's own."""
    if hasattr(type(value), "item") and getattr(value, "shape", None) == ():
        return value.item()
    return value


def _as(kind: Any, name: str, value: Any, rule: Any) -> Any:
    origin, inner = get_origin(kind) or kind, get_args(kind)
    if kind is Any:
        return value
    if origin is Literal:
        return value if any(value is choice for choice in inner) else _NO
    if kind in (int, float):
        number = _number(value, kind is int)
        holds = rule.holds if isinstance(rule, Between) else rule.__contains__ if _is_choice(rule) else ABOVE_0.holds
        return number if number is not _NO and holds(number) else _NO
    if origin is Mapping and isinstance(value, Mapping):
        if inner[1] is Any:
            return value if inner[0] is Any or all(isinstance(key, inner[0]) for key in value) else _NO
        keys = [check(f"Each key of {name}", key, inner[0], FROM_0) for key in value]
        values = [check(f"{name}[{_shown(key)}]", item, inner[1], rule) for key, item in value.items()]
        is_same = all(map(operator.is_, [*keys, *values], [*value, *value.values()]))
        return value if is_same else dict(zip(keys, values, strict=True))
    if origin in _LISTS:
        if not isinstance(value, Iterable) or isinstance(value, str | bytes | Mapping):
            return _NO
        if len(given := list(islice(value, limits.ITEMS + 1))) > limits.ITEMS:
            raise ArgumentError(f"{name} has more than the {limits.ITEMS:,} entries that it may have.")
        items = [check(f"Each entry of {name}", item, inner[0], rule) for item in given]
        return value if isinstance(value, list | tuple) and all(map(operator.is_, items, given)) else items
    if not isinstance(value, origin):
        return _NO
    if kind is str and ((rule is NOT_EMPTY and not value) or (_is_choice(rule) and value not in rule)):
        return _NO
    return value


def _number(value: Any, is_whole: bool) -> Any:
    if isinstance(value, bool) or not (hasattr(value, "__float__") or hasattr(value, "__index__")):
        return _NO
    with suppress(TypeError, ValueError, OverflowError, RuntimeError):  # such as for an array of several numbers
        number = value if isinstance(value, int | float) else float(value)
        return number if not is_whole else int(number) if number % 1 == 0 else _NO
    return _NO


def _is_choice(rule: Any) -> bool:
    return isinstance(rule, Collection) and not isinstance(rule, Between)


def _describe(kind: Any, rule: Any) -> str:
    origin = get_origin(kind) or kind
    if kind in (str, int) and _is_choice(rule):
        return f"one of {', '.join(repr(choice) for choice in rule if choice is not None)}"
    if kind in (int, float):
        return (rule if isinstance(rule, Between) else ABOVE_0).describe(kind is int)
    if kind is str and rule is NOT_EMPTY:
        return "a string that is not empty"
    if origin is Literal:
        return ", ".join(map(repr, get_args(kind)))
    return _WORDS.get(origin) or f"{'an' if origin.__name__[0] in 'AEIOU' else 'a'} {origin.__name__}"


def _shown(value: Any) -> str:
    if isinstance(value, int) and value.bit_length() > 256:  # Python refuses to print the longest ones
        return f"a number of {value.bit_length():,} bits"
    return reprlib.repr(value)
