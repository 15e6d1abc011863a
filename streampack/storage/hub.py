"""Files on the Hugging Face Hub, found with few requests. Nothing here touches the Hub's cache on disk."""

import glob
import os
import re
import threading
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

from .._util.threads import report
from ..errors import DataError, warn_once
from .base import File, Origin
from .globs import Glob, split_glob, to_all_depths
from .retries import Retries
from .sharing import is_shared, once_a_job
from .web import Web

_PATH = re.compile(
    r"hf://(?:(datasets|spaces|models)/)?([^/@]+/[^/@]+)(?:@(refs/convert/[\w.-]+|refs/pr/\d+|[^/]+))?(.*)"
)
_COMMIT = re.compile("[0-9a-f]{40}")
_MOST_FOLDERS = 16  # that are listed one by one; for more, the folder above them is listed
_MANY_PAGES = 5
_HASH_DIGITS = 16

Entries = dict[
    str, tuple[int, str] | None
]  # a file's size and the hash of its content, by its path. A folder has None.


class Repository(NamedTuple):
    """A repository, at a revision if one is named."""

    kind: str
    name: str
    revision: str | None


class HubApi:
    """The look-ups for one source. Each is made once, and by one rank if the ranks can share it."""

    def __init__(self, options: Mapping[str, Any], retry_seconds: float, patterns: Sequence[str] = ()) -> None:
        from huggingface_hub import constants

        self.endpoint = str(options.get("endpoint") or constants.ENDPOINT).rstrip("/")
        self._token, self._retry_seconds = options.get("token"), retry_seconds
        self._known: dict[str, Any] = {}
        self._lock = threading.Lock()
        folders = defaultdict(set)
        for match in filter(None, map(_PATH.fullmatch, patterns)):
            folders[match[2]].add(split_glob(match[4])[0] + "/")
        self._wide = {
            name: os.path.commonprefix(list(found)).rpartition("/")[0]  # noqa: RUF071
            for name, found in folders.items()
            if len(found) > _MOST_FOLDERS
        }

    def describe(self, kind: str, name: str, revision: str | None) -> dict[str, Any]:
        """A repository's full name as `id`, its commit as `sha`, and its card as `cardData`."""
        url = f"{self.endpoint}/api/{kind}/{name}" + (f"/revision/{quote(revision, safe='')}" if revision else "")

        def ask() -> dict[str, Any]:
            found, _ = self._get(f"{url}?expand=sha&expand=cardData", f"the Hub's repository {name}")
            card = {"configs": (found.get("cardData") or {}).get("configs")}
            return {"id": found.get("id", name), "sha": found["sha"], "cardData": card}

        return dict(self._once(url, ask))

    def entries(self, repository: Repository, folder: str, is_deep: bool) -> Entries:
        """Each path has a slash before it. There may be more than was asked for."""
        if repository.name in self._wide:
            folder, is_deep = self._wide[repository.name], True
        url = f"{self.endpoint}/api/{repository.kind}/{repository.name}/tree/{repository.revision}"
        url += f"/{quote(folder[1:], safe='')}" * bool(folder) + f"?recursive={is_deep}"
        entries: Entries = self._once(
            url, partial(self._list, url, f"hf://{repository.kind}/{repository.name}{folder}")
        )
        return entries

    def _list(self, url: str | None, label: str) -> Entries:
        entries, pages = Entries(), 0
        while url:
            report(f"listing {label}")
            (page, url), pages = self._get(url, label), pages + 1
            for entry in page:
                is_file, content = entry["type"] == "file", entry.get("oid", "")[:_HASH_DIGITS]
                entries[f"/{entry['path']}"] = (entry["size"], content) if is_file else None
            if (
                pages == _MANY_PAGES
                and not is_shared()
                and int(os.environ.get("WORLD_SIZE") or os.environ.get("SLURM_NTASKS") or 1) > 1
            ):
                warn_once(
                    f"every rank is listing {label} by itself, which can use up the Hub's rate limit and delay the "
                    "start. Call init_process_group before you make the dataset, and one rank lists it for all."
                )
        return entries

    def _once(self, key: str, compute: Any) -> Any:
        with self._lock:
            if key not in self._known:
                try:
                    self._known[key] = once_a_job(key, compute)
                except DataError as error:  # or each of many paths would wait for the same failure
                    self._known[key] = error
        if isinstance(found := self._known[key], DataError):
            raise DataError(str(found))
        return found

    def _get(self, url: str, label: str) -> tuple[Any, str | None]:
        """The answer, and the URL of its next page."""
        from huggingface_hub import get_session

        def get() -> tuple[Any, str | None]:
            response = get_session().get(url, headers=_headers(self._token), timeout=min(30.0, self._retry_seconds / 3))
            response.raise_for_status()
            try:
                return response.json(), response.links.get("next", {}).get("url")
            except ValueError as error:
                raise ConnectionError("the answer is no whole JSON") from error

        return Retries(label, self._retry_seconds).attempt(get)


class Hub(Web):
    """The files under one hf:// path, at one commit. They are read by their URLs, and called by their hf:// names."""

    is_pinned = sends_token = True

    def __init__(self, url: str, options: Mapping[str, Any], retry_seconds: float, api: HubApi) -> None:
        if not (match := _PATH.fullmatch(url)):
            raise DataError(f"{url} names no repository. Write it as hf://datasets/owner/name/path.")
        super().__init__(api.endpoint, {}, retry_seconds)
        revision = unquote(match[3]) if match[3] else options.get("revision")
        self._repository, self._path = Repository(match[1] or "models", match[2], revision), match[4]
        self._name, self._given_token = url[: match.start(4)], options.get("token")
        self._api: HubApi | None = api
        self._resolve = ""  # the start of its files' URLs

    def label(self, path: str) -> str:
        return self._name + unquote(path.removeprefix(self._resolve))

    def is_matched_itself(self, file: File) -> bool:
        return super().is_matched_itself(file._replace(path=unquote(file.path.removeprefix(self._resolve))))

    def find(self) -> tuple[Origin, list[File]]:
        api, self._api = self._api, None  # it holds whole listings
        assert api is not None
        kind, name, revision = self._repository
        commit = revision if revision and _COMMIT.fullmatch(revision) else api.describe(kind, name, revision)["sha"]
        self._resolve = f"{api.endpoint}/{f'{kind}/' * (kind != 'models')}{name}/resolve/{commit}"
        origin, found = self._matches(partial(api.entries, Repository(kind, name, commit)))
        return origin, [
            File(self, self._resolve + quote(path), *entry) for path, entry in sorted(found.items()) if entry
        ]

    def _matches(self, entries: Any) -> tuple[Origin, Entries]:
        path = self._path.rstrip("/")
        is_folder = not glob.has_magic(path) and (not path or self._path.endswith("/"))
        if "*" not in path and not is_folder:
            if (beside := entries(split_glob(path)[0], False)).get(path):
                return "file", {path: beside[path]}
            is_folder = path in beside
        root, rest = (path, "**") if is_folder else split_glob(path)
        self._glob, pattern = None if is_folder else (root, Glob(rest)), Glob(to_all_depths(rest))
        found = entries(root, len(pattern.parts) > 1).items()
        matches = {
            name: entry for name, entry in found if name.startswith(f"{root}/") and pattern.matches(name[len(root) :])
        }
        return "folder" if is_folder else "glob", matches

    def _token(self) -> dict[str, str]:
        return _headers(self._given_token)


def _headers(token: Any) -> dict[str, str]:
    """Made for each request, because the token that is stored may be replaced during a job."""
    from huggingface_hub.utils import get_token_to_send  # type: ignore[attr-defined]

    # Not the library's own headers: making those can send a request from each process.
    return {"User-Agent": "streampack"} | (
        {"Authorization": f"Bearer {found}"} if (found := get_token_to_send(token)) else {}
    )
