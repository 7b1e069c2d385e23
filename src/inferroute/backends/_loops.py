"""Which event loop runs a coroutine for a thread, or for the library itself.

An async client keeps its connections on the loop that opened them, and fails on any other. So the
coroutines that the library starts (loading, warm-up, shadows, judges, replays and closing) run
where the models' requests run. Requests from threads run on a loop that the router owns.

A host's loop may end, or be blocked by a thread that waits for this very work. ``LoopTask`` then
moves the work to the router's loop, or fails it if it has begun and cannot be repeated.
"""

import asyncio
import contextlib
import contextvars
import inspect
import threading
import weakref
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from typing import Any, Self

from inferroute._runtime._background import Background
from inferroute._runtime._clock import SYSTEM_CLOCK
from inferroute._runtime._deadline import Deadline
from inferroute._runtime._gevent import new_event_loop, running_loop
from inferroute._runtime._process import log, start_thread
from inferroute._runtime._rate_limited_log import RateLimitedLog
from inferroute.backends._stranded import StrandedRequests
from inferroute.backends._waiting import Handoff, ThreadWaiter
from inferroute.errors import BackendError, ConfigError

Loop = asyncio.AbstractEventLoop

_TASK_NAME = "inferroute"
_WATCH_INTERVAL = 0.05
_SECONDS_TO_BEGIN = 1.0  # How long a task waits for a stalled loop before it moves.
_SECONDS_TO_GO_ON = 10.0  # How long one that has begun waits for it before it fails.
_TURNS_BETWEEN_PHASES = 4  # Of a loop that has no task, between two phases of its shutdown.

replaying = contextvars.ContextVar("inferroute_replaying", default=False)
"""Set on a replay's threads, whose requests are the library's own work and not a caller's."""


class LoopEndedError(BackendError):
    """Work was cut off by the end or the stall of a host's loop. The model is not at fault."""


class EventLoops:
    """The router's own loop, which starts on first use, and what it has seen of the host's."""

    def __init__(self) -> None:
        self.of_host: Loop | None = None
        """The last loop that started, called or closed the router."""
        self.of_callers: Loop | None = None
        """A host's loop on which async models serve requests. ``sweep`` forgets one that ends."""
        self.of_threads: Loop | None = None
        """Where threads' requests run, once a request, a load or a warm-up has decided that."""
        self.pinned: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        """By the id of each backend that was warmed up on the router's loop, a version of it."""
        self.stranded = StrandedRequests()
        self._had_callers = self._warned_pinned = False
        self._own: Loop | None = None
        self._own_thread: threading.Thread | None = None
        self._lock = threading.Lock()
        self._tasks: dict[asyncio.Task[Any], Callable[[], object]] = {}
        self._guests: set[LoopTask] = set()  # Tasks that were sent to a host's loop from elsewhere.
        self._stalled: set[Loop] = set()
        self._host_task: Callable[[], asyncio.Task[Any] | None] = lambda: None
        self._flushing: list[Loop | None] = []  # The loop of each thread in `flush` or `close`.
        self._watchdog: Background | None = None
        self._warnings = RateLimitedLog()

    def own(self) -> Loop:
        if (loop := self._own) is not None:
            return loop
        with self._lock:
            if self._own is None:
                created = new_event_loop()
                try:
                    self._own_thread = start_thread("loop", lambda: _serve(created))
                except BaseException:  # After Ctrl-C the thread may be running.
                    created.call_soon_threadsafe(created.stop)
                    raise
                self._own = created
            return self._own

    def is_own(self, loop: Loop | None) -> bool:
        return loop is not None and loop is self._own

    def note_caller(self) -> None:
        """An async model is serving a request on the running loop."""
        if (loop := running_loop()) is not self._own:
            self.of_callers, self._had_callers = loop, True
            if loop is not None:
                self.stranded.watch(loop)

    def note_host(self, loop: Loop) -> None:
        self.stranded.watch(loop)
        self.of_host = loop

    def note_setup(self, loop: Loop) -> None:
        """A model was loaded or warmed up on ``loop``, so threads must call it there."""
        if self.of_threads is None or self.of_threads.is_closed():
            self.of_threads = loop

    def warn_pinned(self, name: str) -> None:
        if not self._warned_pinned:
            self._warned_pinned = True
            log.warning(
                "%r was warmed up on the router's own event loop, so its requests run there, and "
                "an async client that it shares with other code may fail; add it before the router "
                "starts, and start that with `await router.astart()` or `async with router`",
                name,
            )

    def for_library(self) -> Loop | None:
        """The loop for work that belongs to no request. ``None`` is the router's own."""
        for loop in (self.of_callers, self.of_threads, self.of_host):
            if loop is not None and (loop is self._own or loop.is_running()):
                return loop
        return None

    def of_service(self) -> Loop | None:
        """The host's own loop, if one that the router has seen is running."""
        loops = (self.of_callers, self.of_host)
        return next((loop for loop in loops if loop is not None and loop.is_running()), None)

    def for_thread(self, wanted: Loop | None) -> Loop:
        """The loop for a request from a thread. It is ``wanted`` if it came from a loop."""
        if wanted is None and replaying.get():
            wanted = self.for_library()
        elif wanted is None:
            if self.of_threads is None or self.of_threads.is_closed():
                self.of_threads = self.own()
            wanted = self.of_threads
        return self.to_wait_on(wanted)

    def to_wait_on(self, wanted: Loop | None) -> Loop:
        """``wanted``, unless the calling thread would block it by waiting. Else the router's."""
        if wanted is not None and wanted is not running_loop():
            return wanted
        if threading.current_thread() is self._own_thread:
            raise ConfigError(
                "an async backend or hook made a blocking call that needs its own event loop; "
                "use `await ainfer(...)` or `astream(...)` there"
            )
        return self.own()

    def blocked_callers(self) -> Loop | None:
        """The loop of the async models' callers, if the calling thread is holding it up."""
        loop = running_loop()
        blocked = self._had_callers and loop is not self._own and self.for_library() in (loop, None)
        return loop if blocked else None

    def complete(self, value: Any, loop: Loop | None = None) -> Any:
        """``value`` itself or, if it is a coroutine, its result, for which this blocks.

        With a ``loop``, this is part of a shadow, and waits for that loop however long it stalls.
        """
        if not inspect.iscoroutine(value):
            return value
        return self.run(value, loop or self.for_library(), patient=loop is not None)[0]

    def run(
        self, coroutine: Coroutine[Any, Any, Any], wanted: Loop | None, *, patient: bool = False
    ) -> tuple[Any, Loop]:
        """Block for a coroutine's result. Return that, and the loop on which it really ran."""
        try:
            waiter, loop = ThreadWaiter(), self.to_wait_on(wanted)
        except ConfigError:
            coroutine.close()
            raise
        with LoopTask(self, lambda: coroutine, waiter.wake, loop, patient=patient) as task:
            waiter.wait(SYSTEM_CLOCK, None)
        return task.handoff.unwrap(), task.loop

    @contextlib.contextmanager
    def flushing(self) -> Iterator[None]:
        """The calling thread waits for all background work, which can wait for no idle loop now."""
        self._flushing.append(loop := running_loop())
        try:
            yield
        finally:
            self._flushing.remove(loop)

    def spawn(
        self, coroutine: Coroutine[Any, Any, Any], on_done: Callable[[], object]
    ) -> asyncio.Task[Any]:
        """Start a task on the running loop. ``on_done`` follows its end, or that of the loop."""
        task = asyncio.get_running_loop().create_task(coroutine, name=_TASK_NAME)
        task.add_done_callback(self._forget)
        self._tasks[task] = on_done
        return task

    def sweep(self) -> None:
        """End the tasks of loops that were closed without cancelling them."""
        if (loop := self.of_callers) is not None and not loop.is_running():
            self.of_callers = None
        self._stalled -= {loop for loop in self._stalled.copy() if loop.is_closed()}
        self.stranded.sweep()
        for task in list(self._tasks):
            # Several threads may sweep at once. Whichever takes a task ends it.
            if task.get_loop().is_closed() and (on_done := self._tasks.pop(task, None)) is not None:
                coroutine: Any = task.get_coro()
                try:
                    if not task.done():
                        coroutine.close()
                except Exception:
                    log.exception("a task that a closed event loop left behind failed")
                finally:
                    on_done()

    def close(self, deadline: Deadline) -> None:
        with self._lock:
            loop, thread, watchdog = self._own, self._own_thread, self._watchdog
            self._own = self._own_thread = self._watchdog = None
            self.of_host = self.of_callers = self.of_threads = None
        if loop is not None and thread is not None:
            loop.call_soon_threadsafe(loop.stop)
            if thread is not threading.current_thread():
                thread.join(deadline.left())
        if watchdog is not None:
            watchdog.close(deadline.left())

    def _forget(self, task: asyncio.Task[Any]) -> None:
        if (on_done := self._tasks.pop(task, None)) is not None:
            on_done()

    async def _is_shutting_down(self, loop: Loop) -> bool:
        """Whether the running loop is past its main task, so that no work should begin on it.

        ``asyncio.run`` cancels all tasks, and then closes all async generators. It would close
        those of a task that began in between while they are in use. asyncio has no way to ask,
        but a task of the host's that is not being cancelled shows that the loop lives on.
        """
        known = self._host_task()  # Saves listing all of a busy loop's tasks each time.
        if known and known.get_loop() is loop and not (known.done() or known.cancelling()):
            return _closes_generators(loop)
        turns, alive = 0, None
        while turns < _TURNS_BETWEEN_PHASES and alive is None and not _closes_generators(loop):
            tasks = asyncio.all_tasks(loop)
            alive = next((t for t in tasks if _is_hosts(t) and not t.cancelling()), None)
            ending = alive is None and any(task.cancelling() for task in tasks)
            turns += not ending
            await asyncio.sleep(0.001 if ending else 0)
        if alive is not None:  # Only now: a turn ago, it may have been asyncio's closing task.
            self._host_task = weakref.ref(alive)
        return _closes_generators(loop)

    def _watch(self, guest: "LoopTask") -> None:
        self._guests.add(guest)
        with self._lock:
            self._watchdog = self._watchdog or Background(
                "loop-watch", self._check, _WATCH_INTERVAL
            )
            self._watchdog.ask()

    def _check(self) -> None:
        for guest in self._guests.copy():
            if self._is_lost(guest):
                guest.leave_loop()
            elif guest.begun and not guest.patient:
                with contextlib.suppress(RuntimeError):  # The loop has just closed.
                    guest.loop.call_soon_threadsafe(guest.renew)
        if self._guests and (watchdog := self._watchdog) is not None:
            watchdog.ask()

    def _is_lost(self, guest: "LoopTask") -> bool:
        """Whether a task should stop waiting for the host's loop that it was sent to."""
        loop = guest.loop
        if not loop.is_running():  # A host may run its loop for one request at a time.
            return loop.is_closed() or not guest.patient or bool(self._flushing)
        if loop in self._flushing and (guest.patient or not guest.begun):
            if guest.patient:
                self._warnings.warn(
                    "flush() or close() is blocking the event loop that shadows run on, so they "
                    "move to another, which an async client may not survive; "
                    "use `await router.aflush()` and `await router.aclose()`"
                )
            return True
        if guest.patient:
            return False
        if guest.begun:
            return guest.due.passed and asyncio.current_task(loop) is not guest.task
        if guest.due.passed and loop not in self._stalled:
            self._stalled.add(loop)  # So that later tasks move at once, until it runs again.
            with contextlib.suppress(RuntimeError):
                loop.call_soon_threadsafe(self._stalled.discard, loop)
        return loop in self._stalled


class LoopTask:
    """Awaits ``start()`` on ``loop``, in the caller's context, and then calls ``on_end``.

    A ``patient`` task holds up no caller, so it waits for a stalled loop. A ``repeatable`` one may
    call ``start`` again on the router's loop. Leaving a ``with`` block by an exception cancels it.
    """

    begun = False
    task: asyncio.Task[None] | None = None
    due: Deadline
    _is_guest = _moved = _cancelled = False

    def __init__(
        self,
        loops: EventLoops,
        start: Callable[[], Awaitable[Any]],
        on_end: Callable[[], object],
        loop: Loop,
        *,
        handoff: Handoff | None = None,
        patient: bool = False,
        repeatable: bool = False,
    ) -> None:
        self.handoff = handoff or Handoff()
        self.loop = loop
        self.patient = patient
        self._loops = loops
        self._start: Any = start
        self._on_end = [on_end]  # Whoever pops it ends the task.
        self._repeatable = repeatable
        if loop is running_loop():
            self._spawn(loop)
            return
        self._context = contextvars.copy_context()
        if not loops.is_own(loop):
            self._is_guest, self.due = True, Deadline(_SECONDS_TO_BEGIN)
            if loops._is_lost(self):
                self.leave_loop()
                return
            loops._watch(self)
        self._send(loop)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if kind is not None:
            self.cancel()

    def cancel(self) -> None:
        self._cancelled = True
        if (task := self.task) is not None:
            cancel_task(task)

    def renew(self) -> None:
        """Its loop has shown that it is running."""
        self.due = Deadline(_SECONDS_TO_GO_ON)

    def leave_loop(self) -> None:
        """The host's loop cannot finish this, so move to the router's, or fail."""
        own, task = self._loops.own(), self.task
        # No call between these lines, so that the old loop cannot begin it in the meantime.
        if not self._is_guest:
            return
        self._is_guest = False
        if moves := not self.begun or self._repeatable:
            self.loop, self._moved, self.begun, self.task = own, True, False, None
        self._loops._guests.discard(self)
        if not moves:
            self._end(None, LoopEndedError("the event loop that ran it ended, or was blocked"))
        if task is not None:
            cancel_task(task)
        if moves and self._on_end:
            self._send(own)

    def _send(self, loop: Loop) -> None:
        try:
            loop.call_soon_threadsafe(self._spawn, loop, context=self._context.copy())
        except RuntimeError:  # It has closed.
            self._cut_off(loop)

    def _spawn(self, loop: Loop) -> None:
        if loop is self.loop:
            task = self._loops.spawn(self._work(loop), lambda: self._cut_off(loop))
            # A loop that is shutting down may close without ending it. `sweep` then does that.
            task._log_destroy_pending = False  # type: ignore[attr-defined]
            if loop is self.loop:
                self.task = task

    async def _work(self, loop: Loop) -> None:
        if self._is_guest:
            if await self._loops._is_shutting_down(loop):
                return
            self.renew()
        if loop is not self.loop or self._cancelled or not self._on_end:
            return
        self.begun = True
        try:
            value = await self._start()
        except BaseException as error:
            task = self.task
            by_loop = isinstance(error, GeneratorExit) or (task is not None and task.cancelling())
            if loop is not self.loop or (self._is_guest and by_loop):
                self._cut_off(loop)
            elif self._moved and self.patient and _is_wrong_loop(error):
                self._end(None, LoopEndedError("the event loop that its client uses has ended"))
            else:
                self._end(None, error)
        else:
            if loop is self.loop:
                self._end(value, None)  # Now: the loop may stop before the task's callbacks run.

    def _cut_off(self, loop: Loop) -> None:
        """The task on ``loop`` is over. If it has no outcome, it was cancelled."""
        if self._on_end and loop is self.loop:
            if self._is_guest and not self._cancelled:
                self.leave_loop()
            else:
                self._end(None, asyncio.CancelledError())

    def _end(self, value: Any, error: BaseException | None) -> None:
        try:
            on_end = self._on_end.pop()
        except IndexError:
            return
        self.task, self.handoff.value, self.handoff.error = None, value, error
        self._start = None  # It may be a method of this object, and hold a payload.
        self._loops._guests.discard(self)
        on_end()


def _is_hosts(task: asyncio.Task[Any]) -> bool:
    """False for any router's task, and for one in which asyncio closes a dropped generator."""
    return task.get_name() != _TASK_NAME and inspect.iscoroutine(task.get_coro())


def _closes_generators(loop: Loop) -> bool:
    return getattr(loop, "_asyncgens_shutdown_called", False)


def cancel_task(task: asyncio.Task[Any]) -> None:
    """From any thread, and also if its loop has closed."""
    loop = task.get_loop()
    if loop is running_loop():
        task.cancel()
    else:
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(task.cancel)


def _is_wrong_loop(error: BaseException) -> bool:
    """Whether it comes of using another loop's object, for which asyncio has no class of error."""
    cause: BaseException | None = error
    for _ in range(10):  # Clients wrap it in errors of their own.
        if isinstance(cause, RuntimeError) and "loop" in str(cause):
            return True
        cause = cause and (cause.__cause__ or cause.__context__)
    return False


def _serve(loop: Loop) -> None:
    with asyncio.Runner(loop_factory=lambda: loop) as runner:
        while True:
            # A backend that raises SystemExit or KeyboardInterrupt must not stop everyone's loop.
            with contextlib.suppress(SystemExit, KeyboardInterrupt):
                runner.get_loop().run_forever()
                return
