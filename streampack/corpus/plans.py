"""How a list of files is cut into segments."""

from typing import NamedTuple


class FilePlan(NamedTuple):
    """All that decides the segments. A run keeps it in its state, so it holds even after a file has gone."""

    names: list[str]  # as seen from the source's folder
    sizes: list[int]
    formats: list[str]
    step: int  # the bytes in a range
    surveyed: dict[int, list[int]]  # by part: the segments' weights, where a look into the file decided them
