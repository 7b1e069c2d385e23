"""The event bus: who gets which events."""

import atexit
import inspect
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self, TypeVar, overload

from inferroute._runtime._deadline import Deadline
from inferroute._runtime._exit import flush_at_exit
from inferroute._runtime._process import after_fork, log
from inferroute._values._names import check_count, check_number
from inferroute.errors import ClosedError, ConfigError, InvalidInputError
from inferroute.events._sink import Sink
from inferroute.events._subscription import Subscription, end_all, flush_all
from inferroute.events._types import Event

E = TypeVar("E", bound=Event)

_MAX_CACHED_TYPES = 1024


class Interest:
    """``wanted`` says whether any subscription would get one class of event. Always current."""

    __slots__ = ("wanted",)

    def __init__(self, wanted: bool) -> None:
        self.wanted = wanted


class SinkHealth(NamedTuple):
    """All subscriptions of one sink name. The counts include cancelled ones, so they only rise."""

    depth: int = 0
    lag: float = 0.0
    delivered: int = 0
    dropped: int = 0
    failed: int = 0

    def plus(self, subscription: Subscription) -> "SinkHealth":
        return SinkHealth(
            self.depth + len(subscription._queue),
            max(self.lag, subscription._lag()),
            self.delivered + subscription._delivered,
            self.dropped + subscription._dropped,
            self.failed + subscription._failed,
        )


class EventBus:
    """Hands events to sinks without ever making the publisher wait for one.

    Safe from any thread or event loop. Each subscription has its own bounded queue, and its own
    thread from its first event on. A forked child keeps the subscriptions, with empty queues and
    zero counts. What is queued at exit gets two seconds to be delivered.
    """

    def __init__(self) -> None:
        self._subscriptions: tuple[Subscription, ...] = ()
        self._by_type: dict[type, tuple[Subscription, ...]] = {}
        self._interests: dict[type[Event], Interest] = {}
        self._sources: dict[object, weakref.WeakMethod[Callable[[], object]]] = {}
        self._closed = False
        self._reset()
        after_fork(self._reset)
        _buses[id(self)] = self

    def _reset(self) -> None:
        self._lock = threading.RLock()
        self._cancelling: tuple[Subscription, ...] = ()
        self._cancelled_health: dict[str, SinkHealth] = {}

    def publish(self, event: Event) -> None:
        """Queue an event for each subscription that wants it. This never blocks.

        If a queue is full or the bus is closed, the event is dropped, and that is counted.

        Args:
            event: The event. Sinks read it later on other threads, so do not change what it holds.

        Raises:
            InvalidInputError: It is not an ``Event``.
        """
        try:
            subscriptions = self._by_type[type(event)]
        except KeyError:
            subscriptions = self._subscribers(type(event))
        for subscription in subscriptions:
            waiting = subscription._queue  # Inlined: a method call would add half as much again.
            waiting.append(event)
            if len(waiting) >= subscription._notify_at:
                subscription._trim_and_wake()

    @overload
    def subscribe(
        self, sink: Sink | Callable[[Event], object], *, max_queue: int = ...
    ) -> Subscription: ...
    @overload
    def subscribe(
        self, sink: Sink | Callable[[E], object], event_type: type[E], /, *, max_queue: int = ...
    ) -> Subscription: ...
    @overload
    def subscribe(
        self,
        sink: Sink | Callable[[Any], object],
        first: type[Event],
        second: type[Event],
        /,
        *more: type[Event],
        max_queue: int = ...,
    ) -> Subscription: ...
    def subscribe(
        self,
        sink: Sink | Callable[[Any], object],
        *event_types: type[Event],
        max_queue: int = 65_536,
    ) -> Subscription:
        """Send later events to a sink, which is called on a thread of its own.

        Args:
            sink: A plain function that takes one event, or a ``Sink``, which takes batches. The
                subscription closes a ``Sink`` when it ends.
            *event_types: The classes of event to send, with their subclasses. With none, all are
                sent.
            max_queue: How many events may wait for the sink before new ones are dropped.

        Returns:
            The subscription, which has counts and can be cancelled.

        Raises:
            ConfigError: An argument is not valid.
            ClosedError: The bus is closed.
        """
        _check_sink(sink)
        for kind in event_types:
            if not (isinstance(kind, type) and issubclass(kind, Event)):
                raise ConfigError(
                    f"subscribe to subclasses of Event, such as RequestFinished, not {kind!r:.100}"
                )
        max_queue = check_count("max_queue", max_queue)
        self._drain_sources()
        with self._lock:
            if self._closed:
                raise ClosedError("this event bus is closed; subscribe to a new EventBus()")
            subscription = Subscription(self._cancel, sink, event_types or (Event,), max_queue)
            _subscriptions[id(subscription)] = subscription
            self._replace((*self._subscriptions, subscription))
        return subscription

    def flush(self, timeout: float = 5.0) -> bool:
        """Block until the sinks have handled all that was published so far.

        A sink may call this too, and then waits only for the other sinks.

        Args:
            timeout: The most seconds to wait.

        Returns:
            ``True`` if that finished in time.
        """
        deadline = Deadline(check_number("timeout", timeout, allow_zero=True))
        self._drain_sources()
        return flush_all(self._subscriptions + self._cancelling, deadline)

    def close(self, timeout: float = 5.0) -> bool:
        """Deliver what is queued, close the sinks, and block until that is done.

        Args:
            timeout: The most seconds to wait. What is left by then, or is published later, is
                counted as dropped.

        Returns:
            ``True`` if that finished in time.
        """
        deadline = Deadline(check_number("timeout", timeout, allow_zero=True))
        self._drain_sources()
        with self._lock:
            self._closed = True
        return end_all(self._subscriptions, deadline)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    # For the journal, metrics and tracing

    def _interest(self, kind: type[Event]) -> Interest:
        if (interest := self._interests.get(kind)) is None:
            with self._lock:
                interest = self._interests.setdefault(kind, Interest(bool(self._subscribers(kind))))
        return interest

    def _publish_many(self, events: Sequence[Event]) -> None:
        kinds = set(map(type, events))
        for subscription in self._subscriptions:
            if wanted := {kind for kind in kinds if issubclass(kind, subscription._types)}:
                subscription._queue.extend(
                    events if wanted == kinds else [e for e in events if type(e) in wanted]
                )
                if len(subscription._queue) >= subscription._notify_at:
                    subscription._trim_and_wake()

    def _start_sinks(self) -> None:
        """Try again for each sink that got no thread, since no later event may come to do that."""
        for subscription in self._subscriptions:
            if subscription._queue and not subscription._started:
                subscription._trim_and_wake()

    def _add_source(self, drain: Callable[[], object]) -> None:
        """Hold a bound method weakly, and call it to publish its pending events before a flush."""
        key, forget = object(), self._sources.pop
        self._sources[key] = weakref.WeakMethod(drain, lambda _: forget(key, None))

    def _health(self) -> dict[str, SinkHealth]:
        """The counts of each sink, by the name of its class or function."""
        with self._lock:
            health = dict(self._cancelled_health)
            for each in self._subscriptions + self._cancelling:
                health[each._name] = health.get(each._name, SinkHealth()).plus(each)
        return health

    def _cancel(self, subscription: Subscription, deadline: Deadline) -> bool:
        self._drain_sources()
        with self._lock:
            if first := subscription in self._subscriptions:
                self._cancelling += (subscription,)
                self._replace(tuple(s for s in self._subscriptions if s is not subscription))
        try:
            return end_all([subscription], deadline)
        finally:
            if first:
                with self._lock:
                    self._cancelling = tuple(s for s in self._cancelling if s is not subscription)
                    total = self._cancelled_health.get(subscription._name, SinkHealth()).plus(
                        subscription
                    )
                    self._cancelled_health[subscription._name] = total._replace(depth=0, lag=0.0)

    def _drain_sources(self) -> None:
        for reference in list(self._sources.values()):
            if (drain := reference()) is not None:
                try:
                    drain()
                except Exception:
                    log.exception("could not collect a router's pending events")

    def _replace(self, subscriptions: tuple[Subscription, ...]) -> None:
        # In this order, `_subscribers` can write a stale answer only into a discarded dict.
        self._subscriptions = subscriptions
        self._by_type = {}
        for kind, interest in list(self._interests.items()):
            interest.wanted = bool(self._subscribers(kind))

    def _subscribers(self, kind: type) -> tuple[Subscription, ...]:
        if not issubclass(kind, Event):
            raise InvalidInputError(
                f"publish takes an instance of an Event subclass, not of {kind.__name__}"
            )
        if hasattr(kind, "__dataclass_fields__"):
            raise InvalidInputError(
                f"{kind.__name__} is a dataclass, so it has no timestamp; "
                "decorate an Event subclass with @attrs.frozen instead"
            )
        routes = self._by_type
        if len(routes) >= _MAX_CACHED_TYPES:
            routes.clear()
        found = routes[kind] = tuple(s for s in self._subscriptions if issubclass(kind, s._types))
        return found


def check_bus(events: object) -> None:
    if not isinstance(events, EventBus | None):
        raise ConfigError(f"events must be an EventBus, not a {type(events).__name__}")


def _check_sink(sink: object) -> None:
    if isinstance(sink, type) and issubclass(sink, Event):
        raise ConfigError(f"the sink comes first: subscribe(sink, {sink.__name__})")
    if isinstance(sink, type) and issubclass(sink, Sink):
        raise ConfigError(f"subscribe an instance, such as {sink.__name__}(...), not the class")
    function = sink.write if isinstance(sink, Sink) else sink
    if not callable(function):
        raise ConfigError(
            f"a sink is a Sink or a callable that takes one event, not {type(sink).__name__}"
        )
    for each in (function, type(function).__call__):
        if inspect.isgeneratorfunction(each):
            raise ConfigError("a sink that yields would never run; use a plain function")
        if inspect.iscoroutinefunction(each) or inspect.isasyncgenfunction(each):
            raise ConfigError(
                "a sink runs on a thread of its own, so it cannot be async; to reach an event "
                "loop, subscribe `lambda event: loop.call_soon_threadsafe(queue.put_nowait, event)`"
            )


_buses: weakref.WeakValueDictionary[int, EventBus] = weakref.WeakValueDictionary()
# Kept apart from the buses, since one may still be delivering after its bus has been collected.
_subscriptions: weakref.WeakValueDictionary[int, Subscription] = weakref.WeakValueDictionary()
_default = EventBus()


def default_bus() -> EventBus:
    """The process-wide bus, which routers and ``@traced`` use unless they are given another."""
    return _default


def swap_default_bus(bus: EventBus) -> EventBus:
    """Make ``bus`` the default, and return the one that was. For the pytest plugin."""
    global _default
    previous, _default = _default, bus
    return previous


def _flush_everything(deadline: Deadline) -> None:
    for reference in _buses.valuerefs():
        if (bus := reference()) is not None:
            bus._drain_sources()
    flush_all([each for ref in _subscriptions.valuerefs() if (each := ref())], deadline)


def _report_undelivered() -> None:
    for reference in _subscriptions.valuerefs():
        if (subscription := reference()) is not None:
            subscription._report_undelivered("the process exits")


atexit.register(_report_undelivered)  # Exit hooks run newest first, so this follows the flush.
flush_at_exit(_flush_everything)
