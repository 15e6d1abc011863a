"""From plain data to the arguments of a function. Its signature says which keys there are, and their types."""

import difflib
import inspect
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin

from .parsing import Bare, Keys

_INTEGER = re.compile(r"[-+]?(0|[1-9](_?[0-9])*)")
_NUMBER = re.compile(rf"({_INTEGER.pattern}(\.[0-9]*)?|[-+]?\.[0-9]+)([eE][-+]?[0-9]{{1,3}})?")
_NULLS = ("", "~", "null", "Null", "NULL")
_TRUTHS = {"true": True, "false": False}
_OLD_TRUTHS = {"yes": True, "on": True, "no": False, "off": False}
_WORDS = {str: "text", int: "a whole number", float: "a number", bool: "true or false", Mapping: "a mapping"}
_LISTS = (Sequence, Collection, Iterable, list, tuple)


@dataclass(frozen=True)
class Place:
    """Where a value stands in a recipe."""

    file: str
    lines: Mapping[Keys, int]
    keys: Keys = ()

    def __truediv__(self, key: Any) -> "Place":
        return replace(self, keys=(*self.keys, key))

    def error(self, problem: str) -> ValueError:
        line = f", line {self.lines[self.keys]}" if self.keys and self.keys in self.lines else ""
        path = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in self.keys).lstrip(".")
        return ValueError(f"{self.file}{line}{f', at {path}' if path else ''}: {problem}")

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """For the checks that a class makes of its own arguments."""
        try:
            yield
        except (TypeError, ValueError) as error:
            raise self.error(str(error)) from error


def is_list(value: Any) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)


def parameters_of(function: Callable[..., Any], *left_out: str) -> dict[str, inspect.Parameter]:
    found = inspect.signature(function, eval_str=True).parameters.items()
    return {name: one for name, one in found if name not in left_out and one.kind is not one.VAR_KEYWORD}


def check_name(name: Any, names: Collection[str], place: Place, what: str = "key") -> None:
    if not (isinstance(name, str) and name in names):
        near = difflib.get_close_matches(str(name).lower(), names, 1)
        remedy = f"Did you mean {near[0]!r}?" if near else f"The choices here are {', '.join(names)}."
        raise place.error(f"there is no {what} {name!r}. {remedy}")


def arguments_for(
    parameters: Mapping[str, inspect.Parameter], given: Any, place: Place, own: Collection[str] = ()
) -> dict[str, Any]:
    """The keys in `own` are allowed too, and are left for the caller to read."""
    if not isinstance(given, Mapping):
        raise place.error(f"expected keys such as {next(iter([*parameters, *own]))!r} with values, not {given!r:.60}.")
    for key in given:
        check_name(key, [*dict.fromkeys([*parameters, *own])], place / str(key))
    for name, parameter in parameters.items():
        if parameter.default is parameter.empty and name not in given:
            raise place.error(f"the key {name!r} is missing.")
    return {str(key): typed(given[key], parameters[key].annotation, place / key) for key in given if key not in own}


def typed(value: Any, annotation: Any, place: Place) -> Any:
    """The value as an argument with this annotation. Objects that are no plain data stay as they are."""
    kinds = _kinds_of(annotation)
    is_free = Any in kinds
    if isinstance(value, Mapping):
        if is_free or Mapping in kinds:
            of_keys, of_values = kinds.get(Mapping) or (Any, Any)
            return _mapping(value, of_keys, of_values, place)
    elif is_list(value):
        if is_free or Sequence in kinds:
            of_items = (kinds.get(Sequence) or (Any,))[0]
            return [typed(item, of_items, place / index) for index, item in enumerate(value)]
    elif value is not None and type(value) not in (str, Bare, int, float, bool):
        return value
    elif is_free:
        if isinstance(value, Bare) and value.lower() in _OLD_TRUTHS:
            raise _ambiguous(value, place)
        return guessed(value)
    elif readings := _readings(value, kinds, place):
        return readings[0]
    wanted = [word for kind, word in _WORDS.items() if kind in kinds] + ["a list"] * (Sequence in kinds)
    remedy = " Put it in quotes." * (str in kinds and isinstance(value, int | float))
    raise place.error(f"expected {' or '.join(wanted) or 'a Python object'}, not {value!r:.60}.{remedy}")


def guessed(value: Any) -> Any:
    """Where any type may stand, YAML has null, true, false and decimal numbers. `no`, `007` and `1:30` are text."""
    if not isinstance(value, Bare):
        return value
    if _NUMBER.fullmatch(value):
        return int(value) if _INTEGER.fullmatch(value) else float(value)
    return None if value in _NULLS else _TRUTHS.get(value.lower(), str(value))


def _kinds_of(annotation: Any) -> dict[Any, tuple[Any, ...]]:
    """The types that it allows, each with those of its items."""
    origin, inner = get_origin(annotation) or annotation, get_args(annotation)
    if origin in (Union, UnionType):
        return {kind: items for member in inner for kind, items in _kinds_of(member).items()}
    if origin is Literal:
        return dict.fromkeys(map(type, inner), ())
    return {Sequence if origin in _LISTS else Mapping if origin is dict else origin: inner}


def _readings(value: str | float | None, kinds: Collection[Any], place: Place) -> list[Any]:
    """What a scalar can mean among these types, the best first."""
    if not isinstance(value, str) or (str in kinds and not isinstance(value, Bare)):
        meant = [value]
    else:  # also a string where no text can stand: JSON's keys are all strings, and TOML has no null
        if value.lower() in _OLD_TRUTHS and str in kinds and (bool in kinds or int in kinds):
            raise _ambiguous(value, place)
        is_none = value == "None" or (value == "none" and str not in kinds)
        first = None if is_none else _OLD_TRUTHS.get(value.lower(), guessed(Bare(value)))
        meant = [first, str(value)] if value else [first]
    if isinstance(meant[0], float) and meant[0].is_integer() and float not in kinds:
        meant[0] = int(meant[0])
    also = [int] * (float in kinds)
    return [one for one in meant if (str if isinstance(one, str) else type(one)) in (*kinds, *also)]


def _ambiguous(value: str, place: Place) -> ValueError:
    truth = str(_OLD_TRUTHS[value.lower()]).lower()
    return place.error(f"{value} can be a truth value or text here. Write {truth}, or '{value}' in quotes.")


def _mapping(given: Mapping[Any, Any], of_keys: Any, of_values: Any, place: Place) -> dict[Any, Any]:
    found = {}
    for key in given:
        own = guessed(key) if of_keys is Any else typed(key, of_keys, place / str(key))
        if own in found:
            raise (place / key).error(f"the key {own!r} is there twice. Remove one.")
        found[own] = typed(given[key], of_values, place / key)
    return found
