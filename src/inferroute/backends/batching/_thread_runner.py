"""Running a blocking model's batches, on a worker thread or on a caller's."""

import contextvars
from collections.abc import Callable
from types import CoroutineType
from typing import Any

from inferroute.backends._call import Call, current
from inferroute.backends._loops import Loop
from inferroute.backends._waiting import ThreadWaiter
from inferroute.backends.batching._isolation import Isolation
from inferroute.backends.batching._items import Item, loop_of
from inferroute.backends.batching._model_call import ModelCall, share_out
from inferroute.backends.batching._scheduler import Scheduler, Slot


class ThreadRunner:
    def __init__(self, model: Callable[..., Any], scheduler: Scheduler) -> None:
        self._model = model
        self._scheduler = scheduler
        self._handle = scheduler.handle
        self._home: Loop | None = None

    def run_here(self, slot: Slot) -> None:
        """Run one batch on the calling thread, which has claimed ``slot``."""
        try:
            if slot.items or self._scheduler.next(slot, ThreadWaiter):
                contextvars.Context().run(self._run_batch, slot)
            self._scheduler.hand_over(slot)
        except BaseException as error:
            if not slot.alone:  # A caller that runs alone recovers, and fails nobody else.
                self._scheduler.cut_short(slot, error)
            raise

    def run_alone(self, slot: Slot, item: Item, call: Call) -> None:
        """``run_here`` for the caller's own request. With nothing to join, pad, time or report, it
        needs no ``ModelCall``, which would double the cost of batching to an idle model."""
        scheduler = self._scheduler
        watched = call.timings is not None or call.span is not None or call.deadline is not None
        reported = self._handle.journal.observed or scheduler.batch_events.wanted
        if watched or reported or scheduler.padding is not None:
            return self.run_here(slot)
        call.batched = True
        (context := contextvars.Context()).run(current.set, call)
        try:
            if call.params:
                output = context.run(self._model, item.payload, **call.params)
            else:
                output = context.run(self._model, item.payload)
            if type(output) is CoroutineType:
                output = context.run(self._await, output, call.loop)
        except BaseException as error:
            item.error = error
        else:
            item.error = share_out(output, slot.items, item.rows, scheduler)
        slot.typical = item.error is None
        return scheduler.hand_over(slot)

    def start(self, slot: Slot) -> None:
        self._handle.workers.submit(lambda: self._drive(slot))

    def _drive(self, slot: Slot) -> None:
        try:
            while self._scheduler.next(slot, ThreadWaiter) is not None:
                if slot.pause is None:
                    contextvars.Context().run(self._run_batch, slot)
                else:
                    waiter, until = slot.pause
                    if not waiter.wait(self._handle.clock, until):
                        slot.waited_until = until
        except BaseException as error:
            self._scheduler.abort(slot, error)

    def _run_batch(self, slot: Slot) -> None:
        call = ModelCall(self._scheduler, slot, slot.items)
        if call.ready:
            self._call_model(call)
        if call.should_split:
            for part in Isolation(call):
                self._call_model(part)

    def _call_model(self, call: ModelCall) -> None:
        try:
            output = self._model(call.payload, **call.params)
            if type(output) is CoroutineType:  # As from a lambda around an async function.
                output = self._await(output, loop_of(call.items[0]))
        except BaseException as error:
            call.settle(None, error)
        else:
            call.settle(output, None, on_thread=True)

    def _await(self, coroutine: Any, origin: Loop | None) -> Any:
        """Like an async model's batches, these stay on the first caller's loop while it lives."""
        loops = self._handle.workers.loops
        if self._home is None or self._home.is_closed():
            self._home = loops.own() if self._handle.pinned else origin or loops.for_thread(None)
        return loops.run(coroutine, self._home)[0]
