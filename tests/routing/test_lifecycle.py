import asyncio
import gc
import subprocess
import sys
import textwrap
import threading

import pytest

from inferroute import Router
from inferroute.backends import Backend
from inferroute.errors import ClosedError
from inferroute.events import EventBus, RequestFinished, RoutingChanged
from inferroute.routing._service import Service
from inferroute.testing import FakeBackend
from tests.support.calling import eventually, in_thread


def run(code, *arguments):
    command = [sys.executable, "-W", "ignore", "-c", textwrap.dedent(code), *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=60)


def test_the_library_is_a_quiet_guest():
    done = run("""
        import logging, sys, threading
        opened = []
        sys.addaudithook(lambda name, _: name.startswith("socket.") and opened.append(name))
        import inferroute
        router = inferroute.Router()
        router.add("m", str, batching=inferroute.Batching(max_size=4))
        heavy = ("numpy", "opentelemetry.sdk", "pytest", "redis", "sqlite3", "sklearn", "pandas")
        print([name for name in heavy if name in sys.modules], threading.active_count(), opened,
              logging.getLogger().handlers, logging.getLogger("inferroute").handlers)
    """)
    assert (done.stdout, done.stderr) == ("[] 1 [] [] []\n", "")


def test_no_class_takes_the_shared_lock_of_a_cached_property():
    # On Python 3.11, a child that is forked while a thread computes one waits for ever.
    done = run("""
        import functools, sys, inferroute.control.state._declared
        for module in [each for name, each in sys.modules.items() if name.startswith("inferroute")]:
            for cls in [each for each in vars(module).values() if isinstance(each, type)]:
                for name, member in vars(cls).items():
                    assert not isinstance(member, functools.cached_property), (cls, name)
    """)
    assert done.returncode == 0, done.stderr


def test_a_forked_child_loads_again_and_closes_only_its_own():
    done = run("""
        import os, threading
        from inferroute import Router
        from inferroute.backends import Backend
        from inferroute.events import RequestFinished

        class Model(Backend):
            def load(self):
                self.pid = os.getpid()
            async def predict(self, x):
                return self.pid
            def close(self):
                print("closed own:", self.pid == os.getpid(), flush=True)

        router, seen = Router(), []
        router.events.subscribe(seen.append, RequestFinished)
        router.add("m", Model())
        first = router.infer("m", 0)
        reader, writer = os.pipe()
        with router._table.lock:
            child = os.fork()
        if child == 0:
            seen.clear()
            print(router.ready(), router.stats("m").requests)
            result = router.infer("m", 0, timeout=30)
            router.flush()
            print(result.value == os.getpid(), len(seen))
            os.write(writer, result.request_id.encode())
            router.close()
            os._exit(0)
        os.waitpid(child, 0)
        result = router.infer("m", 0)
        print(result.value == os.getpid(), result.request_id != os.read(reader, 32).decode())
    """)
    assert done.stdout.splitlines() == ["False 0", "True 1", "closed own: True", "True True"], done


def test_close_lets_accepted_requests_finish_with_their_nested_calls(router):
    outer = FakeBackend(lambda x: router.infer("inner", x).value)
    router.add("outer", outer)
    router.add("inner", str)
    with outer.hold():
        request = in_thread(router.infer, "outer", 1)
        outer.wait_for_calls()
        closing = in_thread(router.close)
        eventually(lambda: not router.ready())
        with pytest.raises(ClosedError):
            router.infer("inner", 1)
    closing.result(20)
    assert (request.result(20).value, outer.closes) == ("1", 1)


@pytest.mark.parametrize("asynchronous", [False, True])
def test_close_returns_by_its_deadline_and_a_busy_model_closes_later(router, asynchronous):
    busy, idle = FakeBackend(asynchronous=asynchronous), FakeBackend()
    router.add("busy", busy)
    router.add("idle", idle)
    with busy.hold():
        request = in_thread(router.infer, "busy", 1)
        busy.wait_for_calls()
        router.close(timeout=0.01)
        eventually(lambda: idle.closes == 1)
        assert busy.closes == 0
    assert request.result(20).value == 1
    eventually(lambda: busy.closes == 1)


async def test_the_async_twins_leave_no_thread_and_the_bus_open():
    before = set(threading.enumerate())
    with EventBus() as bus:
        seen = []
        bus.subscribe(seen.append, RequestFinished)
        async with Router(name="shop", events=bus) as router:
            router.add("blocking", FakeBackend())
            router.add("async", FakeBackend(asynchronous=True))
            router.infer("async", 0)
            await asyncio.gather(*(router.ainfer("blocking", 0) for _ in range(20)))
            assert await router.aflush()
            assert (len(seen), seen[0].router) == (21, "shop")
        bus.publish(seen[0])
        assert bus.flush()
        assert len(seen) == 22
    eventually(lambda: set(threading.enumerate()) <= before)


async def test_starting_does_not_block_the_loop(router):
    turned = threading.Event()
    backend = FakeBackend()
    backend.load = lambda: turned.wait(20) or 1 / 0
    router.add("m", backend)
    asyncio.get_running_loop().call_soon(turned.set)
    assert (await router.ainfer("m", 1)).value == 1


def test_a_dropped_router_closes_its_models():
    backend, router = FakeBackend(), Router()
    router.add("m", backend)
    router.infer("m", 0)
    del router
    gc.collect()
    eventually(lambda: backend.closes == 1)


def test_a_broken_service_or_watcher_changes_no_answer(router, caplog):
    class Broken(Service):
        def tick(self, *_):
            raise RuntimeError

        begin = tick

        def watcher(self, route):
            return self

    router._table.services.append(Broken())
    router.add("m", str)
    assert router.infer("m", 1).value == "1"
    assert router.flush()
    assert "carries on" in caplog.text


def test_percentiles_and_totals_outlive_a_removed_version(router, inferroute_clock):
    for version in "12":
        router.add("m", inferroute_clock.advance, version=version)
    for number in range(1, 1001):
        router.infer("m", number / 1000, version="12"[number % 2])
    router.remove("m", "2")
    stats = router.stats("m")
    assert (stats.requests, router.stats("m", "1").requests) == (1000, 500)
    assert (stats.p50, stats.p99) == pytest.approx((0.5, 0.99), rel=0.025)
    router.remove("m")
    router.add("m", str)
    assert router.stats("m").requests == 0


def test_a_close_that_was_interrupted_can_be_finished(router):
    class Interrupts(Service):
        def close(self, timeout):
            raise KeyboardInterrupt

    class Closes(Service):
        def close(self, timeout):
            closed.append(self)

    closed = []
    router._table.services += [Interrupts(), Closes()]
    with pytest.raises(KeyboardInterrupt):
        router.close()
    router.close()
    router.close()
    assert len(closed) == 1


def test_a_model_that_is_loading_at_the_close_is_closed_and_leaves_no_thread():
    class Late(Backend):
        async def load(self):
            loading.set()
            await asyncio.to_thread(proceed.wait, 20)

        async def close(self):
            closed.set()

        predict = str

    loading, proceed, closed = threading.Event(), threading.Event(), threading.Event()
    before = set(threading.enumerate())
    with Router(events=EventBus()) as router:
        adding = in_thread(router.add, "m", Late())
        assert loading.wait(20)
    proceed.set()
    with pytest.raises(ClosedError):
        adding.result(20)
    assert closed.wait(20)
    eventually(lambda: set(threading.enumerate()) <= before)


async def test_a_start_that_gets_no_thread_can_be_tried_again(router, monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    router.add("m", str)
    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", refuse)
        with pytest.raises(RuntimeError, match="new thread"):
            await router.astart()
    assert (await router.ainfer("m", 1, timeout=20)).value == "1"


def test_a_lone_event_arrives_though_its_sink_got_no_thread_at_first(monkeypatch):
    def refuse_once(*_):
        monkeypatch.undo()
        raise RuntimeError("can't start new thread")

    with EventBus() as bus, Router(events=bus) as router:
        heard = threading.Event()
        bus.subscribe(lambda _: heard.set(), RoutingChanged)
        monkeypatch.setattr("inferroute.events._subscription.start_thread", refuse_once)
        router.add("m", str)
        assert heard.wait(10)


def test_flush_and_close_take_any_finite_timeout(router, inferroute_backend):
    router.add("m", inferroute_backend)
    router.infer("m", 0)
    assert router.flush(1e300)
    router.close(1e300)
    assert inferroute_backend.closes == 1
