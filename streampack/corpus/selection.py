"""Telling a corpus's data from what else lies beside it: by names and sizes, and by the log of a Delta Lake table."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Container, Iterable
from functools import lru_cache
from urllib.parse import unquote

from ..errors import DataError, warn_once
from ..formats.kinds import CODE, PRESUMED_TEXT, extension, kind_by_name, stem_of
from ..storage.base import File
from .names import common_folder, names_below, shape_of

_NEVER_DATA = {  # patterns for the end of a path, from the start of a name on
    "hidden": r"\.[^/]+(/.*)?",
    "work files of Spark, Delta Lake or datatrove": (
        r"(_temporary|_delta_log|_change_data|_spark_metadata|_checkpoints?|__pycache__|__macosx|slurm_logs)/.*"
        r"|_(success|metadata|common_metadata|started[^/]*|committed[^/]*)"
        r"|executor\.(json|pik)|ranks_to_run\.json|launch_script\.slurm"
        r"|completions/\d+|stats/\d+\.json|(logs|errors)/(task_)?\d+\.(log|txt)"
    ),
    "metadata or checksums": (
        r"(dataset_infos?|dataset_dict|state|metadata|meta|manifest|index|stats|info|schema|config)\.json"
        r"|[^/]*[._-](meta|metadata|manifest)\.json|(metadata|manifest)\.(csv|tsv|txt|ya?ml)"
        r"|(md\d|sha\d*|check)_?sums?(\.\w+)?|[^/]*\.(md\d|sha\d*|sha\d+sum|crc|sig|asc|lock|incomplete)"
        r"|cache-[0-9a-f]{16}[^/]*\.arrow"  # what Dataset.map leaves in a save_to_disk folder
    ),
    "about the corpus": (
        r"(readme|licen[cs]e|copying|notice|citation)([_-][\w-]*)?(\.(md|txt|rst|html|cff))?|desktop\.ini"
    ),
}
_SELDOM_DATA = {  # left out only where there is other data
    "a tokenizer's files": (
        r"([^/]*[._-])?(vocab|vocabulary|merges|bpe\.?codes|stop_?words)([._-]?\d+k?)?(\.txt|\.json|\.bpe)?(\.gz)?"
        r"|dict(\.\w+)?\.txt"
        r"|(tokenizer|tokenizer_config|special_tokens_map|added_tokens)\.json|[^/]*\.(vocab|model|tiktoken)"
    ),
    "lists of URLs or of files": (
        r"([^/]*[._-])?(urls?|links|paths|file_?list|file_?names)(\.(txt|list|lst))?(\.gz)?|urls/[^/]*\.txt|requirements\.txt"
    ),
    "logs": r"[^/]*\.log|log\.txt|(slurm-\d+|nohup)\.out",
    "documents that a filter has removed": r"removed/.*",
}
_PREFERRED = ("parquet", "jsonl", "arrow", "json", "csv", "tsv", PRESUMED_TEXT, "archive")
_FORMAT_IN_FOLDER = re.compile(r"(?<![a-z])(parquet|jsonl?|arrow|csv|tsv|txt)(?![a-z])(?=.*/)")
_CODEC = re.compile(r"\.(snappy|zstd|gzip|gz|jsonl?|csv)$")  # as in a.snappy.parquet
_DELTA_LOG = re.compile(r"(.*)/_delta_log/(\d{20})\.(json|checkpoint.*)")
_LARGEST_SIDECAR = 64 << 10
_MOST_SCRIPTS = 50  # that may lie beside a corpus, which is then no source code itself


def _matcher(patterns: dict[str, str]) -> Callable[[str], str | None]:
    reasons = list(patterns)
    whole = re.compile("/(?:" + "|".join(f"(?P<g{at}>{each})" for at, each in enumerate(patterns.values())) + r")\Z")

    @lru_cache(4096)
    def reason_for(shape: str) -> str | None:
        return reasons[int(str(match.lastgroup)[1:])] if (match := whole.search(shape.lower())) else None

    return lambda name: reason_for(shape_of(name))


_never_data, _seldom_data = _matcher(_NEVER_DATA), _matcher(_SELDOM_DATA)


def is_suspect(name: str) -> bool:
    """Whether the name alone, with the slash before it, can get a file left out."""
    return bool(_never_data(name) or _seldom_data(name))


class Selection:
    """Some files. Each is either kept, with its format, or left out, with the reason."""

    def __init__(self, files: list[File], format: str | None, root: str | None = None) -> None:
        self.names = names_below(common_folder([file.label for file in files]) if root is None else root, files)
        self._format = format
        self._kinds = {file: kind_by_name(file.label) for file in self.names}
        self._named = {file: kind.format if kind else None for file, kind in self._kinds.items()}
        self.kept = {file: self._format_of(file) for file in self.names}
        self.left_out: dict[File, str] = {}
        self.is_code = False

    def leave_out(self, files: Iterable[File], reason: str) -> None:
        for file in list(files):
            del self.kept[file]
            self.left_out[file] = reason

    def sort_out(self, is_folder: bool, preferred: Container[str] = ()) -> None:
        """For the files of a glob or a folder. Of two copies, one whose path is `preferred` stays."""
        if is_folder or not all(_never_data(self.names[file]) for file in self.kept):
            self._leave_out_by(lambda file: _never_data(self.names[file]))
        if is_folder:
            self._leave_out_by(self._unreadable)
        code = [file for file in self.kept if self._kinds[file] is CODE]
        files, size = len(code) / max(1, len(self.kept)), _size(code) / max(1, _size(self.kept))
        self.is_code = len(code) > _MOST_SCRIPTS or (files > 1 / 2 and size > 1 / 20) or min(files, size) > 1 / 4
        if not all(_seldom_data(self.names[file]) for file in self.kept.keys() - code if file.size) or self.is_code:
            self._leave_out_by(lambda file: _seldom_data(self.names[file]))
        if is_folder:
            self._sort_out_archives()
            self._sort_out_unknown()
        if not self.is_code:
            self._sort_out_copies(preferred)

    def _format_of(self, file: File) -> str:
        if (named := self._named[file]) == "archive":
            return named
        return self._format or named or ("text" if self._kinds[file] is CODE else PRESUMED_TEXT)

    def _leave_out_by(self, reason_for: Callable[[File], str | None]) -> None:
        for file in list(self.kept):
            if reason := reason_for(file):
                self.leave_out([file], reason)

    def _unreadable(self, file: File) -> str | None:
        kind = self._kinds[file]
        return kind.name if kind and kind.is_binary and not kind.format else None

    def _sort_out_archives(self) -> None:
        if not (archives := {file for file in self.kept if self._named[file] == "archive"}):
            return
        stems = {stem_of(self.names[file]) for file in self.kept if file not in archives}
        folders = {self.names[file].rpartition("/")[0] for file in self.kept if file not in archives}
        folders |= {folder[:end] for folder in folders for end, mark in enumerate(folder) if mark == "/"}
        is_minor = 10 * _size(self.kept.keys() - archives) >= _size(archives)
        copies = [file for file in archives if is_minor or stem_of(self.names[file]) in stems | folders]
        self.leave_out(copies, "archives, which may be copies of the unpacked data beside them")

    def _sort_out_unknown(self) -> None:
        unknown = [file for file in self.kept if self._named[file] is None]
        tables = [file for file in self.kept if self._named[file] not in (None, PRESUMED_TEXT, "archive")]
        loose_tables = [file for file in tables if self._named[file] in ("json", "csv", "tsv")]
        if not self.is_code:
            self.leave_out([file for file in unknown if self._kinds[file] is CODE], "scripts")
            unknown = [file for file in unknown if file in self.kept]
        if 2 * _size(unknown) <= _size(self.kept) or 2 * len(tables) >= len(self.kept):
            self.is_code = False
            self.leave_out(unknown if self._format is None else (), "of an unknown kind, beside data files")
        elif not self.is_code:
            self.leave_out(loose_tables if self._format is None else (), "tables, beside far more plain text")
        elif self._format is None:
            # JSON, CSV and XML are part of a program's source, and no tables or dumps of documents.
            self.kept |= {file: "text" for file, format in self.kept.items() if format == PRESUMED_TEXT}
            self.kept |= dict.fromkeys(loose_tables, "text")
            if loose_tables:
                warn_once(
                    f"{loose_tables[0].label} lies among source code, so it and its like are trained on as plain "
                    "text. If they are the data, name them in a glob.",
                    topic="tables among code",
                )

    def _sort_out_copies(self, preferred: Container[str]) -> None:
        def rank(file: File) -> tuple[int, ...]:
            is_sidecar = self._named[file] == "json" and file.size < _LARGEST_SIDECAR  # as in WebDataset
            order = _PREFERRED.index(self._named[file] or PRESUMED_TEXT)
            return file.path not in preferred, not file.size, is_sidecar, order, extension(self.names[file])[1]

        for files in namesakes({file: self.names[file] for file in self.kept}):
            best = min(map(rank, files))
            copies = [file for file in files if rank(file) != best]
            self.leave_out(copies, "copies, going by their names, of other files in another format or compression")


def namesakes(names: dict[File, str]) -> list[list[File]]:
    """Groups of files whose paths differ only in the format or the compression."""
    endings, groups = {file: extension(name) for file, name in names.items()}, defaultdict(list)
    stems = {file: stem_of(name).lower() for file, name in names.items()} if len(set(endings.values())) > 1 else {}
    for file, stem in stems.items():
        groups[_FORMAT_IN_FOLDER.sub("", _CODEC.sub("", stem))].append(file)
    return [files for files in groups.values() if len({names[file][len(stems[file]) :].lower() for file in files}) > 1]


def outdated_files(files: list[File]) -> list[File]:
    """The Parquet files that lie in a Delta Lake table's folder, and are no part of its latest version."""
    logs: dict[str, dict[int, File]] = {}
    for file in files:
        if "/_delta_log/" in file.label and (match := _DELTA_LOG.fullmatch(file.label)):
            logs.setdefault(match[1], {}).update({int(match[2]): file} if match[3] == "json" else {})
    outdated = []
    for table, commits in logs.items():
        live = _live_files(table, commits)
        tables = (file for file in files if file.label.startswith(f"{table}/") and file.label.endswith(".parquet"))
        outdated += [file for file in tables if file.label not in live and "/_delta_log/" not in file.label]
    return outdated


def _live_files(table: str, commits: dict[int, File]) -> set[str]:
    live: dict[str, bool] = {}  # whether some of its rows are marked as deleted
    for _, file in sorted(commits.items()):
        try:
            actions = [json.loads(line) for line in file.read(0, file.size).splitlines() if line.strip()]
            for action in sorted(actions, key=lambda action: "add" in action):
                if "remove" in action:
                    live.pop(unquote(action["remove"]["path"]), None)
                elif "add" in action:
                    live[unquote(action["add"]["path"])] = bool(action["add"].get("deletionVector"))
        except (ValueError, LookupError, TypeError):
            live = {}
            break
    if not live or any(live.values()) or sorted(commits) != list(range(len(commits))):
        raise DataError(
            f"{table} is a Delta Lake table, and its log does not tell which of its rows still count: the log is "
            "incomplete, or it marks single rows as deleted. Export the table as plain Parquet. To read every file in "
            "the folder, old versions too, name the folder itself and pass Source(..., exclude=['_delta_log'])."
        )
    return {f"{table}/{path}" for path in live}


def _size(files: Iterable[File]) -> int:
    return sum(abs(file.size) for file in files)
