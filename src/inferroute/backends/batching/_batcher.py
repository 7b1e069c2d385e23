"""The stage that callers wait in while their requests are batched."""

import asyncio
import types
from collections.abc import Generator, Hashable, Mapping
from threading import get_ident
from typing import Any

from inferroute.backends._call import Call, Running, call_of
from inferroute.backends._callables import Model
from inferroute.backends._handle import VersionHandle
from inferroute.backends._waiting import ThreadWaiter
from inferroute.backends.batching._containers import NotRowsError, measure
from inferroute.backends.batching._expiry import Expiry
from inferroute.backends.batching._items import DisplacedError, Item, make_items, new_item, rejoin
from inferroute.backends.batching._loop_runner import LoopRunner
from inferroute.backends.batching._resuming import EXPIRED, WAITING
from inferroute.backends.batching._scheduler import Scheduler
from inferroute.backends.batching._settings import Batching
from inferroute.backends.batching._thread_runner import ThreadRunner
from inferroute.errors import OverloadedError
from inferroute.events._types import RequestRefused

_SHORTEST_HINT = 0.001


class Batcher:
    """One loaded version's queue, shared by any threads and event loops.

    It runs nothing while it is idle, and holds a lease for as long as it works.
    """

    def __init__(
        self,
        model: Model,
        batching: Batching,
        handle: VersionHandle,
        max_queue: int,
        timeout: float | None = None,
    ) -> None:
        self._timeout = timeout  # The version's. A request that comes with a Call has it already.
        self._batching = batching
        self._handle = handle
        self._reads_features = model.reads_features
        self._now = handle.clock.monotonic
        self._threads: ThreadRunner | None = None
        self._loops: LoopRunner | None = None
        scheduler = self._scheduler = Scheduler(batching, handle, max_queue)
        self._padding = scheduler.padding
        if model.call is not None:
            self._threads = ThreadRunner(model.call, scheduler)
            scheduler.start = self._threads.start
        else:
            assert model.acall is not None  # The pipeline refuses a model that only streams.
            self._loops = LoopRunner(model.acall, scheduler)
            scheduler.start = self._loops.start
        # A caller that finds the model idle runs it on its own thread, which saves two thread hops.
        self._on_caller = None if batching.max_wait else self._threads
        self._inline = self._on_caller is not None and model.inline
        # The most rows of a request that can be queued with no Call.
        self._plain_rows = batching.max_size if batching._is_plain and not self._inline else 0
        self._last_loop: asyncio.AbstractEventLoop | None = None
        self._expiry = Expiry(handle.clock)
        # Built once, since under overload most requests are refused.
        self._refusal_events = handle.journal.interest(RequestRefused)
        start, end = f"{handle.name} is overloaded", "or retry after this error's retry_after"
        self._refusal_messages = {
            "deadline": f"{start} and would answer after the deadline; allow more time, {end}",
            "queue_full": f"{start}, with {max_queue} requests waiting; raise max_queue, {end}",
        }

    @property
    def depth(self) -> int:
        """How many requests are waiting for a batch."""
        return self._scheduler.queue.depth

    def drain(self) -> None:
        """Stop waiting for batches to fill. What is queued, or comes later, is still answered."""
        self._scheduler.drain()
        self._expiry.forget_closed_loops()

    def close(self) -> None:
        """Let go of the model. The version's last lease has ended."""
        self._scheduler.close()
        if self._loops is not None:
            self._loops.close()

    def run(self, call: Call, value: Any, /) -> Any:
        scheduler, deadline, now = self._scheduler, call.deadline, self._now()
        if deadline is not None:
            if deadline <= now:
                raise call.expired()
            call.stage = "queue"
        items = make_items(call, value, self._batching, now, self._reads_features, self._padding)
        orderly = False  # Whether the scheduler has seen this request out.
        try:
            if (
                self._on_caller is not None
                and len(items) == 1
                and (deadline is None or self._inline)
                and (slot := scheduler.claim_alone(item := items[0])) is not None
            ):
                self._on_caller.run_alone(slot, item, call)
                orderly = True
                return item.value if item.error is None else item.unwrap()
            waiters = [ThreadWaiter() for _ in items]
            for item, waiter in zip(items, waiters, strict=True):
                item.waiter = waiter
            if self._loops is not None:
                self._loops.about_to_block()
            if refusal := scheduler.admit(items, deadline):
                orderly = True
                raise self._refuse(call, *refusal)
            if self._loops is not None:
                self._loops.watch_home()
            try:
                for item, waiter in zip(items, waiters, strict=True):
                    call.wait_for(waiter)
                    if item.error is not None:
                        self._raise(call, item)
            except BaseException:
                scheduler.withdraw(items)
                orderly = True
                raise
        except BaseException:
            if not orderly:
                scheduler.recover(items)
            raise
        return rejoin(call, items, self._batching)

    @types.coroutine
    def asubmit(
        self,
        payload: Any,
        params: Mapping[str, Any] | None,
        running: Running,
        now: float,
        timeout: float | None = None,
    ) -> Generator[Item, None, Any]:
        """``arun`` for the fast path of ``ainfer``. It builds a ``Call`` only if it needs one."""
        if self._timeout is not None and (timeout is None or self._timeout < timeout):
            timeout = self._timeout
        if timeout is None and not params:
            rows, lane = (len(payload), list) if type(payload) is list else self._measure(payload)
            if 0 < rows <= self._plain_rows:
                loop = self._last_loop
                if getattr(loop, "_thread_id", None) != get_ident():
                    loop = self._running_loop()
                item = new_item(None, payload, rows, lane, now)
                item._loop = loop
                try:
                    queued = self._scheduler.offer(item)
                except BaseException:
                    self._scheduler.recover([item])
                    raise
                if queued:
                    try:
                        if self._loops is not None and loop is not self._loops.home:
                            self._loops.watch_home()
                        item._asyncio_future_blocking = True
                        yield item
                    except BaseException as error:
                        self._leave([item], error)
                        raise
                    if item.values and (call := call_of(running)) is not None:
                        call.values = item.values
                    return item.value if item.error is None else self._raise(running, item)
        elif timeout and self._scheduler.refused and self._plain_rows and not params:
            # Under overload most requests are refused, so that must leave time for the others.
            size = (len(payload), list) if type(payload) is list else self._measure(payload)
            if (late := self._scheduler.least_wait(size, now) - timeout) > 0:
                raise self._refuse(running, "deadline", late)
        deadline = None if timeout is None else now + timeout
        handle, route = self._handle, running[1]
        serial = running[5] or next(handle.journal.serials)
        call = running[0] = Call(
            handle, route, payload, params, None, None, serial, now, deadline, None
        )
        value = yield from self._wait(call, payload, now)
        call.answered = True
        return value

    async def arun(self, call: Call, value: Any, /) -> Any:
        return await self._wait(call, value, self._now())

    @types.coroutine
    def _wait(self, call: Call, payload: Any, now: float) -> Generator[Item, None, Any]:
        deadline, loop = call.deadline, self._running_loop()
        if deadline is not None:
            if deadline <= now:
                raise call.expired()
            call.stage = "queue"
        items = make_items(call, payload, self._batching, now, self._reads_features, self._padding)
        for item in items:
            item._loop = loop
        try:
            refusal = self._scheduler.admit(items, deadline, not self._inline)
        except BaseException:
            self._scheduler.recover(items)
            raise
        if refusal:
            raise self._refuse(call, *refusal)
        try:
            if self._inline:
                # After the other requests of this turn of the loop have been queued.
                loop.call_soon(self._run_inline)
            elif self._loops is not None and loop is not self._loops.home:
                self._loops.watch_home()
            if deadline is not None:
                self._expiry.watch(loop, items, deadline)
            for item in items:
                if item.state is WAITING:
                    item._asyncio_future_blocking = True
                    yield item
                if item.state is EXPIRED:
                    raise call.expired()
                if item.error is not None:
                    self._raise(call, item)
        except BaseException as error:
            self._leave(items, error)
            raise
        finally:
            if deadline is not None:
                self._expiry.unwatch(loop, items)
        return rejoin(call, items, self._batching)

    def _running_loop(self) -> asyncio.AbstractEventLoop:
        """Before Python 3.12, asking asyncio for it is a system call."""
        loop = self._last_loop
        if loop is None or getattr(loop, "_thread_id", None) != get_ident():
            loop = asyncio.get_running_loop()
            if loop is not self._last_loop:
                self._handle.workers.loops.stranded.watch(loop)
                self._last_loop = loop
        return loop

    def _leave(self, items: list[Item], error: BaseException) -> None:
        if isinstance(error, GeneratorExit):
            # The garbage collector is ending a closed loop's task, and the lock may be held.
            self._scheduler.withdraw_later(items)
        else:
            self._scheduler.withdraw(items)

    def _raise(self, request: Call | Running, item: Item) -> Any:
        if type(item.error) is DisplacedError:
            raise self._refuse(request, "queue_full", item.error.args[0])
        return item.unwrap()

    def _refuse(self, request: Call | Running, cause: str, seconds: float) -> OverloadedError:
        hint = seconds if seconds > _SHORTEST_HINT else _SHORTEST_HINT
        if self._handle.journal.observed or self._refusal_events.wanted:
            call = request if isinstance(request, Call) else call_of(request)
            assert call is not None
            call.publish(RequestRefused, cause=cause, retry_after=hint)
        return OverloadedError(self._refusal_messages[cause], retry_after=hint)

    def _measure(self, payload: Any) -> tuple[int, Hashable]:
        try:
            return measure(payload, self._batching.input_axis)
        except NotRowsError:
            return 0, None  # `make_items` will raise the error.

    def _run_inline(self) -> None:
        try:
            if self._threads is not None and (slot := self._scheduler.claim_queue()) is not None:
                self._threads.run_here(slot)
        except BaseException:
            self._scheduler.recover([])
            raise
