"""One pass over a stream, under generators of its own, with bookmarks from which another process can take it up.

A dataset's `state_dict` is not taken on trust: many leave out a shuffle buffer, or are off by one. So a bookmark has a
hash of the item that must follow, and where that does not come, the stream is read from its start.
"""

import warnings
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from paceline.data.batch import sampled_digest
from paceline.data.randomness import PrivateRandom, global_state, restore_globals, saved_globals
from paceline.data.streams import Stream
from paceline.errors import PacelineWarning
from paceline.tensors import tree

END = object()
"""In place of the item after the last."""
_LARGEST_BOOKMARK = 1 << 18
"""In bytes. One goes with each gradient."""
_KEPT_BOOKMARKS = 256


class _Bookmark(NamedTuple):
    """Leads to the item at `position`, by way of the one before.

    That one is read under the epoch's first seed, as any permutation that `__iter__` draws at its top was.
    """

    position: int
    state: Any
    """The stream's, before the item before."""
    generators: Any
    """The global ones after it, if the stream draws from them as it goes."""
    digest: int


class Reading:
    """A source holds one, and calls `next` with `random` active. `digest` hashes an item."""

    def __init__(
        self, stream: Stream, epoch: int, seed: int, is_bookmarked: bool, digest: Callable[[Any], int] = sampled_digest
    ) -> None:
        self.epoch = epoch
        self.position = 0
        """Of the next item."""
        self.random = PrivateRandom(seed)
        self.has_ended = False
        self._stream = stream
        self._seed = seed
        self._digest = digest
        self._is_bookmarked = is_bookmarked and stream.is_stateful
        self._undo = stream.undoing()
        self._items = stream.read(epoch)
        self._held: tuple[Any, Any] | None = None
        self._before: tuple[Any, Any] = (None, None)
        """The state and the generators for the next item's bookmark."""
        self._first_generators: Any = None
        self._bookmarks: deque[tuple[int, bytes]] = deque(maxlen=_KEPT_BOOKMARKS)

    def next(self) -> Any:
        """The next item, or END."""
        (state, item), self._held = self._held or next(self._items, (None, END)), None
        if item is END:
            self.has_ended = True
            return END
        if self._is_bookmarked:
            self._note(state, item)
        self.position += 1
        return item

    def bookmark(self, position: int) -> bytes:
        """The latest that leads to `position` or before it; empty if there is none."""
        while len(self._bookmarks) > 1 and self._bookmarks[1][0] <= position:
            self._bookmarks.popleft()
        return self._bookmarks[0][1] if self._bookmarks and self._bookmarks[0][0] <= position else b""

    def jump(self, bookmark: bytes, position: int) -> bool:
        """Before the first item: goes on from the bookmark, if that is on the way to `position` and proves true."""
        mark = _Bookmark(*tree.loads(bookmark))
        if mark.position > position or not self._is_bookmarked:
            return False
        self._items = self._stream.read(self.epoch, mark.state)
        with self.random.active(), suppress(Exception):  # An error of the data itself comes again from the start.
            next(self._items)
            self._first_generators = global_state()
            if mark.generators is not None:
                restore_globals(mark.generators)
            self._held = next(self._items)
        if self._held and self._digest(self._held[1]) == mark.digest:
            self.position = mark.position
            self._bookmarks.append((mark.position, bookmark))
            return True
        self.close(undo=True)
        self._items, self.random = self._stream.read(self.epoch), PrivateRandom(self._seed)
        self._held = self._first_generators = None
        self._give_up("it does not go on from its `state_dict` with the examples that followed before")
        return False

    def close(self, undo: bool) -> None:
        """With `undo`, the user's dataset is left where it was before this reading."""
        with self.random.active():
            self._items.close()
            if undo:
                self._undo()

    def _note(self, state: Any, item: Any) -> None:
        if self._before[0] is not None:
            bookmark = tree.dumps((self.position, *self._before, self._digest(item)))
            self._bookmarks.append((self.position, bookmark))
            if len(bookmark) > _LARGEST_BOOKMARK:
                self._bookmarks.pop()
                self._give_up(f"its state has more than {_LARGEST_BOOKMARK >> 10} KiB")
        if isinstance(state, str):
            self._give_up(state)
        generators = global_state()
        self._first_generators = self._first_generators or generators
        self._before = (state, None if generators == self._first_generators else saved_globals())

    def _give_up(self, reason: str) -> None:
        self._is_bookmarked = False
        warnings.warn(
            f"To resume, the stream has to be read again from its start, as {reason}. No example is lost or repeated. "
            "To save that time, let `state_dict` give plain values that say exactly which example comes next.",
            PacelineWarning,
            stacklevel=2,
        )
