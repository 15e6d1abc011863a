"""Files on the Hugging Face Hub. Nothing here touches the Hub's cache on disk."""

from .base import File, Origin
from .remote import Remote
from .web import Web


class _HubFiles(Web):
    """Reads the Hub's files by their URLs, and calls them by their hf:// names."""

    def __init__(self, names: dict[str, str], headers: dict[str, str], retry_seconds: float) -> None:
        super().__init__(next(iter(names)), {"headers": headers}, retry_seconds)
        self._names = names

    def label(self, path: str) -> str:
        return self._names[path]


class Hub(Remote):
    """Lists hf:// paths through the Hub's file system, then reads them as plain URLs, with our retries."""

    def find(self) -> tuple[Origin, list[File]]:
        from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

        origin, files = super().find()
        if not files:
            return origin, []
        filesystem, _ = self._open()
        names = {filesystem.url(file.path): file.label for file in files}
        web = _HubFiles(names, build_hf_headers(token=self._options.get("token")), self._retry_seconds)
        return origin, [File(web, url, file.size) for url, file in zip(names, files, strict=True)]
