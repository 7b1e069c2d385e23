"""Priority, through both the batcher's queue and a concurrency limit's."""

import asyncio
import random

import pytest

from inferroute import Batching, Cache, current_context
from inferroute.errors import InvalidInputError, OverloadedError
from inferroute.events import RequestRefused
from tests.support.batching import LONG, Rig, outcomes

QUEUES = {
    "batcher": {"batching": Batching(max_size=1)},
    "by length": {"batching": Batching(max_size=1, length=len)},
    "limit": {"max_concurrency": 1},
}


@pytest.fixture(params=["task", "thread"])
async def rig(request):
    rig = Rig(request.param)
    yield rig
    await rig.close()


@pytest.fixture(params=QUEUES)
def queue(request):
    return QUEUES[request.param]


async def line_up(rig, priorities, **options):
    """Request number n has the payload [n]. Return each one's outcome."""
    async with rig.busy():
        requests = [await rig.queue([n], priority=p, **options) for n, p in enumerate(priorities)]
    return await outcomes(requests)


async def test_higher_goes_first_and_equals_in_order(rig, queue):
    rig.serve(**queue)
    assert await line_up(rig, [-1, 0, 5, 0, -1, 5, 10**30]) == [[n] for n in range(7)]
    assert rig.batches == [[6], [2], [5], [1], [3], [0], [4]]


async def test_the_oldest_of_the_lower_gets_one_turn_in_ten(rig, queue):
    rig.serve(**queue)
    await line_up(rig, [-2, -1, -2] + [0] * 30)
    assert [rig.batches.index([n]) for n in range(3)] == [9, 19, 29]


async def test_a_full_queue_refuses_the_newest_of_the_lowest(rig, queue):
    rig.serve(max_queue=3, **queue)
    async with rig.busy():
        requests = [await rig.queue([n], priority=p) for n, p in enumerate([-1, -1, 0])]
        for number, priority, refused in [(3, -1, 3), (4, 0, 1), (5, 1, 0), (6, 0, 6), (7, 1, 4)]:
            requests.append(rig.send([number], priority=priority))
            with pytest.raises(OverloadedError, match="max_queue"):
                await requests[refused]
    await outcomes(requests)
    assert rig.batches == [[5], [7], [2]]
    assert [event.cause for event in rig.events(RequestRefused)] == ["queue_full"] * 5
    await rig.idle()
    assert rig.router.stats("m").errors == 5


async def test_a_deadline_is_not_refused_for_the_work_that_it_will_pass(rig, queue):
    rig.serve(**queue).latency = 10
    for _ in range(17):
        await rig.ask([0])
    await rig.idle()
    async with rig.busy():
        bulk = [await rig.queue([0], priority=-1, timeout=LONG) for _ in range(20)]
        late, query = [await rig.queue([1], priority=p, timeout=50) for p in (-1, 0)]
    *_, refused, answered = await outcomes([*bulk, late, query])
    assert (type(refused), answered) == (OverloadedError, [1])


async def test_a_query_passes_a_large_request_which_keeps_its_place_once_begun(rig):
    model = rig.serve(batching=Batching(max_size=2), max_queue=1)
    with model.hold():
        bulk = rig.send(list(range(200)), priority=-1)
        await model.await_calls(1)
        with pytest.raises(OverloadedError):
            await rig.send(["query"])
    assert (await bulk).value == list(range(200))
    async with rig.busy():
        bulk = await rig.queue(list(range(200)), priority=-1)
        query = rig.send(["query"])
        with pytest.raises(OverloadedError):
            await bulk
    assert ((await query).value, len(rig.batches)) == (["query"], 101)


async def test_a_query_does_not_wait_in_the_cache_for_bulk_work(rig):
    rig.serve(max_concurrency=1, cache=Cache())
    async with rig.busy():
        requests = [await rig.queue([n], priority=p) for n, p in [(0, -1), (1, -1), (1, 0)]]
    await asyncio.gather(*requests)
    assert rig.batches[0] == [1]


def test_priority_reaches_fallbacks_and_nested_calls(inferroute_router):
    router = inferroute_router
    router.add("inner", lambda _: current_context()._priority)
    router.add("m", lambda x: current_context().infer("inner", x).value, version="1")
    router.add("m", lambda _: 1 / 0, version="2", fallback="1")
    router.promote("m", "2")
    assert router.infer("m", 0, priority=-3).value == next(router.stream("m", 0, priority=-3)) == -3


@pytest.mark.parametrize("priority", ["high", 1.5, True, float("nan")])
def test_a_priority_is_a_whole_number(inferroute_router, priority):
    inferroute_router.add("m", str)
    with pytest.raises(InvalidInputError, match="priority is a whole number"):
        inferroute_router.infer("m", 0, priority=priority)


@pytest.mark.parametrize(
    "options",
    [
        {"max_concurrency": 2},
        {"batching": Batching(max_size=4, max_in_flight=2)},
        {"batching": Batching(max_size=4, length=max, max_cost=150, max_wait=0.001)},
    ],
)
async def test_mixed_priorities_sizes_and_cancellations_leave_nothing_behind(options):
    rig, rng, sent = Rig(), random.Random(0), []
    model = rig.serve(max_queue=12, **options)

    async def send_many(count):
        for _ in range(count):
            payload = [rng.randint(1, 99) for _ in range(rng.choice([1, 1, 2, 9]))]
            sent.append((payload, rig.send(payload, priority=rng.randint(-2, 2))))
            if rng.random() < 0.2:
                rng.choice(sent[-20:])[1].cancel()
            await asyncio.sleep(rng.choice([0] * 15 + [0.002]))

    with model.hold():  # So the queue fills, however fast the machine is.
        await send_many(60)
    await send_many(540)
    ended = await asyncio.wait_for(outcomes([request for _, request in sent]), 60)
    for (payload, _), outcome in zip(sent, ended, strict=True):
        assert outcome == payload or isinstance(outcome, OverloadedError | asyncio.CancelledError)
    assert {list, OverloadedError} <= set(map(type, ended))
    await rig.idle()
    assert rig.pipeline.depth == 0
    await rig.close()
