"""Running an async model's batches on an event loop that is alive."""

import asyncio
import contextlib
import contextvars
import threading
from collections.abc import Callable, Coroutine
from time import perf_counter
from typing import Any

from inferroute._runtime._background import Background
from inferroute._runtime._deadline import Deadline
from inferroute._runtime._gevent import running_loop
from inferroute.backends._waiting import LoopWaiter
from inferroute.backends.batching._isolation import Isolation
from inferroute.backends.batching._model_call import ModelCall
from inferroute.backends.batching._scheduler import Scheduler, Slot
from inferroute.errors import BackendError

_WATCH_INTERVAL = 0.05
_STALL_SECONDS = 1.0
_TURN_SECONDS = 0.001


class LoopRunner:
    """Batches stay on one loop, ``home``, since a model's connections are usually tied to one.

    Home is the first caller's loop, or that of the router's threads if it is one. A loop that has
    ended is replaced. While one is blocked, the router's loop is used, since what blocks it may
    be waiting for one of these batches.
    """

    def __init__(
        self, model: Callable[..., Coroutine[Any, Any, Any]], scheduler: Scheduler
    ) -> None:
        self._model = model
        self._scheduler = scheduler
        self._handle = scheduler.handle
        self._loops = scheduler.handle.workers.loops
        self.home: asyncio.AbstractEventLoop | None = None
        self._lock = threading.Lock()
        self._borrowed: dict[Slot, asyncio.AbstractEventLoop] = {}  # Slots on the host's loops.
        self._tasks: set[asyncio.Task[None]] = set()
        self._home_is_ours = False
        self._watchdog: Background | None = None
        self._reply_due: Deadline | None = None  # Set while a ping of the home loop is unanswered.
        self._blocked = False

    def about_to_block(self) -> None:
        """A caller will block its thread. If the home loop runs there, batches go elsewhere."""
        if (loop := running_loop()) is None:
            return
        self._loops.to_wait_on(None)  # Raises if this is the router's own loop.
        if loop is self.home:
            with self._lock:
                self._ping(loop)
                self._blocked = True

    def watch_home(self) -> None:
        """A caller from elsewhere depends on the home loop, so watch that it stays alive."""
        with self._lock:
            if self._borrowed or not self._home_is_ours:
                if self._watchdog is None:
                    self._watchdog = Background("batch-watch", self._watch, _WATCH_INTERVAL)
                self._watchdog.ask(0.0 if self._watchdog.inline else None)

    def close(self) -> None:
        """Drop the reference cycle through the watchdog, so that the model is freed at once."""
        watchdog, self._watchdog = self._watchdog, None
        if watchdog is not None:
            watchdog.close(0.0)

    def start(self, slot: Slot) -> None:
        with self._lock:
            if self.home is None or not (self._home_is_ours or self.home.is_running()):
                self.home = self._choose_home(slot.origin)
                self._home_is_ours = self._loops.is_own(self.home)
                self._reply_due, self._blocked = None, False
            loop = self._loops.own() if self._blocked else self.home
            if borrowed := not (self._blocked or self._home_is_ours):
                self._borrowed[slot] = loop
        if loop is running_loop():
            self._spawn(slot, borrowed)
            return
        try:
            loop.call_soon_threadsafe(self._spawn, slot, borrowed)
        except RuntimeError:
            if not borrowed:
                raise
        self.watch_home()

    def _choose_home(self, origin: asyncio.AbstractEventLoop | None) -> asyncio.AbstractEventLoop:
        if self._handle.pinned:
            return self._loops.own()
        home = origin or self._loops.of_threads
        return home if home is not None and home.is_running() else self._loops.own()

    def _spawn(self, slot: Slot, borrowed: bool) -> None:
        if self._loops.of_callers is None and slot.origin is not None:
            self._loops.note_caller()

        def ended() -> None:
            self._ended(slot, task, borrowed)

        task = contextvars.Context().run(self._loops.spawn, self._drive(slot), ended)
        # A loop that is shutting down still starts tasks, and then closes without ending them.
        # The router's sweep ends those, so asyncio need not warn the host.
        task._log_destroy_pending = False  # type: ignore[attr-defined]
        self._tasks.add(task)

    def _ended(self, slot: Slot, task: asyncio.Task[None], borrowed: bool) -> None:
        """The task is done, or its loop has closed. A loop cancels its tasks on its way out."""
        self._tasks.discard(task)
        cut_off = task.cancelled() or not task.done()
        with self._lock:
            self._borrowed.pop(slot, None)
            if cut_off and borrowed and task.get_loop() is self.home:
                self.home = None
        if cut_off and borrowed:
            self._scheduler.reclaim(slot)
        elif cut_off:
            self._scheduler.abort(slot, self._cancelled())
        elif (error := task.exception()) is not None:
            self._scheduler.cut_short(slot, error)
        self._handle.release(task)

    async def _drive(self, slot: Slot) -> None:
        task, turn = asyncio.current_task(), perf_counter()
        assert task is not None
        while self._scheduler.next(slot, LoopWaiter) is not None:
            if slot.pause is not None:
                waiter, until = slot.pause
                if not await waiter.wait(self._handle.clock, until):
                    slot.waited_until = until
                continue
            call = ModelCall(self._scheduler, slot, slot.items)
            if call.ready and not await self._call_model(call, task):
                return
            for part in Isolation(call) if call.should_split else ():
                if not await self._call_model(part, task):
                    return
            del call  # It holds the payload, and a pause may follow.
            # A model that never really waits must not keep the loop, and its callers, waiting.
            if perf_counter() - turn > _TURN_SECONDS and self._scheduler.queue.lanes:
                await asyncio.sleep(0)
                turn = perf_counter()

    async def _call_model(self, call: ModelCall, task: asyncio.Task[Any]) -> bool:
        """Return whether the slot goes on. A call that all its callers leave is cancelled."""
        slot, loop, cancelled = call.slot, task.get_loop(), False

        def cancel_if_unwanted() -> None:
            nonlocal cancelled
            unwanted = slot.closed or all(item.settled for item in call.items)
            if unwanted and running and not cancelled:
                cancelled = task.cancel()

        def interrupt() -> None:
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(cancel_if_unwanted)

        running, slot.interrupt = True, interrupt
        if call.items[0].settled:  # Its caller left just before `interrupt` was set.
            interrupt()
        output, goes_on = None, False
        failure: BaseException | None = None
        # The slot's lease ends if it is reclaimed, while this call goes on.
        self._handle.hold(task)
        try:
            try:
                if not slot.closed:
                    output = await self._model(call.payload, **call.params)
            except asyncio.CancelledError:
                if task.cancelling() > cancelled:
                    raise
                failure = self._cancelled()
            except Exception as error:
                failure = error
            goes_on = not (slot.closed or loop.is_closed())
        finally:
            running, slot.interrupt = False, None
            if cancelled:
                task.uncancel()
            self._handle.release(task)
            if not goes_on:
                call.report(asyncio.CancelledError())
        if goes_on:
            call.settle(output, failure)
        del failure  # Its traceback holds this frame.
        return goes_on

    def _cancelled(self) -> BackendError:
        return BackendError(f"a batch of {self._handle.name} was cancelled while it ran")

    def _watch(self) -> None:
        """Move the batches of a loop that has stopped or stalled, for as long as there is work."""
        with self._lock:
            if self._watchdog is not None and (self._borrowed or self._scheduler.queue.lanes):
                self._watchdog.ask()
            lost = [slot for slot, loop in self._borrowed.items() if self._is_lost(loop)]
            for slot in lost:
                del self._borrowed[slot]
        for slot in lost:
            self._scheduler.reclaim(slot)

    def _is_lost(self, loop: asyncio.AbstractEventLoop) -> bool:
        if not loop.is_running():
            return True
        if loop is not self.home:
            return False
        if asyncio.current_task(loop) in self._tasks:
            return False  # The model itself is what keeps the loop busy.
        self._ping(loop)
        if self._reply_due is not None and self._reply_due.passed:
            self._blocked = True
        return self._blocked

    def _ping(self, loop: asyncio.AbstractEventLoop) -> None:
        if self._reply_due is None:
            self._reply_due = Deadline(_STALL_SECONDS)
            with contextlib.suppress(RuntimeError):
                loop.call_soon_threadsafe(self._pong)

    def _pong(self) -> None:
        with self._lock:
            self._reply_due, self._blocked = None, False
