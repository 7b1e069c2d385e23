"""Ctrl-C, or a task's soft time limit, at any point of a request leaves nothing behind."""

import asyncio
import concurrent.futures
import contextlib
import gc
import itertools
import logging
import sys
import threading
import time

import pytest

from inferroute import Batching, Cache, Guards, Router
from inferroute.backends import Replicas, Retry
from inferroute.errors import BackendError
from inferroute.events import EventBus, RequestStarted, _journal
from inferroute.testing import FakeClock
from tests.support.interrupts import Interrupter, SoftLimit

PATIENCE = 20
pytestmark = pytest.mark.filterwarnings(
    "ignore:coroutine .* was never awaited",
    "ignore::ResourceWarning",
)


def echo(rows):
    if rows == ["bad"]:
        raise BackendError("no", may_have_run=False)
    return rows


async def aecho(rows):
    return echo(rows)


def spell(rows):
    yield from echo(rows)


async def aspell(rows):
    for row in echo(rows):
        yield row


@pytest.fixture(autouse=True)
def quiet(monkeypatch):
    monkeypatch.setattr(logging.getLogger("inferroute"), "disabled", True)
    monkeypatch.setattr(sys, "unraisablehook", lambda _: None)  # Some points are in finalizers.
    gc.disable()  # A collection would move the points, and hide what only it would free.
    yield
    gc.enable()


@pytest.fixture(scope="module")
def other_thread():
    """A lock that the interrupted thread left held may be one that only that thread can take."""
    pool = concurrent.futures.ThreadPoolExecutor(1)
    yield lambda function: pool.submit(function).result(PATIENCE)
    pool.shutdown(wait=False)


def held(router):
    """Everything that some request holds, by name."""
    router._lifecycle._sweep()
    found = {"in flight": router.stats("m").in_flight}
    inventory = router._table.inventory
    for version in [*inventory.serving.values(), *inventory.retiring()]:
        pipeline, name = version.pipeline, version.handle.name
        pool = getattr(version.spec.backend, "_pool", None)
        found |= {
            f"leases of {name}": version.handle.leases,
            f"slots of {name}": pipeline.limit._holders or pipeline._hook_limit._holders,
            f"queue of {name}": pipeline.depth,
            f"batches of {name}": pipeline.batcher and pipeline.batcher._scheduler._slots,
            f"shared calls of {name}": pipeline.cache and pipeline.cache._in_progress,
            f"replicas of {name}": pool and any(each.in_flight for each in pool.replicas),
        }
    return [name for name, amount in found.items() if amount]


def assert_free(router, where):
    deadline = time.monotonic() + PATIENCE / 4
    while (left := held(router)) and time.monotonic() < deadline:
        time.sleep(0.0005)
    assert not left, f"an interrupt at {where} left {left}"


def at_every_point(action, check, *, prepare=lambda: None, step=1, wanted=lambda frame: True):
    """The two kinds of exception take turns, and swap places in a second round."""
    count = 0
    for kinds in ((KeyboardInterrupt, SoftLimit), (SoftLimit, KeyboardInterrupt))[
        : 1 + (step == 1)
    ]:
        for turn in itertools.count():
            prepare()
            interrupter = Interrupter(kinds[turn % 2], turn * step, wanted)
            if not interrupter.run(action):
                break
            check(interrupter.where)
            count += 1
    assert count > 10


def hook(value, _):
    return value


ONE = {"max_concurrency": 1}
SLOW = {"timeout": 900}
BATCHED = {"batching": Batching(max_size=2)}
HEDGE = Retry(idempotent=True, hedge=True, backoff=0)
VERSIONS = {
    "plain": lambda: (echo, {}),
    "limit": lambda: (echo, ONE),
    "pool": lambda: (echo, ONE | SLOW | {"preprocess": hook}),
    "async": lambda: (aecho, ONE),
    "batch alone": lambda: (echo, BATCHED),
    "batch queued": lambda: (echo, BATCHED | SLOW),
    "batch waiting": lambda: (echo, {"batching": Batching(max_size=8, max_wait=1e-4)}),
    "batch async": lambda: (aecho, BATCHED),
    "cache": lambda: (echo, ONE | {"cache": Cache(max_entries=2)}),
    "cache with ttl": lambda: (echo, {"cache": Cache(max_entries=2, ttl=900)}),
    "replicas": lambda: (Replicas([echo, echo], retry=Retry(backoff=0), breaker=None), ONE),
    "fallback": lambda: (echo, ONE | {"fallback": "2"}),
    "hedged": lambda: (Replicas([echo, echo], retry=HEDGE, breaker=None), ONE),
    "batch by length": lambda: (echo, SLOW | {"batching": Batching(length=len)}),
}


@pytest.fixture
def router(inferroute_router):
    return inferroute_router


def add(router, backend, options):
    router.add("m", backend, **{k: v for k, v in options.items() if k != "fallback"})
    if "fallback" in options:
        router.add("m", backend, version="2", **ONE)
        router.add("m", backend, version="1", **options)
    router.start()


@pytest.mark.parametrize(
    ("name", "rows"), [*itertools.product(VERSIONS, [1, "bad"]), ("batch alone", 3)]
)
def test_a_request(router, other_thread, name, rows):
    add(router, *VERSIONS[name]())
    numbers = itertools.count()

    def request():
        with contextlib.suppress(BackendError):
            router.infer("m", ["bad"] if rows == "bad" else [next(numbers)] * rows)

    def check(where):
        assert_free(router, where)
        fresh = [next(numbers)]
        assert router.infer("m", fresh).value == fresh, where
        assert other_thread(lambda: router.infer("m", fresh * 2).value) == fresh * 2, where

    at_every_point(request, check)


@pytest.mark.parametrize("name", ["limit", "batch alone", "cache"])
def test_the_request_that_waits_behind_it_is_answered(router, name):
    main, behind = threading.current_thread(), []
    version = router._table.inventory.serving
    pool = concurrent.futures.ThreadPoolExecutor(1)
    numbers = itertools.count()

    def is_waiting():
        pipeline = version["m", "1"].pipeline
        calls = pipeline.cache._in_progress.values() if pipeline.cache else ()
        return pipeline.depth or any(call.waiters for call in calls)

    def model(rows):
        if threading.current_thread() is main:
            behind.append(pool.submit(router.infer, "m", rows))
            while not is_waiting():
                time.sleep(0.0001)
        return rows

    def outside_model(frame):
        while frame is not None and frame.f_code is not model.__code__:
            frame = frame.f_back
        return frame is None

    def check(where):
        while behind:
            assert behind.pop().exception(PATIENCE) is None or name == "cache", where
        assert_free(router, where)

    add(router, model, VERSIONS[name]()[1])
    at_every_point(
        lambda: router.infer("m", [next(numbers)]),
        check,
        prepare=lambda: check("the end"),
        wanted=outside_model,
    )
    pool.shutdown()


@pytest.mark.parametrize("name", ["batch alone", "batch waiting", "batch async", "batch by length"])
def test_a_request_that_comes_before_the_batcher_has_recovered(router, monkeypatch, name):
    add(router, *VERSIONS[name]())
    scheduler = router._table.inventory.serving["m", "1"].pipeline.batcher._scheduler
    admit, recover = scheduler.admit, scheduler.recover
    main, admitted, behind = threading.current_thread(), threading.Event(), []
    pool = concurrent.futures.ThreadPoolExecutor(1)

    def admit_and_tell(*arguments):
        try:
            return admit(*arguments)
        finally:
            if threading.current_thread() is not main:
                admitted.set()

    def recover_late(items):
        if threading.current_thread() is main:
            admitted.clear()
            behind.append(pool.submit(router.infer, "m", ["behind"], timeout=PATIENCE))
            assert admitted.wait(PATIENCE)
        recover(items)

    def check(where):
        while behind:
            assert behind.pop().result(PATIENCE).value == ["behind"], where
        assert_free(router, where)

    monkeypatch.setattr(scheduler, "admit", admit_and_tell)
    monkeypatch.setattr(scheduler, "recover", recover_late)
    at_every_point(
        lambda: router.infer("m", [1]), check, wanted=lambda frame: "batching" in str(frame)
    )
    pool.shutdown()


STREAMS = {
    "on the caller": (spell, ONE | {"postprocess": hook}),
    "on a thread": (spell, ONE | SLOW),
    "on a loop": (aspell, ONE),
    "fallback": (spell, ONE | {"fallback": "2"}),
}


@pytest.mark.parametrize("ending", ["read", "closed", "dropped", "failed"])
@pytest.mark.parametrize("name", STREAMS)
def test_a_stream(router, other_thread, name, ending):
    add(router, *STREAMS[name])

    def request():
        if ending == "dropped":
            next(router.stream("m", [1, 2]))
            return
        payload = ["bad"] if ending == "failed" else [1, 2]
        with contextlib.suppress(BackendError), router.stream("m", payload) as stream:
            next(stream) if ending == "closed" else list(stream)

    def check(where):
        assert_free(router, where)
        assert other_thread(lambda: list(router.stream("m", [1]))) == [1], where

    at_every_point(request, check, prepare=lambda: assert_free(router, "the end"))


@pytest.mark.parametrize("name", ["limit", "async", "batch alone", "batch async", "cache"])
def test_a_request_from_a_task(router, name):
    add(router, *VERSIONS[name]())
    numbers, tasks = itertools.count(), []

    async def request():
        tasks.append(asyncio.current_task())
        await router.ainfer("m", [next(numbers)])

    def in_the_request(frame):
        """An exception in asyncio's own code can lose any program's callback."""
        ours = frame.f_globals["__name__"].startswith("inferroute")
        ours &= frame.f_code.co_name != "add_done_callback"  # A task calls it, between steps.
        return ours and tasks and asyncio.current_task(loop) is tasks[-1]

    async def follow_up(where):
        await asyncio.to_thread(assert_free, router, where)
        assert (await router.ainfer("m", [where])).value == [where]

    with contextlib.closing(asyncio.new_event_loop()) as loop:
        at_every_point(
            lambda: loop.run_until_complete(request()),
            lambda where: loop.run_until_complete(follow_up(where)),
            wanted=in_the_request,
        )
        loop.run_until_complete(loop.shutdown_default_executor())


@pytest.mark.parametrize("options", [(aecho, BATCHED), (echo, BATCHED | {"inline": True})])
def test_a_batch_that_runs_on_the_interrupted_loop(router, options):
    add(router, *options)
    tasks = []

    async def request(row):
        with contextlib.suppress(KeyboardInterrupt, SoftLimit):  # It may fail with its batch.
            assert (await router.ainfer("m", [row])).value == [row]

    async def requests():
        tasks[:] = [asyncio.create_task(request(row)) for row in range(3)]  # For two batches.
        for _ in range(12):
            await asyncio.sleep(0)

    def in_the_batch(frame):
        ours = frame.f_globals["__name__"].startswith("inferroute")
        while frame is not None and frame.f_code.co_name not in ("_drive", "_run_inline"):
            frame = frame.f_back
        return ours and frame is not None

    async def follow_up(where):
        assert (await router.ainfer("m", [where], timeout=PATIENCE / 4)).value == [where]
        assert not (await asyncio.wait(tasks, timeout=PATIENCE / 4))[1], where
        await asyncio.gather(*tasks)
        await asyncio.to_thread(assert_free, router, where)

    with contextlib.closing(asyncio.new_event_loop()) as loop:
        loop.set_exception_handler(lambda *_: None)
        at_every_point(
            lambda: loop.run_until_complete(requests()),
            lambda where: loop.run_until_complete(follow_up(where)),
            wanted=in_the_batch,
        )
        loop.run_until_complete(loop.shutdown_default_executor())
    gc.collect()  # Here, where a coroutine that was never begun may warn.


def test_the_request_that_starts_the_threads(other_thread):
    routers, before = [], set(threading.enumerate())
    other_thread(int)

    def prepare():
        routers.append(router := Router(events=EventBus()))
        router.add("m", aecho, preprocess=hook, **SLOW)
        router.start()

    def check(where):
        router = routers.pop()
        assert other_thread(lambda: router.infer("m", 1).value) == 1, where
        assert_free(router, where)
        router.close()

    def starting_a_thread(frame):
        while frame is not None and frame.f_code.co_name != "start_thread":
            frame = frame.f_back
        return frame is not None

    at_every_point(
        lambda: routers[-1].infer("m", 1), check, prepare=prepare, wanted=starting_a_thread
    )
    for router in routers:
        router.close()
    for thread in set(threading.enumerate()) - before:
        if thread.name.startswith("inferroute"):
            thread.join(PATIENCE)
            assert not thread.is_alive()


def test_the_last_request_of_a_retired_version(router):
    versions = []

    def replace(rows):
        other = threading.Thread(target=router.add, args=("m", echo), kwargs={"version": "1"})
        other.start()
        other.join()

    def prepare():
        router.add("m", replace, version="1", **ONE)
        versions.append(router._table.inventory.serving["m", "1"])

    def check(where):
        assert_free(router, where)
        assert versions[-1].closed.wait(PATIENCE), where

    router.start()
    at_every_point(
        lambda: router.infer("m", 1),
        check,
        prepare=prepare,
        wanted=lambda frame: versions[-1].handle.retired and "threading" not in str(frame),
    )


def test_a_request_that_helps_with_events(router, other_thread, monkeypatch):
    monkeypatch.setattr(_journal, "HIGH_WATER", 0)
    seen = []
    router.events.subscribe(seen.append, RequestStarted)
    add(router, echo, ONE)

    def check(where):
        other_thread(lambda: router.infer("m", 1, request_id="after"))
        assert other_thread(router.flush), where
        assert seen[-1].request_id == "after", where
        seen.clear()

    at_every_point(lambda: router.infer("m", 1), check)


@pytest.mark.extras
def test_a_traced_request_leaves_no_span_current():
    trace = pytest.importorskip("opentelemetry.trace")
    provider = pytest.importorskip("opentelemetry.sdk.trace").TracerProvider()

    def check(where):
        assert not trace.get_current_span().get_span_context().is_valid, where
        assert_free(router, where)

    with Router(tracer_provider=provider, events=EventBus()) as router:
        router.add("m", echo)
        at_every_point(lambda: router.infer("m", 1), check, step=3)


def test_a_request_with_a_shadow(router, other_thread):
    add(router, echo, {})
    router.add("m", echo, version="2")
    shadow = router.shadow("m", "2")

    def check(where):
        assert other_thread(router.flush), where
        assert_free(router, where)

    at_every_point(lambda: router.infer("m", [1]), check)
    assert router.flush()
    assert shadow.report().pending == 0


@pytest.mark.parametrize("store", [None, "sqlite"])
def test_a_request_and_its_label_in_a_rollout(other_thread, tmp_path, store):
    url = store and f"sqlite:///{tmp_path}/routes.db"
    with Router(store=url, events=EventBus(), clock=None if store else FakeClock()) as router:
        add(router, echo, {})
        router.add("m", echo, version="2")
        rollout = router.rollout("m", "2", steps=(50,), guards=Guards(slowdown=1000))
        router.flush()
        run = router._rollouts._runs.by_endpoint["m"]

        def labelled():
            router.feedback("m", 1.0, receipt=router.infer("m", [1]).receipt)

        def check(where):
            assert_free(router, where)
            other_thread(run.look)
            assert not run.in_flight.requests, where

        def with_a_look():
            run.countdown = 0

        other_thread(labelled)
        at_every_point(labelled, check)
        if store is None:  # The caller then folds and judges the evidence too.
            at_every_point(labelled, check, prepare=with_a_look, step=23)
        assert router.flush()
        assert rollout.report().state == "running"


def test_the_request_that_rolls_a_candidate_back(other_thread):
    def broken(rows):
        raise BackendError("no")

    def prepare():
        """Bring a fresh attempt to the moment of its verdict."""
        router.rollout("m", "2", steps=(50,), retry=True)
        router._rollouts._runs.by_endpoint["m"].verdict = "it fails"
        router._rollouts._runs.by_endpoint["m"].look()

    def verdict():
        run = router._rollouts._runs.by_endpoint["m"]
        router._rollouts._controller.on_outcome(run, urgent=True)

    def check(where):
        assert other_thread(router.flush), where
        assert router.rollouts()["m"].state == "rolled_back", where
        assert {router.infer("m", [1]).version for _ in range(10)} == {"1"}, where
        assert_free(router, where)

    with Router(events=EventBus(), clock=FakeClock()) as router:
        add(router, echo, {})
        router.add("m", broken, version="2")
        at_every_point(verdict, check, prepare=prepare, step=19)
