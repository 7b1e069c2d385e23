"""What the library runs for an async backend runs on the event loop of that backend's callers."""

import asyncio
import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from inferroute import Batching, Router, replay
from inferroute.backends import Backend, Replicas, _loops
from inferroute.control import ModelCache
from inferroute.errors import BackendError, LoadError
from inferroute.events import EventBus
from tests.support.batching import in_thread, until
from tests.support.scripted import ScriptedServer, reply

COMPLETION = {"choices": [{"index": 0, "message": {"role": "assistant", "content": "hello"}}]}
MESSAGES = [{"role": "user", "content": "hi"}]


class Model:
    """Notes the loop of each call. A call with the payload "hang" never ends on the first loop."""

    def __init__(self):
        self.loops = []
        self.hanging = threading.Event()

    async def predict(self, payload):
        self.loops.append(asyncio.get_running_loop())
        if payload == "hang" and self.loops[-1] is self.loops[0]:
            self.hanging.set()
            await asyncio.Event().wait()
        return payload

    async def chunks(self, payload):
        yield await self.predict(payload)


class Owned(Model, Backend):
    async def load(self):
        await self.predict("load")

    async def warm_up(self):
        await self.predict("warm_up")

    async def close(self):
        await self.predict("close")


@pytest.fixture
def router():
    router = Router(events=EventBus())
    yield router
    router.close()


@pytest.fixture
def chat():
    """A backend on one real ``AsyncOpenAI`` client, which keeps its connections open."""
    openai = pytest.importorskip("openai")
    with ScriptedServer(reply(COMPLETION, content_type="application/json")) as server:
        client = openai.AsyncOpenAI(base_url=server.url, api_key="x", max_retries=0, timeout=20)

        async def chat(messages):
            chat.loops.add(asyncio.get_running_loop())
            answer = await client.chat.completions.create(model="m", messages=messages)
            chat.answers += 1
            return answer.choices[0].message.content

        chat.loops, chat.answers, chat.close = set(), 0, client.close
        yield chat


def shadowed(router, live, shadow, **options):
    router.add("m", live, version="1")
    router.add("m", shadow, version="2", **options)
    return router.shadow("m", "2")


async def echo(payload):
    return payload


@pytest.mark.extras
async def test_a_shadow_shares_a_real_client_with_live_requests(router, chat):
    shadow = shadowed(router, chat, chat)
    for _ in range(3):
        results = await asyncio.gather(*(router.ainfer("m", MESSAGES) for _ in range(4)))
        assert [result.value for result in results] == ["hello"] * 4
        assert await router.aflush(30)
    assert (shadow.report().compared, shadow.report().agreed, chat.answers) == (12, 12, 24)
    assert chat.loops == {asyncio.get_running_loop()}
    await chat.close()


@pytest.mark.extras
@pytest.mark.parametrize("start", ["astart", "first request", "start"])
async def test_a_real_client_answers_tasks_and_threads_after_its_warm_up(
    router, chat, start, caplog
):
    router.add("m", chat, warmup=[MESSAGES])
    if start == "astart":
        await router.astart()
    elif start == "start":
        router.start()
    assert (await router.ainfer("m", MESSAGES)).value == "hello"
    assert (await in_thread(router.infer, "m", MESSAGES)).value == "hello"
    (loop,) = chat.loops
    assert (loop is asyncio.get_running_loop()) == (start != "start")
    assert ("router.astart()" in caplog.text) == (start == "start")
    await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(chat.close(), loop))


@pytest.mark.extras
@pytest.mark.parametrize("adding", ["on the loop", "on a thread"])
async def test_a_version_added_while_serving_warms_up_the_live_client(router, chat, adding):
    router.add("m", chat, version="1")
    await router.ainfer("m", MESSAGES)
    if adding == "on the loop":
        router.add("m", chat, version="2", warmup=[MESSAGES])
    else:
        await in_thread(router.add, "m", chat, version="2", warmup=[MESSAGES])
    await until(lambda: chat.answers == 2)
    assert (await router.ainfer("m", MESSAGES, version="2")).value == "hello"
    assert chat.loops == {asyncio.get_running_loop()}
    await chat.close()


@pytest.mark.parametrize(
    "options",
    [{}, {"timeout": 900}, {"batching": Batching()}, {"max_concurrency": 1}, {"method": "chunks"}],
)
@pytest.mark.parametrize(
    "wrap", [lambda f: f, lambda f: lambda rows: f(rows)], ids=["async", "lambda"]
)
async def test_every_kind_of_shadow_runs_on_its_callers_loop(router, options, wrap):
    model, options = Model(), dict(options)
    method = options.pop("method", "predict")
    shadowed(router, echo, wrap(getattr(model, method)), **options)
    if method == "chunks":
        assert [chunk async for chunk in router.astream("m", [1])] == [[1]]
    else:
        await router.ainfer("m", [1])
    assert await router.aflush(30)
    assert model.loops == [asyncio.get_running_loop()]


def test_each_shadow_follows_its_own_caller(router):
    live, shadow = Model(), Model()
    shadowed(router, live, shadow)

    async def ask():
        await router.ainfer("m", 1)
        assert await router.aflush(30)

    with asyncio.Runner() as first, asyncio.Runner() as second:
        for runner in (first, second, first):
            runner.run(ask())
        router.infer("m", 1)
        assert router.flush(30)
    assert shadow.loops == live.loops
    assert len(set(live.loops)) == 3


def test_a_shadow_waits_for_a_loop_that_runs_one_request_at_a_time(router):
    model = Model()
    shadowed(router, echo, model)
    with asyncio.Runner() as runner:
        runner.run(router.ainfer("m", 1))
        runner.run(until(lambda: model.loops))
        assert model.loops == [runner.get_loop()]


@pytest.mark.parametrize("ending", ["ends", "blocks in flush"])
def test_a_shadow_that_loses_its_loop_is_still_compared(router, ending, caplog):
    model = Model()
    shadow = shadowed(router, echo, model)

    async def main():
        await router.ainfer("m", "hang")
        await until(model.hanging.is_set)
        assert ending == "ends" or router.flush(30)

    asyncio.run(main())
    assert router.flush(30)
    assert (shadow.report().agreed, shadow.report().errors) == (1, 0)
    assert ("aflush" in caplog.text) == (ending != "ends")


def test_no_work_begins_on_a_loop_that_is_shutting_down(router):
    model, loops, results = Model(), router._table.workers.loops, []

    async def cleans_up_slowly():
        try:
            await asyncio.Event().wait()
        finally:
            loop = asyncio.get_running_loop()
            results.append(pool.submit(loops.complete, model.predict(1), loop))
            await until(lambda: loops._tasks or results[0].done())
            await asyncio.sleep(0)

    async def main():
        task = asyncio.create_task(cleans_up_slowly())
        await asyncio.sleep(0)
        return task

    with ThreadPoolExecutor() as pool:
        asyncio.run(main())
        assert results[0].result(30) == 1
    assert model.loops == [loops.own()]


@pytest.mark.parametrize("owner", ["host", "router"])
@pytest.mark.parametrize("arrives", range(14))
def test_no_work_begins_at_any_turn_of_a_loops_shutdown(router, owner, arrives):
    """Work that began there would have its async generators closed while it reads them."""
    loops, began, ended = router._table.workers.loops, [], []

    async def work():
        began.append(asyncio.get_running_loop())

    def send(loop):
        for _ in range(2):
            _loops.LoopTask(loops, work, lambda: ended.append(True), loop, patient=True)

    def count_down(turns):
        loop = asyncio.get_running_loop()
        if turns:
            loop.call_soon(count_down, turns - 1)
        else:
            pool.submit(send, loop).result()

    async def cleans_up():
        try:
            await asyncio.Event().wait()
        finally:
            count_down(arrives)
            for _ in range(8):
                await asyncio.sleep(0)

    async def main():
        task = loops.spawn(cleans_up(), list) if owner == "router" else None
        task = task or asyncio.create_task(cleans_up())
        await asyncio.sleep(0)
        return task

    with ThreadPoolExecutor() as pool:
        asyncio.run(main())
    asyncio.run(until(lambda: len(ended) == 2))
    assert began == [loops.own()] * 2


@pytest.mark.parametrize("interrupted", [False, True])
def test_two_sweeps_at_once_end_a_task_once(router, caplog, interrupted):
    loops, ended = router._table.workers.loops, []

    async def work():
        try:
            await asyncio.Event().wait()
        finally:
            loops.sweep()
            if interrupted:
                raise KeyboardInterrupt

    async def begin():
        loops.spawn(work(), lambda: ended.append(True))._log_destroy_pending = False
        await asyncio.sleep(0)

    (loop := asyncio.new_event_loop()).run_until_complete(begin())
    loop.close()
    with contextlib.suppress(KeyboardInterrupt):
        loops.sweep()
    assert (ended, caplog.text) == ([True], "")


def test_a_shadow_is_not_blamed_when_its_clients_loop_has_closed(router):
    hanging, loops = threading.Event(), []

    async def bound(_):
        loops.append(asyncio.get_running_loop())
        if len(loops) > 1:  # It moves a moment before the first loop has closed.
            await until(loops[0].is_closed)
        loops[0].call_soon(hanging.set)
        await asyncio.Event().wait()

    async def main():
        await router.ainfer("m", 1)
        await until(hanging.is_set)

    shadow = shadowed(router, echo, bound)
    asyncio.run(main())
    assert router.flush(30)
    assert (shadow.report().dropped, shadow.report().errors) == (1, 0)


@pytest.mark.parametrize("wrap", [lambda model: model, lambda model: Replicas([model])])
async def test_a_backends_whole_life_is_on_one_loop(router, wrap):
    model = Owned()
    router.add("m", wrap(model), warmup=[0])
    async with router:
        await router.ainfer("m", 1)
        await in_thread(router.infer, "m", 2)
    assert model.loops == [asyncio.get_running_loop()] * 6


@pytest.mark.extras
@pytest.mark.parametrize("options", [{}, {"timeout": 30}])
async def test_models_loaded_on_demand_share_a_real_client(router, chat, options):
    class Tenant(Backend):
        async def predict(self, messages):
            return await chat(messages)

        async def astream(self, messages):
            yield await chat(messages)

    cache = ModelCache(1)
    shadow = shadowed(router, cache.wrap(Tenant()), cache.wrap(Tenant()), **options)
    assert await chat(MESSAGES) == "hello"
    assert (await router.ainfer("m", MESSAGES, **options)).value == "hello"
    assert [chunk async for chunk in router.astream("m", MESSAGES, **options)] == ["hello"]
    assert await router.aflush(30)
    assert (shadow.report().agreed, chat.loops) == (2, {asyncio.get_running_loop()})
    await chat.close()


def test_what_loads_on_demand_with_a_coroutine_outlives_its_callers_loop(router):
    router.add("m", ModelCache(1).wrap(backend := Owned()))
    for number in range(2):
        assert asyncio.run(router.ainfer("m", number)).value == number
    assert len(set(backend.loops)) == 1


async def test_a_backend_replaced_from_the_loop_closes_there(router):
    model = Owned()
    router.add("m", model, version="1")
    await router.astart()
    router.add("m", str, version="1")
    await until(lambda: len(model.loops) == 3)
    assert set(model.loops) == {asyncio.get_running_loop()}


@pytest.mark.parametrize("options", [{}, {"timeout": 900}, {"batching": Batching()}])
def test_a_backend_warmed_up_before_any_caller_stays_on_the_routers_loop(router, options):
    model = Owned()
    for version in "12":
        router.add("m", model, version=version, **options)
    router.start()
    for version in "12":
        assert asyncio.run(router.ainfer("m", [1], version=version)).value == [1]
    router.close()
    assert (len(model.loops), len(set(model.loops))) == (5, 1)


async def test_a_judge_and_a_comparison_run_on_the_callers_loop(router):
    model = Model()

    async def compare(live, shadow):
        return await model.predict(True)

    async def judge(pair):
        return await model.predict((1, 1))

    router.add("m", echo, version="1")
    router.add("m", echo, version="2")
    router.shadow("m", "2", compare=compare, judge=judge)
    await router.ainfer("m", 1)
    assert await router.aflush(30)
    assert model.loops == [asyncio.get_running_loop()] * 2


@pytest.mark.extras
async def test_a_replay_shares_a_real_client_with_live_requests(router, chat, tmp_path):
    router.add("m", chat)
    with router.record(tmp_path / "m.rec"):
        await router.ainfer("m", MESSAGES)
    report = await in_thread(replay, tmp_path / "m.rec", router)
    assert (report.same, (await router.ainfer("m", MESSAGES)).value) == (1, "hello")
    assert chat.loops == {asyncio.get_running_loop()}
    await chat.close()


async def test_a_hooks_nested_request_runs_on_the_outer_callers_loop(router):
    model = Model()
    router.add("inner", model)
    router.add("outer", str, preprocess=lambda value, context: context.infer("inner", value).value)
    await router.ainfer("outer", 1)
    assert model.loops == [asyncio.get_running_loop()]


async def test_a_warm_up_that_must_wait_for_the_loop_logs_its_failure(router, caplog):
    async def broken(_):
        raise OSError("no model")

    router.add("m", echo, version="1")
    await router.ainfer("m", 0)
    with pytest.raises(LoadError, match="no model"):
        await in_thread(router.add, "m", broken, version="2", warmup=[0])
    router.add("m", broken, version="2", warmup=[0])
    await until(lambda: "the warm-up of 'm@2' failed" in caplog.text)


async def test_a_loop_that_waits_for_a_thread_does_not_deadlock(router, monkeypatch):
    monkeypatch.setattr(_loops, "_SECONDS_TO_BEGIN", 0.01)
    router.add("m", Owned())
    await router.astart()
    with ThreadPoolExecutor() as pool:
        pool.submit(router.add, "m", Owned(), version="2").result(30)
        assert pool.submit(router.infer, "m", 1).result(30).value == 1
    router.close()


@pytest.mark.parametrize("ending", ["ends", "blocks"])
def test_a_threads_request_fails_if_its_loop_is_lost_midway(router, ending, monkeypatch):
    monkeypatch.setattr(_loops, "_SECONDS_TO_GO_ON", 0.01 if ending == "blocks" else 1000)
    monkeypatch.setattr(_loops, "_SECONDS_TO_BEGIN", 1000)
    model = Model()
    router.add("m", model, warmup=[0])

    async def main():
        await router.astart()
        request = pool.submit(router.infer, "m", "hang")
        await until(model.hanging.is_set)
        assert ending == "ends" or request.exception(30)
        return request

    with ThreadPoolExecutor() as pool:
        error = asyncio.run(main()).exception(30)
    assert isinstance(error, BackendError)
    assert "event loop" in str(error)
    assert router.infer("m", 1).value == 1
