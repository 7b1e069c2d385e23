"""A queue that puts requests of like length together, so that batches need little padding."""

import itertools
from collections import deque
from collections.abc import Hashable

from inferroute.backends.batching._items import Item, QueuedBatch, RankedLane
from inferroute.backends.batching._queue import BatchQueue

# Lengths are alike if they differ by this share of the longer, or by this little.
_SPREAD, _SLACK = 0.125, 8.0
_SEARCHED = 64  # The newest batches of a lane, among which an item looks for a place.


class LengthQueue(BatchQueue):
    """An item joins the waiting batch that it pads least, or else begins a new one.

    Batches leave in the order in which they began, so an odd length waits no longer than others.
    """

    def add(self, item: Item) -> None:
        try:
            self._place(item)
        except BaseException:
            self.rebuild()
            raise

    def _place(self, item: Item) -> None:
        lane = self.lanes.get(item.lane, ())
        newest = itertools.islice(reversed(lane), _SEARCHED)
        fitting = [batch for batch in newest if self._fits(batch, item)]
        if fitting:  # Of equals, the oldest.
            batch = min(reversed(fitting), key=lambda each: _padding(each, item))
        else:
            self.ranked |= type(item.lane) is RankedLane
            batch = QueuedBatch()
            batch.shortest, batch.longest, batch.row_cost = item.length, item.length, 0.0
            self.lanes.setdefault(item.lane, deque()).append(batch)
        batch.shortest = min(batch.shortest, item.length)
        batch.longest = max(batch.longest, item.length)
        batch.row_cost = max(batch.row_cost, _row_cost(item))
        batch.append(item)
        self._rows += item.rows
        self._cost += item.cost
        self.depth += item.counts

    def _fits(self, batch: QueuedBatch, item: Item) -> bool:
        rows = batch.rows + item.rows
        if rows > self._max_size or rows * max(batch.row_cost, _row_cost(item)) > self._max_cost:
            return False
        longest = max(batch.longest, item.length)
        return longest - min(batch.shortest, item.length) <= max(_SLACK, _SPREAD * longest)

    def is_ready(self, key: Hashable, now: float) -> bool:
        """Whether any of a lane's batches can grow no more, or has waited long enough."""
        return any(
            batch.due <= now
            or not 0 < batch.rows < self._max_size
            or (batch.rows + 1) * batch.row_cost > self._max_cost
            for batch in self.lanes[key]
        )

    def next_due(self) -> float:
        return min(batch.due for lane in self.lanes.values() for batch in lane)

    def _top_up(self, batch: QueuedBatch, lane: deque[QueuedBatch]) -> None:
        """The next batch has other lengths."""


def _row_cost(item: Item) -> float:
    return item.cost / item.rows if item.rows else 0.0


def _padding(batch: QueuedBatch, item: Item) -> float:
    """How much the item would add to the batch."""
    if item.length > batch.longest:
        return (item.length - batch.longest) * batch.rows
    return (batch.longest - item.length) * item.rows
