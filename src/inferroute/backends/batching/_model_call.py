"""One call to a batched model: joining the requests' rows, and sharing out the output."""

import contextlib
import itertools
from collections.abc import Mapping
from typing import Any

from inferroute._runtime._clock import SYSTEM_CLOCK
from inferroute.backends._call import Call, Running, current
from inferroute.backends._statuses import classed
from inferroute.backends.batching._containers import NotRowsError, cut, is_flat, join, measure
from inferroute.backends.batching._items import ROWS_HINT, Item, fail, wake
from inferroute.backends.batching._reported import share_reported
from inferroute.backends.batching._resuming import WAITING
from inferroute.backends.batching._scheduler import Scheduler, Slot
from inferroute.errors import BackendError, ClosedError, DeadlineError, OverloadedError
from inferroute.events._types import BatchFinished
from inferroute.events.tracing._spans import RequestSpan, start_batch_span

_SLOW_MODEL_SECONDS = 0.001


class ModelCall:
    """Some or all of a slot's items, joined. Build it in a context that belongs to no caller.

    If it is ``ready``, a runner calls ``model(payload, **params)`` and then ``settle``. It is not
    if all its callers have left, or their payloads cannot be joined.
    """

    ready = False
    unjoinable = False
    should_split = False
    """Its items have no outcome yet, and must be run in smaller groups."""
    rows_at_fault = False
    """The model raised an error that a single request may have caused."""
    error: BaseException | None = None
    """Kept only for ``isolate``, which takes it."""
    _span: Any = None
    _running: Running

    def __init__(self, scheduler: Scheduler, slot: Slot, items: list[Item]) -> None:
        self.scheduler = scheduler
        self.slot = slot
        self._whole = items is slot.items
        handle = scheduler.handle
        now = self._started = handle.clock.monotonic()
        live: list[Item] = []
        traced: list[tuple[Item, Call]] = []
        deadlines, rows = [], 0
        for item in items:
            if item.settled or item.state is not WAITING:
                continue
            if (call := item.call) is not None:
                if (deadline := call.deadline) is not None:
                    if deadline <= now:
                        fail([item], call.expired())
                        continue
                    deadlines.append(deadline)
                    call.stage = "model"
                if call.timings is not None or call.span is not None:
                    traced.append((item, call))
            live.append(item)
            rows += item.rows
        self.items, self._traced, self._rows = live, traced, rows
        if not live:
            return
        call, self.payload = traced[0][1] if traced else live[0].call, live[0].payload
        self.params: Mapping[str, Any] = (call and call.params) or {}
        if len(live) > 1:
            try:
                self.payload = _join(live, rows, scheduler)
            except Exception:
                # The model has seen nothing, so splitting is safe even with isolate=False.
                self.unjoinable = self.should_split = True
                return
        self._call = call
        if call is None:
            self._running = [handle, None, None, None, None, None]
            current.set(self._running)
        else:
            if (merged := len(live) > 1) or call.parts > 1:
                # The batch is a request of its own, with the last deadline.
                last = max(deadlines) if len(deadlines) == len(live) else None
                first = call
                call = self._call = Call(
                    *(handle, first.route, self.payload, first.params, None, None),
                    *(first.serial, now, last, None),
                )
                call.priority, call.shared = first.priority, True
                if not merged:
                    call.key, call.span, call.parent = first.key, first.span, first.parent
                    call.loop = first.loop
            call.batched = True
            current.set(call)
        if traced:
            self._span = start_batch_span(handle.name, [each.span for _, each in traced], rows=rows)
            if self._span is not None and call is not None and len(live) > 1:
                tracer = next(each.span.tracer for _, each in traced if each.span is not None)
                call.span = RequestSpan(self._span.span, tracer)  # For a remote backend's spans.
        self.ready = True

    def settle(self, output: Any, error: BaseException | None, *, on_thread: bool = False) -> None:
        """Give each item its outcome, unless running fewer of them together may help."""
        items, slot, scheduler = self.items, self.slot, self.scheduler
        handle = scheduler.handle
        started, ended = self._started, handle.clock.monotonic()
        batch = self._call or self._running[0]
        if batch is not handle and batch is not items[0].call and batch.values:
            share_reported(batch.values, items, failed=error is not None)
        if error is None:
            error = share_out(output, items, self._rows, scheduler)
            if type(error) is _UntrimmedError:
                self.unjoinable = self.should_split = scheduler.batching.isolate
                error = None if self.should_split else BackendError(*error.args)
        elif _may_be_one_request(error):
            self.rows_at_fault = True
            self.should_split = len(items) > 1 and scheduler.batching.isolate
        if self._span is not None or handle.journal.observed or scheduler.batch_events.wanted:
            self.report(error)
        if self.should_split or not self._whole:
            self.error = error
            if self.should_split:
                return
        for item, call in self._traced:
            if call.timings is not None and not item.settled:
                call.timings += [("queue", item.queued, started), ("model", started, ended)]
        slot.answering, scheduler.refused = self._whole, None
        if error is not None:
            fail(items, error)
            return
        slot.typical = self._whole
        if slot.alone:
            items[0].settled = True  # Its caller is running this, so there is nobody to wake.
            return
        if batch is not handle and batch is not items[0].call:
            batch.answered = True
        # Waking a loop gives it the GIL, and the model would stand idle while the loop serves these
        # callers. So with a full batch waiting, another thread wakes them once that has begun.
        # A fake clock could pass their deadlines before that thread runs.
        if (
            on_thread
            and ended - started > _SLOW_MODEL_SECONDS
            and scheduler.queue.lanes
            and scheduler.queue.total_load >= 1
            and len(items) == len(slot.items)
            and handle.clock is SYSTEM_CLOCK
        ):
            with contextlib.suppress(RuntimeError):
                handle.workers.submit(lambda: wake(items))
                return
        wake(items)

    def report(self, error: BaseException | None) -> None:
        """End the batch's span, and publish its event."""
        handle, started = self.scheduler.handle, self._started
        if self._span is not None:
            self._span.end(error)
        if handle.journal.observed or self.scheduler.batch_events.wanted:
            handle.publish(
                BatchFinished,
                rows=self._rows,
                requests=len(self.items),
                wait=started - self.items[0].queued,
                duration=handle.clock.monotonic() - started,
                error=None if error is None else type(error).__name__,
            )


class _UntrimmedError(BackendError):
    """It cannot be told which part of the output is padding. Smaller batches will show."""


def share_out(
    output: Any, items: list[Item], rows: int, scheduler: Scheduler
) -> BackendError | None:
    """Give each item its own rows of the output, or return why that cannot be done."""
    if type(output) is list and len(output) == rows and is_flat(output):
        start = 0  # The commonest output, in a third of the time that `cut` takes.
        for item in items:
            item.value = output[start : (start := start + item.rows)]
        return None
    if not rows:
        items[0].value = output
        return None
    axis, name = scheduler.batching.output_axis, scheduler.handle.name
    try:
        if (count := measure(output, axis)[0]) != rows:
            return BackendError(
                f"{name} returned {count} rows for a batch of {rows}; a batched model "
                "must return one row for each input row, in order (arrays along output_axis), "
                "and several outputs as a tuple or a dict"
            )
        edges = itertools.accumulate([item.rows for item in items], initial=0)
        values = cut(output, list(itertools.pairwise(edges)), axis)
        if (padding := scheduler.padding) is not None:
            trimmed = padding.trim(items[0].lane, [item.payload for item in items], values)
            if trimmed is None:
                return _UntrimmedError(
                    f"an output of {name} does not have the length of one padded input, "
                    "so it cannot be trimmed; allow isolate, or pad in the model"
                )
            values = trimmed
    except NotRowsError as problem:
        return BackendError(
            f"{name} batches its requests, but its output cannot be shared out: {problem}. "
            f"Return {ROWS_HINT}"
        )
    except Exception as cause:
        error = BackendError(f"cutting the output of {name} raised {type(cause).__name__}")
        error.__cause__ = cause
        return error
    for item, value in zip(items, values, strict=True):
        item.value = value
    return None


def _join(items: list[Item], rows: int, scheduler: Scheduler) -> Any:
    payloads = [item.payload for item in items]
    if scheduler.padding is not None:
        payloads = scheduler.padding.pad(items[0].lane, payloads)
    payload = join(payloads, scheduler.batching.input_axis)
    if type(payload) is list and len(payload) != rows:
        raise ValueError("a caller changed its list while it waited")
    return payload


def _may_be_one_request(error: BaseException) -> bool:
    """False for failures that no row can have caused, which more calls would only make worse."""
    error = classed(error)
    if isinstance(error, BackendError):
        return error.may_have_run and error.status not in (502, 503, 504)
    return isinstance(error, Exception) and not isinstance(
        error, OverloadedError | DeadlineError | ClosedError
    )
