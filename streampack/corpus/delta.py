"""Delta Lake tables, whose folders keep the files of earlier versions too."""

import json
import os
import re
from urllib.parse import unquote

from ..errors import DataError
from ..storage.base import File
from ..storage.disk import Disk
from .expand_paths import Found

_LOG = re.compile(r"(.*)/_delta_log/(\d{20})\.(json|checkpoint.*)")


def outdated_files(files: list[File]) -> list[File]:
    """The Parquet files that lie in a table's folder, and are no part of its latest version."""
    logs: dict[str, dict[int, File]] = {}
    for file in files:
        if "/_delta_log/" in file.label and (match := _LOG.fullmatch(file.label)):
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


def log_beside(found: Found, folder: str) -> list[File]:
    """A glob such as table/*.parquet does not find the table's log by itself."""
    if found.is_folder or not os.path.isdir(f"{folder}/_delta_log"):
        return []
    return Disk(f"{folder}/_delta_log").find()[1]
