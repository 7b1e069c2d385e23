"""The less common steps of the fast path, which ``infer`` and ``ainfer`` share."""

from asyncio import get_running_loop
from typing import Any

from inferroute.backends._call import Call, Running, call_of, current
from inferroute.backends._receipt import Assigned
from inferroute.errors import DeadlineError
from inferroute.events._types import ValuesReported
from inferroute.routing._plan import Arm
from inferroute.routing._request import log_failure


async def run_stages(arm: Arm, running: Running, payload: Any, start: float) -> Any:
    """For ``ainfer``. Work in the pool stays in this request, even if its caller leaves."""
    handle, route, key, attributes, params, serial = running
    serial = serial or next(handle.journal.serials)
    call = Call(handle, route, payload, params, key, attributes, serial, start, None, None)
    running[0] = call
    call.loop = loop = get_running_loop()
    if loop is not (loops := handle.workers.loops).of_host:
        loops.note_host(loop)
    outer = current.get()
    try:
        current.set(call)
        return await arm.astages(call, payload)  # type: ignore[misc]
    finally:
        if current.get() is call:  # Not if the garbage collector is closing a dropped task.
            current.set(outer)


def publish_reported(call: Call) -> dict[str, Any]:
    """Return the values themselves."""
    assert call.values is not None
    call.publish(ValuesReported, values=dict(call.values))
    return call.values


def tell_watcher(
    arm: Arm,
    call: Call,
    assigned: Assigned,
    start: float,
    duration: float,
    error: BaseException | None = None,
) -> None:
    """For a request that failed or reported values, which its watcher must see as a ``Call``."""
    assert arm.watcher is not None
    call.assigned, call.started = assigned, start
    try:
        arm.watcher.finish_entered(call, error, duration)
    except Exception:
        log_failure(arm.watcher, call)


def record_failure(
    arm: Arm, start: float | None, running: Running, assigned: Assigned | None, error: BaseException
) -> None:
    handle, late = arm.handle, isinstance(error, DeadlineError)
    handle.annotate(error)
    serial, call = running[5], running[0]
    if call is handle:
        call = call_of(running) if late or assigned is not None else None
    if call is not None:
        # After a deadline or a cancellation, the work may go on, and must stay expired.
        serial, call.answered = call.serial, isinstance(error, Exception) and not late
        if call.values:
            publish_reported(call)
    if start is None:
        return
    duration, serial = handle.clock.monotonic() - start, serial or next(handle.journal.serials)
    if call is not None and late:
        call.publish_timeout(duration)
    handle.journal.record(arm.route, start, duration, type(error).__name__, serial)
    if call is not None and assigned is not None:
        tell_watcher(arm, call, assigned, start, duration, error)
