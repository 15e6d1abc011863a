"""Taking blocks from a lane while its next window is being built."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future

from .._util.arrays import Array
from .._util.threads import wait_for
from ..blocks.rendering import Blocks, render
from ..blocks.spec import StreamSpec
from ..blocks.windows import Window
from ..corpus.resources import Resources


class Lane:
    """Holds one lane's current window, renders blocks from it, and moves on to the next when it is used up."""

    def __init__(
        self,
        windows: Iterator[Window],
        resources: Resources,
        spec: StreamSpec,
        key: int,
        built: Callable[[Window], None],
        entered: Callable[[Window], None],
    ) -> None:
        """`built` is called on the thread that builds the windows."""
        self._windows, self._resources = windows, resources
        self.coming: Future[Window] | None = None
        self._spec, self._key, self._built, self._entered = spec, key, built, entered
        self._window: Window | None = None
        self.known_blocks = 0
        self.is_known_in_full = False

    def prefetch(self) -> None:
        """Begin to build the next window, unless that has begun."""
        self.coming = self.coming or self._resources.builder.submit(_build, self._windows, self._built)

    def has(self, block: int) -> bool:
        """Whether the lane is that long. It moves on to the block's window, and cannot go back."""
        while block >= self.known_blocks and not self.is_known_in_full:
            self._window = None
            self._window = window = self._next_window()
            self.coming, self.known_blocks, self.is_known_in_full = None, window.end, window.is_last
            self._entered(window)
        return block < self.known_blocks

    def _next_window(self) -> Window:
        self.prefetch()
        assert self.coming is not None
        return wait_for(self.coming, self._resources.pools, "no batch")

    def take(self, numbers: Array, renders: bool = True) -> Blocks | None:
        """The first of these blocks and those that are in its window, or None past the end. The numbers must rise."""
        if not self.has(int(numbers[0])):
            return None
        window = self._window
        assert window is not None and numbers[0] >= window.bookmark.first_block, "a lane cannot go back"
        numbers = numbers[numbers < window.end]
        if not renders:
            return Blocks({}, numbers)
        return render(self._spec, window.plan, window.order[numbers - window.bookmark.first_block], self._key, numbers)


def _build(windows: Iterator[Window], built: Callable[[Window], None]) -> Window:
    built(window := next(windows))
    return window
