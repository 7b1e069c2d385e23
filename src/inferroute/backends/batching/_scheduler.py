"""Admitting requests and starting batches: a batcher's shared state, under one lock."""

import asyncio
import math
import threading
from collections.abc import Callable, Hashable
from typing import Any

from inferroute.backends._handle import VersionHandle
from inferroute.backends._waiting import Waiter
from inferroute.backends.batching._forecast import Forecast
from inferroute.backends.batching._items import (
    DisplacedError,
    Item,
    fail,
    loop_of,
    priority_of,
    wake,
)
from inferroute.backends.batching._lengths import LengthQueue
from inferroute.backends.batching._padding import Padding
from inferroute.backends.batching._queue import BatchQueue
from inferroute.backends.batching._settings import Batching
from inferroute.errors import BackendError, ClosedError
from inferroute.events._types import BatchFinished

# Once a full batch is waiting, a refusal costs no throughput, while a request that is admitted and
# answered a moment late wastes its place. So the forecast wait is multiplied by a margin that
# follows the forecast's worst recent error: it rises at once, and decays with each measurement.
_LEAST_MARGIN, _MOST_MARGIN = 1.15, 3.0
_MARGIN_DECAY = 0.97


class Slot:
    """One of the ``max_in_flight`` places for a running batch. An empty queue closes it."""

    typical = False
    """The batch took one successful call, so its duration is worth learning from."""
    answering = False
    """The model has finished, and its callers may be back before the slot has moved on."""
    pause: tuple[Any, float] | None = None
    """The waiter to wait on, and until when, while a batch fills."""
    waited_until = -math.inf
    """The end of its last whole pause, which a fake clock may not have reached."""
    interrupt: Callable[[], object] | None = None
    """Cancels an async model's running call, if nobody is waiting for it any more."""
    origin: asyncio.AbstractEventLoop | None = None
    """The loop of the request that opened it."""
    alone = False
    """A caller runs its own item in it, under its own lease."""
    begun = False
    """A thread or task has come for its first batch."""
    closed = False

    def __init__(self, items: list[Item], load: float = 0.0, started: float = 0.0) -> None:
        self.items = items
        self.load = load
        self.started = started


class Scheduler:
    """Opens a slot, with a lease, when there is work and room for one, and passes it to ``start``.

    That must get a thread or task to call ``next(slot)`` until it returns ``None``.
    """

    start: Callable[[Slot], None] | None = None

    def __init__(self, batching: Batching, handle: VersionHandle, max_queue: int) -> None:
        self.batching = batching
        self.handle = handle
        self.batch_events = handle.journal.interest(BatchFinished)
        self._now = handle.clock.monotonic
        self._max_queue = max_queue
        self._max_wait = batching.max_wait
        self._lock = threading.Lock()
        self.queue = BatchQueue(batching) if batching.length is None else LengthQueue(batching)
        self.padding = None if batching.pad is None else Padding(batching, handle.name)
        self._forecast = Forecast()
        self._margin = _LEAST_MARGIN
        self._probe: tuple[Item, float] | None = None  # A queued item, and its forecast wait.
        self._estimate: tuple[object, float, float, bool] | None = None  # The last one, reused.
        self.refused: tuple[tuple[int, Hashable], float, float] | None = None
        """The rows and lane, time and forecast wait of the last request that would have been late,
        until a batch ends or anything leaves the queue."""
        self._slots: list[Slot] = []
        # The one slot that is starting, or waiting for a batch.
        self._collector: Slot | None = None
        self._vacant = True  # There is no collector, and room for one.

    def offer(self, item: Item) -> bool:
        """Queue an item that has no deadline, unless the queue is full."""
        queue = self.queue
        with self._lock:
            if not self._vacant:
                if queue.depth >= self._max_queue:
                    return False
                queue.add(item)
                if self._max_wait:
                    self._set_due(item)
                return True
            self._add(item)
            slot = self._open(item._loop)
        self._launch(slot)
        return True

    def admit(
        self, items: list[Item], deadline: float | None, launch: bool = True
    ) -> tuple[str, float] | None:
        """Queue all of a request's parts; or return why not, and the seconds until that may change.

        Without ``launch``, no slot is opened for it: the caller must call ``claim_queue``.
        """
        with self._lock:
            if not self._vacant and (refusal := self._refusal(deadline, items)) is not None:
                return refusal
            for item in items:
                self._add(item)
            if not (self._vacant and launch):
                return None
            slot = self._open(loop_of(items[0]))
        self._launch(slot)
        return None

    def least_wait(self, rows_and_lane: tuple[int, Hashable], now: float) -> float:
        """For a request like the one last ``refused``, and otherwise 0. This takes no lock."""
        if (refused := self.refused) is None or refused[0] != rows_and_lane:
            return 0.0
        return refused[2] - (now - refused[1]) * self._margin

    def claim_alone(self, item: Item) -> Slot | None:
        """If the model is idle, a slot in which the calling thread runs this item."""
        with self._lock:
            if not self._vacant or self.queue.lanes:
                return None
            rows, cost = item.rows, item.cost
            load = self.queue.load(rows, cost) if cost else rows / self.batching.max_size
            slot = Slot([item], load, item.queued)
            slot.alone = True
            self._slots.append(slot)
            self._vacant, self._estimate = len(self._slots) < self.batching.max_in_flight, None
        return slot

    def claim_queue(self) -> Slot | None:
        """A slot in which the calling thread runs the queue's next batch, if there is room."""
        with self._lock:
            return self._open(None) if self._vacant and self.queue.lanes else None

    def next(self, slot: Slot, waiter: Callable[[], Waiter]) -> list[Item] | None:
        """The slot's next batch; no items if it should wait on ``slot.pause``; ``None`` to end."""
        helper = None
        with self._lock:
            if slot.closed:
                return None
            slot.begun = True
            now = self._end_batch(slot)
            taken = self.queue.take(max(now, slot.waited_until) if self._max_wait else None)
            if taken is not None:
                (slot.items, slot.load), slot.started, slot.pause = taken, now, None
                self._update_vacancy(slot)
                if self._vacant and self.queue.lanes:
                    helper = self._open(slot.origin)
            elif self.queue.lanes and self._collector in (None, slot):
                slot.pause = waiter(), self.queue.next_due()
                self._collector, self._vacant = slot, False
                return []
            else:
                self._close(slot)
        if taken is None:
            self.handle.release(slot)
            return None
        if helper is not None:
            self._launch(helper)
        return taken[0]

    def hand_over(self, slot: Slot) -> None:
        """Close a claimed slot. Whatever queued meanwhile gets a new one, so the caller can go."""
        with self._lock:
            if slot.closed:
                return
            self._end_batch(slot)
            self._close(slot)
            successor = self._open(None) if self._vacant and self.queue.lanes else None
        if not slot.alone:
            self.handle.release(slot)
        if successor is not None:
            self._launch(successor)

    def withdraw(self, items: list[Item]) -> None:
        """A caller has left. Those of its request's parts that have not begun to run never will."""
        if items := [item for item in items if not item.settled]:
            self._remove(items)

    def withdraw_later(self, items: list[Item]) -> None:
        """``withdraw`` for a finalizer. This takes no lock."""
        if items := [item for item in items if not item.settled]:
            for item in items:
                item.settled = True
            self.handle.workers.defer(lambda: self._remove(items))

    def _remove(self, items: list[Item]) -> None:
        with self._lock:
            for item in items:
                item.settled = True
            self.refused = None
            self.queue.remove(items)
            if not self.queue.lanes:
                self._wake_collector()
            for slot in self._slots:
                if (interrupt := slot.interrupt) is not None and any(
                    item in slot.items for item in items
                ):
                    interrupt()

    def recover(self, items: list[Item]) -> None:
        """Withdraw a caller that was interrupted at any point in this class, as by Ctrl-C.

        It may have left a slot half open, half closed, or with no thread. Every slot that has not
        begun is closed, which is safe for any other caller's too, and one new slot replaces them.
        """
        with self._lock:
            for item in items:
                item.settled = True
            self.queue.rebuild()
            for slot in self._slots:
                if slot.alone:  # Its items are cleared just before it closes.
                    slot.closed |= not slot.items or slot.items[0] in items
                else:
                    slot.closed |= not slot.begun
                if (interrupt := slot.interrupt) is not None:
                    interrupt()
            self._slots = [slot for slot in self._slots if not slot.closed]
            if self._collector not in self._slots:
                self._collector = None
            self._update_vacancy(None)
            self._wake_collector()
            successor = self._open(None) if self._vacant and self.queue.lanes else None
            for holder in self.handle.holders():
                if isinstance(holder, Slot) and holder not in self._slots:
                    self.handle.release(holder)
        if successor is not None:
            self._launch(successor)

    def cut_short(self, slot: Slot, error: BaseException) -> None:
        """``recover`` for the runner of a slot. Only the callers of its own batch fail."""
        with self._lock:
            items = [] if slot.closed else slot.items  # Those of a reclaimed one are queued again.
            slot.closed = True
        fail([item for item in items if not item.settled], error)
        wake(items)  # It may have given them their outcomes, and not yet told them.
        self.recover([])

    def reclaim(self, slot: Slot) -> None:
        """Give another slot the work of one whose event loop has stopped serving it."""
        with self._lock:
            if slot.closed:
                return
            stranded = [item for item in slot.items if not item.settled]
            if self.batching.isolate:
                for item in stranded:
                    self._add(item)
                stranded = []
            self._close(slot)
            successor = self._open(None) if self._vacant and self.queue.lanes else None
            if (interrupt := slot.interrupt) is not None:
                interrupt()
        message = f"the event loop that was running a batch for {self.handle.name} stopped"
        fail(stranded, BackendError(message))
        self.handle.release(slot)
        if successor is not None:
            self._launch(successor)

    def abort(self, slot: Slot, error: BaseException) -> None:
        """A slot cannot go on. Fail its items, and any that would have nothing left to run them."""
        with self._lock:
            if slot.closed:
                return
            stranded = list(slot.items)
            self._close(slot)
            while not self._slots and (taken := self.queue.take(None)):
                stranded += taken[0]
        fail([item for item in stranded if not item.settled], error)
        self.handle.release(slot)

    def drain(self) -> None:
        """Never again wait for a batch to fill."""
        with self._lock:
            self._max_wait = 0.0
            self._wake_collector()

    def close(self) -> None:
        """Drop the reference cycle through ``start``, so that the model is freed at once."""
        self.start = None

    def _launch(self, slot: Slot) -> None:
        try:
            if self.start is None:
                raise ClosedError(f"{self.handle.name} is closed")
            self.start(slot)
        except (ClosedError, OSError, RuntimeError) as error:  # Such as no thread to be had.
            self.abort(slot, error)

    # Everything below runs under the lock.

    def _add(self, item: Item) -> None:
        self.queue.add(item)
        if self._max_wait:
            self._set_due(item)

    def _set_due(self, item: Item) -> None:
        wait = self._max_wait
        if item.call is not None and (deadline := item.call.deadline) is not None:
            # Waiting for a batch to fill must not be what makes a request late.
            wait = min(wait, (deadline - item.queued - self._forecast.seconds(1.0)) / 2)
        batch = item.batch
        assert batch is not None
        batch.due = min(batch.due, item.queued + wait)
        pause = None if self._collector is None else self._collector.pause
        if pause is not None and (
            batch.due < pause[1] or self.queue.is_ready(item.lane, item.queued)
        ):
            self._wake_collector()

    def _wake_collector(self) -> None:
        if (slot := self._collector) is not None and slot.pause is not None:
            slot.pause[0].wake()

    def _open(self, origin: asyncio.AbstractEventLoop | None) -> Slot:
        slot = self._collector = Slot([])
        slot.origin = origin
        self.handle.hold(slot)
        self._slots.append(slot)
        self._vacant = False
        return slot

    def _end_batch(self, slot: Slot) -> float:
        now = self._now()
        if slot.typical and slot.load:
            self._forecast.observe(slot.load, now - slot.started)
        if (probe := self._probe) is not None and (probe[0].settled or probe[0] in slot.items):
            wanted = min(_LEAST_MARGIN * (now - probe[0].queued) / probe[1], _MOST_MARGIN)
            self._margin = max(_LEAST_MARGIN, wanted, self._margin * _MARGIN_DECAY)
            self._probe = None
        slot.items, slot.typical, slot.answering = [], False, False
        self._estimate = self.refused = None  # Both counted on this batch's time.
        return now

    def _close(self, slot: Slot) -> None:
        slot.closed = True
        self._slots.remove(slot)
        if not self._slots:  # The next burst may not be like the last.
            self._margin = (self._margin + _LEAST_MARGIN) / 2
            self._probe = None
        self._update_vacancy(slot)

    def _update_vacancy(self, slot: Slot | None) -> None:
        """``slot`` has begun a batch or closed, so it is not the collector any more."""
        self._estimate = self.refused = None
        if self._collector is slot:
            self._collector = None
        self._vacant = self._collector is None and len(self._slots) < self.batching.max_in_flight

    def _refusal(self, deadline: float | None, items: list[Item]) -> tuple[str, float] | None:
        """In a full queue, a request that is admitted takes the place of one of lower priority."""
        queue, displaced = self.queue, None
        if queue.depth >= self._max_queue and (queue.lanes or not self._is_answering()):
            displaced = queue.displaceable(priority_of(items[0].lane))
            if displaced is None:
                return "queue_full", self._forecast.seconds(1.0)
        if deadline is not None and (late := self._lateness(deadline, items)) is not None:
            return late
        if displaced is not None:
            # Woken first, so that `recover` can finish this if it is interrupted.
            fail(displaced, DisplacedError(self._forecast.seconds(1.0)))
            queue.remove(displaced)
        return None

    def _lateness(self, deadline: float, items: list[Item]) -> tuple[str, float] | None:
        queue, first = self.queue, items[0]
        # Under overload most requests are bound for the same batch, and share one forecast.
        place = first.lane, queue.position_of(first), len(queue.lanes)
        estimate = self._estimate
        if estimate is None or estimate[0] != place or len(items) > 1:
            if queue.total_load < 1 and (self._collector is not None or self._is_answering()):
                return None  # The model is idle, and will begin on this request at once.
            estimate = place, *self._estimate_wait(items)
            self._estimate = estimate if len(items) == 1 and place[1] > 1 else None
        _, free, needed, crowded = estimate
        now = first.queued
        if free > now:
            needed += free - now
        late = now + (needed * self._margin if crowded else needed) - deadline
        if needed and late > 0:
            if len(items) == 1:
                self.refused = (first.rows, first.lane), now, deadline + late - now
            return "deadline", late
        if needed and crowded and self._probe is None and not queue.ranked:
            self._probe = items[-1], needed
        return None

    def _is_answering(self) -> bool:
        return any(slot.answering for slot in self._slots)

    def _estimate_wait(self, items: list[Item]) -> tuple[float, float, bool]:
        """When the model comes free, the seconds from then, and whether a full batch is ahead."""
        forecast = self._forecast
        batches, load, own = self.queue.ahead_of(items)
        # Its own batch goes on filling, probably as far as the last one did.
        needed = forecast.seconds(max(own, forecast.last_load))
        if batches:
            needed += batches // self.batching.max_in_flight * forecast.seconds(load / batches)
        free = 0.0
        if self._collector is None and not self._is_answering():
            ends = [slot.started + forecast.seconds(slot.load) for slot in self._slots]
            free = min(ends, default=0.0)  # None runs between an interrupt and `recover`.
        return free, needed, load >= 1
