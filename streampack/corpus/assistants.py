"""Running a source's Python code on several processes: its `text=` function, and a processor that takes whole rows.

A lane's next window depends on the one before, so windows cannot be shared out. Batches of rows can. Each open segment
has its next batch in the making, while the lane takes rows from the others.
"""

import queue
import sys
import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any

from .._util.processes import Helper
from .._util.threads import Pool, settle
from ..formats.fields import Deferred, deferring, text_of
from ..formats.options import Text
from ..formats.reader import RawRows, Stretch
from ..formats.rows import Convert
from ..formats.texts import Limits, Texts, texts_of
from .corpus import Corpus

Decoded = tuple[Texts, Stretch | None]


class Assistants:
    """Further helper processes of the one that builds the windows.

    That one runs batches too, but only while it would otherwise wait. If it took an equal share, it would be too slow
    in handing out the others.
    """

    def __init__(self, count: int) -> None:
        self._free: queue.SimpleQueue[Helper] = queue.SimpleQueue()
        for helper in [Helper() for _ in range(count)] * 2:  # its next batch travels while it works on one
            self._free.put(helper)
        self._pool, self._sharing = Pool(2 * count), threading.Lock()
        self._waiting: OrderedDict[Future[Decoded], partial[Decoded]] = OrderedDict()  # that nobody has begun
        self._up_to_date: set[Helper] = set()
        sys.setswitchinterval(0.0001)  # or an assistant would idle while this process runs a batch of its own

    def begin(self) -> None:
        """A new loop has new copies of the functions."""
        self._up_to_date = set()
        self._waiting.clear()

    def ahead(self, batches: Iterator[RawRows], corpus: Corpus, convert: Convert | None, key: int) -> Iterator[Decoded]:
        """The texts of each batch. Work on them begins at once, unless that would wait for the network."""
        coming: deque[Future[Decoded]] = deque()

        def top_up() -> None:
            most = self._pool.size + 2
            while not coming or max(len(coming), len(self._waiting)) < most:
                try:
                    if (batch := next(batches, None)) is None:
                        return
                    rows = deferred(batch)
                except Exception as error:  # it is raised in its place, after the rows before it
                    coming.append(Future())
                    return coming[-1].set_exception(error)
                coming.append(future := Future[Decoded]())
                self._waiting[future] = partial(decoded, rows, corpus.options.text, corpus.limits, convert, key)
                self._pool.submit(self._run_oldest, self._elsewhere)

        def results() -> Iterator[Decoded]:
            top_up()
            while coming:
                future = coming.popleft()
                top_up()
                yield self._result(future)

        if not corpus.remote:
            top_up()
        return results()

    def _result(self, future: Future[Decoded]) -> Decoded:
        if work := self._waiting.pop(future, None):
            return work()
        while not future.done() and self._waiting:
            self._run_oldest(lambda work: work())
        return future.result()

    def _run_oldest(self, run: Callable[[partial[Decoded]], Decoded]) -> None:
        with suppress(KeyError):  # another thread has taken the last
            future, work = self._waiting.popitem(last=False)
            settle(future, run, (work,))

    def _elsewhere(self, work: partial[Decoded]) -> Decoded:
        helper = self._free.get()
        try:
            with self._sharing:
                if helper not in self._up_to_date:
                    helper.forget()
                    self._up_to_date.add(helper)
                functions = [function for function in work.args if callable(function)]
                helper.share(str(list(map(id, functions))), *functions)
            return helper.call(work)
        finally:
            self._free.put(helper)


def deferred(batch: RawRows) -> RawRows:
    """The same rows, parsed, in a form on which any process can run the user's functions."""
    with deferring():
        return RawRows(batch.decode(batch.items), list, batch.places, 0, batch.ordinals, batch.stretch)


def decoded(rows: RawRows, text: Text, limits: Limits, convert: Convert | None, key: int) -> Decoded:
    values: list[Any] = rows.items
    rows.items = [text_of(one.row, text, one.is_from_table) if type(one) is Deferred else one for one in values]
    return texts_of(rows, limits, convert, key), rows.stretch
