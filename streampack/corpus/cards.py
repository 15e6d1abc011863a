"""Datasets of the Hugging Face Hub, and which files their cards name.

The `datasets` library decides that, so that they are those of `load_dataset`. It is shown a listing that we have made,
so it sends no request and writes nothing.
"""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import count
from typing import Any, NamedTuple

from ..errors import DataError, warn_once
from ..source import HubDataset, Source
from ..storage.base import File
from .names import shape_of

_PROTOCOL = "streampack-listing"
_numbers = count()
_listings: dict[str, dict[str, None]] = {}


class Card(NamedTuple):
    """What the top of a repository's README.md says of its files."""

    dataset: str  # its name, for messages
    configs: list[dict[str, Any]]

    @classmethod
    def read(cls, folder: str, readme: File) -> "Card":
        text = readme.read(0, 4 << 20).decode("utf-8-sig", "replace")
        if not re.match(r"\s*---.*^configs:", text, re.DOTALL | re.MULTILINE):
            return cls(folder, [])
        from huggingface_hub import DatasetCard

        try:
            return cls.of(folder, vars(DatasetCard(text).data))
        except Exception as error:  # from YAML, or from the library's own checks
            raise DataError(
                f"The dataset card {readme.label} cannot be read ({' '.join(str(error).split())}). Mend it, or pass "
                "Source(..., exclude=['README.md']) to go by the names of the files."
            ) from error

    @classmethod
    def of(cls, dataset: str, data: Any) -> "Card":
        configs = (data or {}).get("configs") or []
        return cls(dataset, [config for config in configs if isinstance(config, dict)])  # old cards list names alone

    @property
    def default(self) -> dict[str, Any] | None:
        configs = self.configs or [{"config_name": "default"}]
        defaults = (c for c in configs if c.get("default") or c.get("config_name") == "default" or len(configs) == 1)
        return next(defaults, None)

    def choose(self, name: str | None) -> dict[str, Any]:
        by_name = {str(config.get("config_name")): config for config in self.configs or [{"config_name": "default"}]}
        if (config := by_name.get(name) if name else self.default) is None:
            problem = f"has no config {name!r}" if name else "needs a config"
            raise DataError(f"{self.dataset} {problem}. Choose one of: {', '.join(by_name)}.")
        return config

    def downloaded(self, files: dict[str, File]) -> list[tuple[dict[str, Any], dict[str, list[File]]]]:
        """The configs that have some of these files, each with its splits. If the default has some, it alone."""
        for configs in ([self.default] if self.default else [], self.configs) if self.configs else ():
            present = [config for config in configs if any(name.startswith(f"{folder_of(config)}/") for name in files)]
            filled = [(config, splits) for config in present if any((splits := files_by_split(config, files)).values())]
            if filled:
                return filled
        return []


def look_up(source: Source, dataset: HubDataset, revision: str | None) -> tuple[HubDataset, Card]:
    """The dataset by its full name and at one commit, and its card."""
    from ..storage.hub import HubApi  # aiohttp is slow to import

    found = HubApi(source.storage_options or {}, source.retry_seconds).describe("datasets", dataset.name, revision)
    name = dataset.name if "/" in dataset.name else found["id"]
    return replace(dataset, name=name, revision=found["sha"]), Card.of(name, found["cardData"])


def folder_of(config: dict[str, Any]) -> str:
    """The deepest folder that holds all of a config's files, with a slash before each name."""
    globs = [glob for globs in _patterns(config).values() for glob in globs] if config.get("data_files") else ["*"]
    paths = [os.path.normpath(f"/{config.get('data_dir') or ''}/{glob}".replace("//", "/")) for glob in globs]
    return re.split(r"[*?\[]", os.path.commonprefix(paths))[0].rpartition("/")[0]  # noqa: RUF071


def paths_by_split(root: str, config: dict[str, Any]) -> dict[str, list[str]]:
    """A config's globs as the card has them, or else its folder."""
    base = "/".join(filter(None, [root, config.get("data_dir")]))
    if not config.get("data_files"):
        return {"train": [base]}
    return {
        split: [f"{base}/{glob.removeprefix('./')}" for glob in globs] for split, globs in _patterns(config).items()
    }


def files_by_split(config: dict[str, Any], files: dict[str, File]) -> dict[str, list[File]]:
    """The keys are paths in a repository, each with a slash before it. A split whose files are missing is empty."""
    from datasets import data_files, load

    splits: dict[str, list[str]] = {}
    folder = os.path.normpath(f"/{config.get('data_dir') or ''}").rstrip("/")
    with _shown(files) as root, suppress(FileNotFoundError):
        patterns = _patterns(config) if config.get("data_files") else _usual_patterns(folder, files)
        for split, globs in patterns.items():
            splits[str(split)] = found = []
            missing = []
            for glob in globs:
                try:
                    paths = data_files.resolve_pattern(glob.removeprefix("./"), root + folder, _allowed_extensions())
                    found += [path.removeprefix(root) for path in paths]
                except FileNotFoundError:
                    missing.append(glob)
            if found and missing and config.get("data_files"):
                warn_once(f"a dataset card names {missing[0]} for its split {split}, but there is no such data file.")
        if not config.get("data_files"):  # the library then keeps to the most common format
            of_first = next(iter(splits.values()))
            unpacked = [name for name in of_first if not name.endswith(".zip")]  # it would open a zip file
            module, _ = load.infer_module_for_data_files_list(unpacked * (2 * len(unpacked) > len(of_first)))
            wanted = {*load._MODULE_TO_EXTENSIONS.get(module, ()), ".zip"}  # noqa: SLF001 - there is no public way
            for found in splits.values():
                found[:] = [name for name in found if wanted & set(re.findall(r"\.[^./]+(?=[^/]*$)", name))]
    return {split: [files[name] for name in dict.fromkeys(found)] for split, found in splits.items()}


def _usual_patterns(folder: str, names: Iterable[str]) -> dict[str, list[str]]:
    """The library tries some sixty globs on every name, so of names that differ only in their digits it is shown one.

    Digits matter only where a name spells out its split, as in data/part2-00000-of-00008.parquet.
    """
    from datasets.data_files import get_data_patterns

    samples = {name if "-of-" in name else shape_of(name): name for name in names if name.startswith(f"{folder}/")}
    with _shown(samples.values()) as root:
        return dict(get_data_patterns(root + folder))


def _allowed_extensions() -> list[str]:
    from datasets import packaged_modules

    return [*packaged_modules._EXTENSION_TO_MODULE, ".zip"]  # noqa: SLF001 - there is no public way


def _patterns(config: dict[str, Any]) -> dict[str, list[str]]:
    from datasets.data_files import sanitize_patterns

    try:
        return dict(sanitize_patterns(config["data_files"]))
    except (ValueError, TypeError, LookupError) as error:
        raise DataError(f"The `data_files` of a dataset card are not valid: {error}") from error


@contextmanager
def _shown(names: Iterable[str]) -> Iterator[str]:
    """A URL under which fsspec finds these names."""
    import fsspec

    class Listing(fsspec.AbstractFileSystem):  # type: ignore[misc]
        """Knows the names of files, and nothing else."""

        protocol, cachable = _PROTOCOL, False

        def find(self, path: str, *arguments: Any, **options: Any) -> dict[str, Any]:
            path = self._strip_protocol(path)
            found = (name for name in _listings[path.partition("/")[0]] if name.startswith(f"{path}/"))
            return {name: {"name": name, "type": "file"} for name in found}

        def info(self, path: str, **options: Any) -> dict[str, Any]:
            if (path := self._strip_protocol(path)) not in _listings[path.partition("/")[0]]:
                raise FileNotFoundError(path)
            return {"name": path, "type": "file"}

    fsspec.register_implementation(_PROTOCOL, Listing, clobber=True)
    key = str(next(_numbers))
    _listings[key] = dict.fromkeys(key + name for name in names)
    try:
        yield f"{_PROTOCOL}://{key}"
    finally:
        del _listings[key]
