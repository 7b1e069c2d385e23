"""The waiting items, packed into batches as they arrive. The caller holds the lock."""

import math
from collections import OrderedDict, deque
from collections.abc import Hashable, Iterator

from inferroute.backends._priority import Turns
from inferroute.backends.batching._items import Item, QueuedBatch, RankedLane, priority_of
from inferroute.backends.batching._settings import Batching


class BatchQueue:
    """Items that can merge form a lane. Lanes of one priority are served round robin.

    A change that is interrupted, as by Ctrl-C, leaves it whole, and loses no item that is awaited.
    """

    def __init__(self, batching: Batching) -> None:
        self.lanes: OrderedDict[Hashable, deque[QueuedBatch]] = OrderedDict()
        self.depth = 0
        self.ranked = False
        """Whether a priority has been seen since the queue was last empty."""
        self._turns = Turns()
        self._rows = 0
        self._cost = 0.0
        self._max_size = batching.max_size
        self._max_cost = batching.max_cost or math.inf

    def load(self, rows: int, cost: float) -> float:
        """A size in batches: 1.0 is one full batch."""
        return max(rows / self._max_size, cost / self._max_cost)

    @property
    def total_load(self) -> float:
        return self.load(self._rows, self._cost)

    def add(self, item: Item) -> None:
        rows = item.rows
        try:
            batch = self.lanes[item.lane][-1]
        except KeyError:
            if type(item.lane) is RankedLane:
                self.ranked = True
            self.lanes[item.lane] = deque([batch := QueuedBatch()])
        else:
            if batch.rows + rows > self._max_size or batch.cost + item.cost > self._max_cost:
                self.lanes[item.lane] += (batch := QueuedBatch(),)
        # The only call from here on is the last step, so Ctrl-C finds this done or not begun.
        item.batch = batch
        batch.rows += rows
        self._rows += rows
        if item.counts:
            self.depth += 1
        else:
            batch.uncounted += 1
        if item.cost:
            batch.cost += item.cost
            self._cost += item.cost
        batch.items.append(item)

    def rebuild(self, *put_back: QueuedBatch) -> None:
        """After an interrupted change: count afresh the items whose callers still wait."""
        batches = [*put_back, *(batch for lane in self.lanes.values() for batch in lane)]
        self.lanes.clear()
        self.depth, self._rows, self._cost = 0, 0, 0.0
        for old in batches:
            items, old.items = old.items, []
            for item in items:
                if not item.settled and item.batch is old:  # One that was moving is in two.
                    self.add(item)
                    assert item.batch is not None
                    item.batch.due = min(item.batch.due, old.due)

    def remove(self, items: list[Item]) -> None:
        """Take out those of one request's parts that are still waiting. They must be settled."""
        try:
            self._remove(items)
        except BaseException:
            self.rebuild()
            raise

    def _remove(self, items: list[Item]) -> None:
        key, emptied = items[0].lane, []
        rows, cost, requests = 0, 0.0, 0
        for item in items:
            if (batch := item.batch) is not None and item in batch.items:
                batch.discard(item)
                rows, cost, requests = rows + item.rows, cost + item.cost, requests + item.counts
                if not batch.items:
                    emptied.append(batch)
        if len(emptied) == 1:
            self.lanes[key].remove(emptied[0])
        elif emptied:  # In one pass: a huge request has thousands of parts.
            self.lanes[key] = deque([batch for batch in self.lanes[key] if batch.items])
        if rows or requests:
            self._shrink(key, rows, cost, requests)

    def is_ready(self, key: Hashable, now: float) -> bool:
        """Whether a lane's first batch can grow no more, or has waited long enough."""
        lane = self.lanes[key]
        first = lane[0]
        return first.due <= now or len(lane) > 1 or not 0 < self.load(first.rows, first.cost) < 1

    def next_due(self) -> float:
        return min(lane[0].due for lane in self.lanes.values())

    def take(self, now: float | None) -> tuple[list[Item], float] | None:
        """The next batch and its load: one that is ready at ``now``, or else any."""
        for key in self.lanes:
            if now is None or self.is_ready(key, now):
                break
        else:
            return None
        if self.ranked:
            key = self._by_priority()
        lane = self.lanes[key]
        batch = lane[0]
        try:
            lane.popleft()
            if lane:
                self._top_up(batch, lane)
                self.lanes.move_to_end(key)
            self._shrink(key, batch.rows, batch.cost, len(batch.items) - batch.uncounted)
            load = self.load(batch.rows, batch.cost)
        except BaseException:
            self.rebuild(batch)
            raise
        items, batch.items = batch.items, []
        return items, load

    def _by_priority(self) -> Hashable:
        """The lane to serve. It need not be ready: work that is ready must not overtake it."""
        lanes = self.lanes
        top = max(lanes, key=priority_of)
        lower = [key for key in lanes if priority_of(key) < priority_of(top)]
        due = self._turns.oldest_is_due
        self._turns.note(served_oldest=due or not lower)
        return min(lower, key=lambda key: lanes[key][0].items[0].queued) if lower and due else top

    def displaceable(self, priority: int) -> list[Item] | None:
        """The parts of the newest request of the lowest priority, if that is below this one."""
        if not (self.ranked or priority > 0):
            return None
        lower = [key for key in self.lanes if priority_of(key) < priority]
        lower.sort(key=lambda key: (priority_of(key), -self.lanes[key][-1].items[-1].queued))
        for key in lower:
            for item in self._newest_first(key):
                if item.counts and (item.call is None or item.call.parts == 1):
                    return [item]
                if item.counts and item.call is not None:
                    parts = [each for each in self._newest_first(key) if each.call is item.call]
                    if len(parts) == item.call.parts:  # One that has begun to run is not refused.
                        return parts
        return None

    def _newest_first(self, key: Hashable) -> Iterator[Item]:
        return (item for batch in reversed(self.lanes[key]) for item in reversed(batch.items))

    def _top_up(self, batch: QueuedBatch, lane: deque[QueuedBatch]) -> None:
        """Fill the places of callers that have left."""
        while lane:
            item = lane[0].items[0]
            if batch.rows + item.rows > self._max_size or batch.cost + item.cost > self._max_cost:
                return
            batch.append(item)
            lane[0].discard(item)
            if not lane[0].items:
                lane.popleft()

    def _shrink(self, key: Hashable, rows: int, cost: float, requests: int) -> None:
        self._rows -= rows
        self._cost -= cost
        self.depth -= requests
        if not self.lanes[key]:
            del self.lanes[key]
            if not self.lanes:
                self._cost = 0.0  # Forget rounding errors.
                if self.ranked:
                    self.ranked = False
                    self._turns.note(served_oldest=True)

    def position_of(self, item: Item) -> int:
        """Which of its lane's batches an item would join, counting from 1."""
        if (lane := self.lanes.get(item.lane)) is None:
            return 1
        last = lane[-1]
        full = last.rows + item.rows > self._max_size or last.cost + item.cost > self._max_cost
        return len(lane) + full

    def ahead_of(self, items: list[Item]) -> tuple[int, float, float]:
        """If a request joined now: the batches before its last, their load, and that one's load."""
        lane = self.lanes.get(items[0].lane)
        turns, own, total = (0, 1.0, self.total_load)
        others, higher = len(self.lanes) - (lane is not None), 0
        if (priority := priority_of(items[0].lane)) or self.ranked:
            for key, each in self.lanes.items():
                if (rank := priority_of(key)) < priority:
                    total -= sum(self.load(batch.rows, batch.cost) for batch in each)
                others -= rank != priority
                higher += len(each) * (rank > priority)
        if lane is not None:
            turns, own = len(lane), self.load(lane[-1].rows, lane[-1].cost)
        for item in items:
            load = min(1.0, self.load(item.rows, item.cost))
            total += load
            turns, own = (turns, own + load) if own + load < 1 + 1e-9 else (turns + 1, load)
        ahead, batches = max(0.0, total - own), max(0, turns - 1) + higher
        # Every other lane of its priority gets at most one batch for each turn of this one.
        if others:
            batches += min(max(others, math.ceil(ahead - batches - 1e-9)), others * turns)
        return batches, min(ahead, batches), own
