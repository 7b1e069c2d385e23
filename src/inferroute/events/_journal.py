"""Turning the hot path's records into typed events and metrics, off the caller's path."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from inferroute._runtime._clock import Clock
from inferroute._runtime._deadline import Deadline
from inferroute._runtime._process import after_fork, log
from inferroute.events._bus import EventBus, Interest
from inferroute.events._records import Record, Route, serials
from inferroute.events._request_events import EVENT, STARTED, request_events
from inferroute.events._stats import Counters
from inferroute.events._types import (
    Event,
    RequestFinished,
    RequestStarted,
    RequestTimedOut,
    RoutingChanged,
)

# The fields of all records lie end to end in one list. A tuple that was kept for each request
# would set the garbage collector going, on the caller's thread.
_FIELDS = 5
_ERROR = 3
_CHUNK = 2048 * _FIELDS
HIGH_WATER = 131_072 * _FIELDS
"""Beyond this length, callers help to drain the journal, so it is bounded and loses nothing."""
_METRICS_SECONDS = 0.5

Observer = Callable[[Iterable[Record], Sequence[Event]], object]


class Journal:
    """One router's counts and pending records, which the router's background thread drains."""

    def __init__(self, router: str, clock: Clock, bus: EventBus) -> None:
        self.router = router
        self.clock = clock
        self.bus = bus
        self.entries: list[Any] = []
        self.starts = bus._interest(RequestStarted)
        self.changes = bus._interest(RoutingChanged)
        self.finishes = bus._interest(RequestFinished)
        self.timeouts = bus._interest(RequestTimedOut)
        self.observed = False
        self._observer: Observer | None = None
        self._reset()
        after_fork(self._reset)
        bus._add_source(self.drain)

    def _reset(self) -> None:
        self.entries.clear()
        self.serials = serials()
        self.counters = Counters()
        self._lock = threading.RLock()
        self._draining = False
        self._next_drain = Deadline(0.0)

    def publish(self, event: Event) -> None:
        """Queue an event behind the requests that came before it."""
        self.entries.extend((None, 0.0, 0.0, EVENT, event))
        if len(self.entries) > HIGH_WATER:
            self.relieve()

    def interest(self, kind: type[Event]) -> Interest:
        """Whether a sink wants such events. While ``observed``, metrics want them too."""
        return self.bus._interest(kind)

    def emit(self, event_type: Callable[..., Event], /, **fields: Any) -> None:
        """Build and publish one of this router's events."""
        self.publish(event_type(router=self.router, timestamp=self.clock.time(), **fields))

    def observe(self, observer: Observer) -> None:
        """Pass every record and published event to ``observer`` once, even if sinks drop it.

        The observer sets ``observed`` for as long as it needs a record of every request.
        """
        self._observer = observer

    def record(
        self, route: Route, start: float, duration: float, error: str | None, serial: int | str
    ) -> None:
        """Count a finished request, and append its record if a sink or a metric may need it."""
        tally = route._tally
        bucket = tally.recent
        if bucket.low <= duration < bucket.high:
            bucket.count += 1
        else:
            tally.add(duration)
        if error is not None:
            tally.errors += 1
        if self.observed or self.finishes.wanted or error is not None:
            self.entries.extend((route, start, duration, error, serial))
            if len(self.entries) > HIGH_WATER:
                self.relieve()

    def record_start(self, route: Route, start: float, serial: int | str) -> None:
        self.entries.extend((route, start, 0.0, STARTED, serial))
        if len(self.entries) > HIGH_WATER:
            self.relieve()

    def tick(self) -> None:
        """Drain, unless a few records can wait for more, as each drain holds the callers up. They
        can if only metrics want them, which drain the journal as they are read."""
        self.bus._start_sinks()
        for_metrics = self.observed and not self.bus._subscriptions
        if not for_metrics or len(self.entries) >= _CHUNK or self._next_drain.passed:
            self._next_drain = Deadline(_METRICS_SECONDS)
            self.drain()

    def drain(self) -> None:
        """Process all that was appended before this call."""
        for _ in range(len(self.entries) // _CHUNK + 1):
            with self._lock:
                self._drain_chunk()

    def relieve(self) -> None:
        """Get below the high-water mark, holding the caller up for about one chunk at most."""
        while len(self.entries) > HIGH_WATER:
            try:  # Around the acquire too, since Ctrl-C can come just after it.
                if self._lock.acquire(timeout=0.001):
                    self._drain_chunk()
                    return
            finally:
                try:  # noqa: SIM105 - suppress() makes calls, at which Ctrl-C could skip the release
                    self._lock.release()
                except RuntimeError:
                    pass  # Another thread has it.

    def _drain_chunk(self) -> None:
        # The lock is re-entrant, since an observer or a log handler may ask for stats.
        if self._draining or not self.entries:
            return
        self._draining = True
        try:
            chunk = self.entries[:_CHUNK]
            del self.entries[: len(chunk)]
            has_events = not {STARTED, EVENT}.isdisjoint(chunk[_ERROR::_FIELDS])
            if self._observer is not None:
                self._notify(self._observer, chunk, has_events)
            if (finishes := self.finishes.wanted) or has_events:
                to_unix = self.clock.time() - self.clock.monotonic()
                events = request_events(_rows(chunk), self.router, to_unix, finishes=finishes)
                self.bus._publish_many(events)
        finally:
            self._draining = False

    def _notify(self, observer: Observer, chunk: list[Any], has_events: bool) -> None:
        records, events = _rows(chunk), []
        if has_events:
            records = (
                row for row in records if row[_ERROR] is not STARTED and row[_ERROR] is not EVENT
            )
            events = [event for _, _, _, error, event in _rows(chunk) if error is EVENT]
        try:
            observer(records, events)
        except Exception:
            log.exception("the metrics of router %r missed some requests", self.router)


def _rows(chunk: list[Any]) -> Iterator[Any]:
    return zip(*[iter(chunk)] * _FIELDS, strict=True)
