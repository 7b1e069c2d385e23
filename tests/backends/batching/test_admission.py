"""Refusing at the door, and what the batcher learns in order to do so."""

import threading
import time

import pytest

from inferroute import Batching, Router
from inferroute.backends.batching._forecast import Forecast
from inferroute.errors import OverloadedError
from inferroute.events import RequestRefused
from inferroute.testing import FakeBackend
from tests.support.batching import LONG, outcomes, until


async def teach(rig, seconds, payload, times=3):
    rig.model.latency = seconds
    for _ in range(times):
        await rig.ask(payload)
        await rig.idle()
    rig.model.latency = 0


async def test_a_full_queue_refuses(rig):
    rig.serve(batching=Batching(), max_queue=2)
    first, second, refused = await rig.together([[1], [2], [3]])
    assert (first, second) == ([1], [2])
    assert isinstance(refused, OverloadedError)
    [event] = rig.events(RequestRefused)
    assert (event.cause, event.retry_after) == ("queue_full", refused.retry_after)
    assert refused.retry_after > 0


async def test_a_request_that_cannot_meet_its_deadline_is_refused(rig):
    rig.serve(batching=Batching(max_size=2))
    await teach(rig, LONG, [0, 0])
    async with rig.busy():
        ahead = [await rig.queue([n, n]) for n in range(3)]
        with pytest.raises(OverloadedError, match="after the deadline") as refusal:
            await rig.ask([7], timeout=4 * LONG, request_id="hasty")
        patient = await rig.queue([8], timeout=6 * LONG)
    assert (await outcomes([*ahead, patient]))[-1] == [8]
    assert [7] not in rig.batches
    # Half a batch in flight, three ahead and its own, with a margin.
    assert refusal.value.retry_after == pytest.approx((4.5 * 1.15 - 4) * LONG)
    [event] = rig.events(RequestRefused)
    assert (event.cause, event.request_id) == ("deadline", "hasty")


async def test_a_refusal_is_repeated_only_while_it_holds(rig):
    async def hint(rows, timeout):
        with pytest.raises(OverloadedError) as refusal:
            await rig.ask(rows, timeout=timeout * LONG)
        return refusal.value.retry_after / LONG

    rig.caller = "task"  # A thread cannot be cancelled, and has no shortcut to a refusal.
    rig.serve(batching=Batching(max_size=2))
    await teach(rig, LONG, [0, 0])
    async with rig.busy():
        ahead = [await rig.queue([n, n]) for n in range(3)]
        first = await hint([7], 4)
        assert [await hint([7], 4), await hint([7], 3)] == pytest.approx([first, first + 1])
        urgent = await rig.queue([8], timeout=4 * LONG, priority=1)
        for task in ahead:
            task.cancel()
        await outcomes(ahead)
        later = await rig.queue([9], timeout=4 * LONG)
    assert await outcomes([urgent, later]) == [[8], [9]]
    assert len({event.request_id for event in rig.events(RequestRefused)}) == 3


@pytest.mark.parametrize("rows", [[3], [3, 3]], ids=["same batch", "next batch"])
async def test_a_refusal_is_not_repeated_while_the_model_waits_for_a_batch_to_fill(rig, rows):
    rig.serve(batching=Batching(max_size=4, max_wait=100 * LONG))
    await teach(rig, LONG, [0] * 4)
    with rig.model.hold():
        running = rig.send([1] * 4)
        await until(lambda: [1] * 4 in rig.batches)
        waiting = await rig.queue([2] * 3)
        with pytest.raises(OverloadedError):
            await rig.ask(rows, timeout=1.5 * LONG)
    await running
    await until(lambda: rig.pipeline.batcher._scheduler._collector)
    later = rig.send(rows, timeout=1.5 * LONG)
    await until(lambda: later.done() or waiting.done())
    rig.pipeline.drain()
    assert await outcomes([waiting, later]) == [[2] * 3, rows]


async def test_a_refusal_is_not_repeated_to_a_caller_just_answered(task_rig, monkeypatch):
    def held_up(*arguments):  # As a thread is, once it has woken an event loop.
        go_on.wait(30)
        return next_batch(*arguments)

    rig, go_on = task_rig, threading.Event()
    rig.serve(batching=Batching())
    await teach(rig, LONG, [0])
    scheduler = rig.pipeline.batcher._scheduler
    next_batch = scheduler.next
    async with rig.busy():
        with pytest.raises(OverloadedError):
            await rig.ask([1], timeout=1.5 * LONG)
        monkeypatch.setattr(scheduler, "next", held_up)
    later = await rig.queue([2], timeout=1.5 * LONG)
    go_on.set()
    assert await outcomes([later]) == [[2]]


@pytest.mark.parametrize("slow_calls", [1, 5])
async def test_an_idle_batcher_refuses_nothing(rig, slow_calls):
    rig.serve(batching=Batching())
    await teach(rig, 100 * LONG, [0], slow_calls)
    assert await rig.ask([1], timeout=LONG) == [1]


async def test_a_slow_first_call_teaches_nothing(rig):
    rig.serve(batching=Batching())
    await teach(rig, 100 * LONG, [0], 1)
    assert await rig.together([[1], [2]], timeout=LONG) == [[1], [2]]


def taught(samples):
    forecast = Forecast()
    for load, seconds in [(1, 99), *samples]:
        forecast.observe(load, seconds)
    return forecast


def test_the_forecast_finds_the_line_despite_a_stall():
    loads = [0.1, 0.1, 0.1, 0.9, 0.9, 0.9, 0.9]
    forecast = taught([(load, 2 + 3 * load) for load in loads] + [(0.9, 500)])
    assert [forecast.seconds(0.5), forecast.seconds(1)] == pytest.approx([3.5, 5])


def test_the_forecast_errs_low_outside_what_it_has_seen():
    forecast = taught([(0.5, 4)] * 3)
    assert [forecast.seconds(0.25), forecast.seconds(1)] == [2, 4]


def test_the_forecast_follows_a_model_that_gets_faster():
    assert taught([(1, 10)] * 50 + [(1, 1)] * 8).seconds(1) == 1


async def test_an_unbatched_request_needs_time_for_its_own_call_too(rig):
    rig.serve(max_concurrency=1)
    await teach(rig, LONG, [0], 20)
    async with rig.busy():
        # It would get its turn in time, and then waste it.
        with pytest.raises(OverloadedError, match="would take about"):
            await rig.ask([1], timeout=1.5 * LONG)
        patient = await rig.queue([2], timeout=3 * LONG)
    assert (await patient).value == [2]


async def test_on_a_fake_clock_later_batches_cannot_make_an_answer_late(rig, monkeypatch):
    rig.serve(batching=Batching(max_size=1))
    workers = rig.router._table.workers
    submit = workers.submit

    def slow_to_start(work):
        submit(lambda: (time.sleep(0.05), work()))

    async with rig.busy():
        requests = [await rig.queue([0], timeout=50)]
        requests += [await rig.queue([n]) for n in range(1, 10)]
        rig.model.latency = 10
        monkeypatch.setattr(workers, "submit", slow_to_start)
    assert await outcomes(requests) == [[n] for n in range(10)]


async def test_callers_of_a_slow_model_are_woken_while_full_batches_wait():
    async with Router() as router:
        router.add("m", FakeBackend(latency=0.005), batching=Batching(max_size=2))
        requests = [router.ainfer("m", [n], timeout=30) for n in range(20)]
        assert await outcomes(requests) == [[n] for n in range(20)]
