"""Old import path."""

from ..order.bookmarks import Bookmark
from .codec import read_bookmarks, write_bookmarks


def write_bookmark(mark: Bookmark) -> str:
    return write_bookmarks([mark])


def read_bookmark(text: str) -> Bookmark:
    return read_bookmarks(text)[0]
