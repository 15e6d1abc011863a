"""From a YAML, TOML or JSON file to lists, dicts and scalars. Nothing in a file can name a class or a function."""

import json
import sys
from pathlib import Path
from typing import Any

import yaml

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

Keys = tuple[Any, ...]  # that lead from the top of a recipe to one of its values

_BARE, _STANDARD = "bare", "tag:yaml.org,2002:"
_MOST_REPEATED = 200_000  # values that aliases may add
_QUOTE = "Put quotes around a value that begins with a sign, such as '>=', '!=' or '*.jsonl'."


class Bare(str):
    """What YAML has without quotes. The argument decides what it means, so that `name: no` stays Norwegian."""


def parse(path: Path) -> tuple[Any, dict[Keys, int]]:
    """The content, and for YAML the line of each value."""
    suffix, lines = path.suffix.lower(), dict[Keys, int]()
    if suffix not in (".yaml", ".yml", ".toml", ".json"):
        raise ValueError(f"{path}: the name of a recipe must end in .yaml, .yml, .toml or .json.")
    data = path.read_bytes()
    try:
        if suffix == ".json":
            return json.loads(data, object_pairs_hook=_without_repeats), lines
        if suffix == ".toml":
            return tomllib.loads(data.decode("utf-8-sig")), lines
        root = yaml.compose(data, _Loader)
        return root and _YamlTree(lines, len(data) + _MOST_REPEATED).value(root, ()), lines
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = ": ".join(filter(None, [error.context, error.problem]))
        has_odd_space = r"'\t'" in problem or "\xa0".encode() in data
        remedy = (
            "Use plain spaces, and no tabs or no-break spaces."
            if has_odd_space
            else f"Check the indentation and the brackets. {_QUOTE}"
        )
        raise ValueError(f"{path}, line {line}: {problem}. {error.note or remedy}") from None
    except (UnicodeError, yaml.YAMLError) as error:
        raise ValueError(f"{path}: {' '.join(str(error).split())}. Save the file as UTF-8.") from None
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    except RecursionError:
        raise ValueError(f"{path} is nested too deeply, or has an alias inside the value that it names.") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"the key {key!r} is there twice. Remove one.")
        found[key] = value
    return found


class _Loader(yaml.BaseLoader):  # type: ignore[misc]
    """Marks the scalars without quotes, where other loaders guess their types."""

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        return (
            _BARE
            if kind is yaml.ScalarNode and implicit[0]
            else _STANDARD + {"scalar": "str"}.get(kind.id, kind.id[:3])
        )


class _YamlTree:
    """Turns YAML's nodes into values."""

    def __init__(self, lines: dict[Keys, int], most_values: int) -> None:
        self._lines, self._left = lines, most_values

    def value(self, node: yaml.Node, keys: Keys) -> Any:
        self._left -= 1
        if self._left < 0:
            raise _fault(node, f"the aliases stand for more than {_MOST_REPEATED:,} values", "Use fewer of them.")
        self._lines.setdefault(keys, node.start_mark.line + 1)
        match node, node.tag.removeprefix(_STANDARD):
            case yaml.ScalarNode(), "bare":
                return Bare(node.value)
            case yaml.ScalarNode(), "str":
                return node.value
            case yaml.SequenceNode(), "seq":
                return [self.value(item, (*keys, index)) for index, item in enumerate(node.value)]
            case yaml.MappingNode(), "map":
                return self._mapping(node, keys)
        raise _fault(
            node, f"a recipe is plain data, and takes no tag such as {node.tag.replace(_STANDARD, '!!')}", _QUOTE
        )

    def _mapping(self, node: yaml.Node, keys: Keys) -> dict[Any, Any]:
        own: dict[Any, Any] = {}
        for key_node, value_node in node.value:
            if not isinstance(key := self.value(key_node, keys), str):
                raise _fault(key_node, "a key must be a word or a number", _QUOTE)
            if key in own:
                raise _fault(
                    key_node, f"the key {key!r} is there twice", "Remove one, or begin each source with a dash."
                )
            self._lines[(*keys, key)] = key_node.start_mark.line + 1
            own[key] = self.value(value_node, (*keys, key))
        merged = own.pop("<<", [])
        for other in merged if isinstance(merged, list) else [merged]:
            if not isinstance(other, dict):
                raise _fault(node, "<< merges mappings, and this is none", "Name one, as in `<<: *web`.")
            own |= {key: value for key, value in other.items() if key not in own}
        return own


def _fault(node: yaml.Node, problem: str, remedy: str) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark, note=remedy)
