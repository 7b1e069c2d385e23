"""Living in a process where gevent has turned threads into greenlets. This never imports gevent."""

import asyncio
import os
import selectors
import sys
import threading
from collections.abc import Callable
from typing import Any

Loop = asyncio.AbstractEventLoop

_set_aside: dict[Any, tuple[Loop | None, Any, Any]] = {}
"""For each greenlet that runs a loop of ours: the host's state while it runs, else its own."""


def is_patched() -> bool:
    monkey = sys.modules.get("gevent.monkey")
    return monkey is not None and bool(monkey.is_module_patched("threading"))


def when_patched(function: Callable[[], object]) -> None:
    """If gevent is imported and has yet to patch ``threading``, call ``function`` once it has."""
    if "gevent.monkey" not in sys.modules or is_patched():
        return
    subscribers = __import__("gevent.events").events.subscribers

    def on_event(event: object) -> None:
        if type(event).__name__ == "GeventDidPatchBuiltinModulesEvent" and is_patched():
            function()

    # A grandchild inherits its parent's subscriber.
    subscribers[:] = [each for each in subscribers if getattr(each, "__module__", "") != __name__]
    subscribers.append(on_event)


def running_loop() -> Loop | None:
    """The event loop that the calling code runs on.

    asyncio keeps one for each real thread, so a greenlet can be shown another greenlet's.
    """
    loop = asyncio._get_running_loop()
    if loop is None or getattr(loop, "_thread_id", None) in (threading.get_ident(), None):
        return loop
    return None


def new_event_loop() -> Loop:
    """A loop that can run on one of the library's threads, even if that is a greenlet."""
    return _GreenletLoop() if is_patched() else asyncio.new_event_loop()


class _GreenletLoop(asyncio.SelectorEventLoop):
    """Counts as its thread's running loop only while its own greenlet runs.

    Otherwise ``asyncio.run`` would refuse to run in the host's greenlets, or mix up the two loops.
    """

    def __init__(self) -> None:
        selector: Any = selectors.DefaultSelector()  # gevent's, which lets other greenlets run.
        self._select, selector.select = selector.select, self._wait
        self._pid = os.getpid()
        super().__init__(selector)

    def run_until_complete(self, future: Any) -> Any:
        return _alone(lambda: asyncio.SelectorEventLoop.run_until_complete(self, future))

    def run_forever(self) -> None:
        _alone(super().run_forever)

    def _wait(self, timeout: float | None = None) -> Any:
        hooks, ready = sys.get_asyncgen_hooks(), self._select(timeout)
        if os.getpid() != self._pid:
            # A greenlet outlives a fork. Here it would take the parent's wake-ups and replies.
            threading.Event().wait()
        if (greenlet := sys.modules["greenlet"]).gettrace() is None:
            # greenlet drops a trace function in which anything raises, such as a signal handler.
            _follow_switches(greenlet)
        if asyncio._get_running_loop() is not self:
            _set_aside[greenlet.getcurrent()] = _swap(self, hooks, None)
        return ready


def _alone(run: Callable[[], Any]) -> Any:
    """Call ``run`` with asyncio's state for the thread kept apart for this greenlet."""
    greenlet = sys.modules["greenlet"]
    if (mine := greenlet.getcurrent()) in _set_aside:
        return run()
    _follow_switches(greenlet)
    _set_aside[mine] = _swap(None, (None, None), None)
    try:
        return run()
    finally:
        _swap(*_set_aside.pop(mine))


def _follow_switches(greenlet: Any) -> None:
    """Once for each real thread. A model can yield at any lock, and not only where a loop waits."""
    first = greenlet.getcurrent()
    while first.parent is not None:
        first = first.parent
    if getattr(first, "inferroute_follows", False) and greenlet.gettrace() is not None:
        return

    def on_switch(event: str, origin_and_target: tuple[Any, Any]) -> None:
        for each in origin_and_target:
            if each in _set_aside:
                _set_aside[each] = _swap(*_set_aside[each])
        if earlier is not None:
            earlier(event, origin_and_target)

    earlier, first.inferroute_follows = greenlet.settrace(on_switch), True


def _swap(loop: Loop | None, hooks: Any, task: Any) -> tuple[Loop | None, Any, Any]:
    """Replace what asyncio keeps for the real thread, and return what was there."""
    running = asyncio._get_running_loop()
    before = running, sys.get_asyncgen_hooks(), _swap_task(running, None)
    asyncio._set_running_loop(loop)
    sys.set_asyncgen_hooks(*hooks)
    _swap_task(loop, task)
    return before


def _swap_task(loop: Loop | None, task: Any) -> Any:
    """From Python 3.14, the current task belongs to the real thread, and not to its loop."""
    if sys.version_info >= (3, 14) and loop is not None:
        return asyncio.tasks._swap_current_task(loop, task)
    return None
