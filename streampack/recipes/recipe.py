"""From a recipe to the arguments of a `PackedDataset`."""

import csv
import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

import torch

from ..blocks import objectives
from ..source import Source
from ..tokenization import adapter, processors
from .parsing import Bare, parse
from .values import Place, arguments_for, check_name, guessed, is_list, parameters_of, typed
from .weights import balance

Config = str | os.PathLike[str] | Mapping[str, Any]

# Some of fsspec's other file systems render templates or load pickles that their options name.
_SCHEMES = "file http https hf s3 s3a gs gcs az abfs abfss adl oss hdfs memory".split()  # noqa: SIM905
_DTYPES = ("float32", "bfloat16", "float16", "float64")
_FROM_DATASET = ("text", "processor", "bos", "separator")  # the arguments that `balance` shares with it


class Recipe:
    """The arguments that a file or a mapping stands for."""

    def __init__(self, config: Config, dataset: Callable[..., Any], overrides: Mapping[str, Any]) -> None:
        """`overrides` are Python arguments, which take the place of the recipe's keys."""
        if isinstance(config, Mapping):
            given, self._folder, place = config, "", Place("The recipe", {})
        elif isinstance(config, str | os.PathLike):
            path = Path(config).expanduser()
            given, lines = parse(path)
            self._folder, place = str(path.absolute().parent), Place(str(path), lines)
        else:
            raise TypeError(f"A recipe is a path or a mapping, not {type(config).__name__}.")
        if isinstance(given, Mapping):
            given = {key: given[key] for key in given if key not in overrides}
        own = ("source", "tokenizer", "objective", "processor", "mask_dtype", "balance", "validation")
        found = arguments_for(parameters_of(dataset, *overrides), given, place, own) | self._objects(given, place)
        if "tokenizer" in given:
            found["tokenizer"] = self._tokenizer(given["tokenizer"], place / "tokenizer")
        self.arguments = found | dict(overrides)
        self.validation = self.arguments.pop("validation", None)
        rule = self.arguments.pop("balance", None)
        self.run_tokens: float | None = rule.get("tokens") if rule else None
        if isinstance(self.arguments["tokenizer"], str):
            self.arguments["tokenizer"] = load_tokenizer(self.arguments["tokenizer"])
        if "source" in given:
            self.arguments["source"] = self._mixture(given["source"], place / "source", rule is not None)
        if rule is not None:
            self.arguments["source"] = self._balanced(self.arguments["source"], rule, place / "balance")

    def _objects(self, given: Mapping[str, Any], place: Place) -> dict[str, Any]:
        """The arguments that are objects in Python, and those that are for another call."""
        readers: dict[str, Callable[[Any, Place], Any]] = {
            "objective": lambda value, at: _by_name(value, objectives.BY_NAME, at, "objective"),
            "processor": lambda value, at: _by_name(value, processors.BY_NAME | {"text": _as_text}, at, "processor"),
            "mask_dtype": _dtype,
            "balance": lambda value, at: arguments_for(
                parameters_of(balance, "sources", "tokenizer", *_FROM_DATASET), value, at
            ),
            "validation": lambda value, at: typed(value, float | Mapping[str, float], at),
            "csv_options": _csv_options,
            "filters": _filters,
            "earlier_filters": _filters,
        }
        # An empty `balance:` or `validation:` asks for something, so only a written null leaves the default.
        keys = (key for key in readers if key in given and (given[key] == "" or guessed(given[key]) is not None))
        return {key: readers[key](given[key], place / key) for key in keys}

    def _path(self, given: Any, place: Place) -> Any:
        """A relative path starts at the recipe's folder, so a job finds the same files wherever it is started."""
        if is_list(given):
            paths = (typed(item, str, place / index) for index, item in enumerate(given))
            return [self._path(item, place / index) for index, item in enumerate(paths)]
        if not isinstance(path := typed(given, str, place), str):
            return path
        if "://" not in path:
            return os.path.join(self._folder, os.path.expanduser(path).removeprefix("./"))
        for scheme in (part.partition("://")[0] for part in re.split(r"::(?=\w+(?:://|::|$))", path)):
            if scheme not in _SCHEMES:
                raise place.error(
                    f"a recipe takes no {scheme}:// address, since some file systems can run code. It takes "
                    f"{', '.join(_SCHEMES)}. For others, pass source= to from_config."
                )
        return path

    def _tokenizer(self, given: Any, place: Place) -> Any:
        """What does not lie beside the recipe is a name on the Hub."""
        if not isinstance(name := typed(given, str, place), str):
            return name
        path = os.path.join(self._folder, os.path.expanduser(name))
        return path if os.path.exists(path) or name.startswith((".", "~")) else name

    def _mixture(self, given: Any, place: Place, is_balanced: bool) -> list[Source]:
        """As in Python, a list of paths is one corpus, unless `balance` is to weight them."""
        is_mixture = is_list(given) and (is_balanced or any(isinstance(item, Mapping | Source) for item in given))
        items = [(item, place / index) for index, item in enumerate(given)] if is_mixture else [(given, place)]
        sources = []
        for item, at in items:
            sources += (own := self._sources(item, at))
            has_weights = isinstance(item, Mapping) and _names_weights(item)
            if is_balanced and has_weights:
                raise at.error("balance would replace this weight. Leave it out, or balance only the other sources.")
            if not (is_balanced or has_weights) and (len(own) > 1 or (len(items) > 1 and own[0].weight is None)):
                raise at.error("each source of a mixture needs a weight. Give it one, or add the key 'balance'.")
        return sources

    def _balanced(self, sources: list[Source], rule: dict[str, Any], place: Place) -> list[Source]:
        shared = {name: self.arguments[name] for name in _FROM_DATASET if name in self.arguments}
        with place.blamed():
            return balance(sources, self.arguments["tokenizer"], **shared, **rule)

    def _sources(self, given: Any, place: Place) -> list[Source]:
        """Those of one item in the list."""
        if not isinstance(given, Mapping):
            return [given if isinstance(given, Source) else Source(self._path(given, place))]
        if "balance" in given:
            arguments_for({}, given, place, own=["balance"])
            group, place = given["balance"], place / "balance"
            rule = arguments_for(parameters_of(balance, "tokenizer", *_FROM_DATASET), group, place, own=["sources"])
            return self._balanced(self._mixture(group["sources"], place / "sources", True), rule, place)
        own = ("data", "from_hub", "by", "processor", "csv_options", "filters", "earlier_filters")
        options = arguments_for(parameters_of(Source, "data"), given, place, own) | self._objects(given, place)
        given = {key: given[key] for key in given if guessed(given[key]) is not None}  # null is how Hydra drops a key
        if ("data" in given) == ("from_hub" in given):
            raise place.error("a source needs one of the keys 'data', for its paths, and 'from_hub'.")
        if "data" in given:
            data = self._path(given["data"], place / "data")
            with place.blamed():
                source = Source(data, **options)
        else:
            hub = given["from_hub"] if isinstance(given["from_hub"], Mapping) else {"name": given["from_hub"]}
            named = arguments_for(parameters_of(Source.from_hub, "source_name"), hub, place / "from_hub")
            if "split" in named and "split" in options:
                raise (place / "split").error("from_hub names a split too. Remove one.")
            name, split = options.pop("name", None), {"split": options.pop("split", None) or "train"}
            with place.blamed():
                source = Source.from_hub(**(split | named), source_name=name, **options)
        return _by(source, given["by"], place / "by") if "by" in given else [source]


def load_tokenizer(name: str) -> Any:
    try:
        return adapter.load_tokenizer(name, trust_remote_code=False)
    except Exception as error:  # transformers and the Hub raise many kinds
        reason = " ".join(str(error).split())
        if "trust_remote_code" in reason:
            reason = "it needs its own code, which a recipe never runs. Load it, and pass tokenizer= to from_config."
        raise ValueError(f"Cannot load the tokenizer {name}: {reason}") from error


def _names_weights(item: Mapping[str, Any]) -> bool:
    """But for 0, which `balance` keeps."""
    return bool(guessed(item.get("weight")) or "balance" in item or "weights" in (guessed(item.get("by")) or ()))


def _as_text() -> str:
    return "text"


def _by_name(given: Any, kinds: Mapping[str, Callable[..., Any]], place: Place, what: str) -> Any:
    """An objective or a processor, from its name, or from a mapping with its `name` and its options."""
    if callable(given) or not (isinstance(given, str | int | float | Mapping) or is_list(given)):
        return given
    options = given if isinstance(given, Mapping) else {"name": given}
    if "name" not in options:
        raise place.error(f"the key 'name' is missing. It is one of {', '.join(kinds)}.")
    check_name(options["name"], kinds, place, what)
    arguments = arguments_for(parameters_of(kind := kinds[options["name"]]), options, place, own=["name"])
    with place.blamed():
        return kind(**arguments)


def _dtype(given: Any, place: Place) -> Any:
    if not isinstance(given, str):
        return given
    check_name(name := given.removeprefix("torch."), _DTYPES, place, "type")
    return getattr(torch, name)


def _csv_options(given: Any, place: Place) -> Any:
    """`quoting` can be the name of one of the csv module's constants."""
    options = typed(given, Mapping[str, Any], place)
    if isinstance(name := options.get("quoting"), str):
        names = [one for one in dir(csv) if one.startswith("QUOTE_")]
        check_name(name := name.removeprefix("csv."), names, place / "quoting", "quoting")
        options["quoting"] = getattr(csv, name)
    return options


def _filters(given: Any, place: Place) -> Any:
    """A list that begins with a column is a condition, and so a tuple."""
    if not is_list(given):
        return guessed(given)
    if len(given) != 3 or is_list(given[0]):
        return [_filters(item, place / index) for index, item in enumerate(given)]
    column, operator = (typed(given[index], str, place / index) for index in (0, 1))
    return column, operator, _compared(given[2])


def _compared(given: Any) -> Any:
    """A value for a column. YAML has dates too."""
    if is_list(given):
        return list(map(_compared, given))
    if isinstance(given, Bare) and re.match(r"\d{4}-\d\d-\d\d", given):
        with suppress(ValueError):
            return datetime.fromisoformat(given.replace("Z", "+00:00"))
    return guessed(given)


def _by(source: Source, given: Any, place: Place) -> list[Source]:
    """With `values`, `weights` and `epochs` can be lists, since the keys of JSON and TOML are only ever text."""
    if isinstance(given, Mapping) and "values" in given:
        if not is_list(given["values"]):
            raise (place / "values").error("expected a list, such as [en, de].")
        values = list(map(guessed, given["values"]))
        if len(set(map(repr, values))) < len(values):
            raise (place / "values").error("a value is there twice. Remove one.")
        given = {"weights": [1] * len(values)} | {key: given[key] for key in given if key != "values"}
        for key in [key for key in given if is_list(given[key]) or key == "weights"]:
            if not is_list(given[key]) or len(given[key]) != len(values):
                raise (place / key).error(f"expected a list with an entry for each of the {len(values)} values.")
            with place.blamed():
                given[key] = dict(zip(values, given[key], strict=True))
    arguments = arguments_for(parameters_of(source.by), given, place, own=["values"])
    with place.blamed():
        return source.by(**arguments)
