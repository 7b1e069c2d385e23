"""Several routers on one SQLite store, each standing for a worker."""

import random
import signal
import subprocess
import sys
import threading

import pytest

from inferroute import Guards, Router
from inferroute.control import MemoryStore, SQLiteStore
from inferroute.errors import StoreError
from inferroute.events import EventBus, RoutingChanged
from inferroute.rollouts._run import RolloutRun
from inferroute.rollouts.shadows._shadow_run import describe_shadows
from inferroute.testing import FakeClock
from tests.support.fleet import Line
from tests.support.redis import until
from tests.support.rollouts import Model

QUICK = {"guards": Guards(negligible_error_rate=0.1, min_requests=100), "steps": (20, 50)}


@pytest.fixture
def url(tmp_path):
    return f"sqlite:///{tmp_path}/routes.db"


@pytest.fixture
def worker(make_rig, url):
    """Starts a worker that declares the rollout, as each does at start-up."""
    clock, seeds = FakeClock(), iter(range(1000))

    def start(**settings):
        rig = make_rig(store=url, clock=clock, seed=next(seeds), start=False)
        rig.handle = rig.rollout(**settings)
        rig.router.start()
        assert rig.router.flush(30)
        return rig

    return start


def settle(workers):
    for _ in range(2):
        for rig in workers:
            assert rig.router.flush(30)


def test_evidence_that_no_worker_has_alone_gives_one_verdict_for_all(worker):
    workers = [worker() for _ in range(4)]
    for rig in workers:
        rig.candidate.errors = 1.0
        while rig.candidate.calls < 2 and rig.handle.state == "running":
            rig.send(1)
    settle(workers)
    assert [rig.handle.state for rig in workers] == ["rolled_back"] * 4
    assert [rig.send(100) for rig in workers] == [{"1": 100}] * 4
    verdicts = [[e.message for e in rig.events() if not e.percent] for rig in workers]
    assert verdicts == [[workers[0].handle.report().summary]] * 4


def test_steps_follow_the_pooled_traffic_and_are_taken_once(worker):
    workers = [worker(**QUICK) for _ in range(3)]
    served = 0
    for percent in (50, 100):
        served += sum(rig.send(250)["2"] for rig in workers)
        settle(workers)
        workers[0].clock.advance(60)
        settle(workers)
        assert [rig.handle.percent for rig in workers] == [percent] * 3
    report = workers[2].handle.report()
    assert (report.candidate.requests, report.stable.requests) == (served, 1500 - served)
    assert [entry.what for entry in report.history] == ["started", "advanced", "promoted"]


@pytest.mark.parametrize(("slowdown", "held"), [(1, False), (3, True)])
def test_latency_is_compared_though_each_worker_serves_one_request(make_rig, slowdown, held):
    store, clock = MemoryStore(), FakeClock()
    for seed in range(30):
        rig = make_rig(store=store, clock=clock, seed=seed, start=False, seconds=0.1, noise=0.2)
        rig.candidate.seconds *= slowdown
        rollout = rig.rollout(steps=[50])
        rig.send(1)
        assert rig.router.flush(30)
        rig.router.close()
    assert ("a doubt to be settled (median latency" in rollout.report().summary) == held


def test_a_key_that_fails_in_every_worker_decides_nothing(worker):
    workers = [worker() for _ in range(6)]
    (poison,) = workers[0].keys_on("2", 1)
    for rig in workers:
        rig.candidate.poison = [poison]
        rig.send(200, key=lambda index: index if index % 20 else poison)
    settle(workers)
    report = workers[0].handle.report()
    assert (report.state, report.candidate.errors) == ("running", 60)


def test_evidence_steps_and_pauses_survive_a_restart(worker):
    first = worker(**QUICK)
    served = first.send(700)["2"]
    first.clock.advance(60)
    settle([first])
    first.handle.pause()
    served += first.send(100)["2"]
    first.router.close()
    second = worker(**QUICK)
    report = second.handle.report()
    assert (report.state, report.percent, report.candidate.requests) == ("paused", 50, served)
    assert second.story() == []


@pytest.mark.parametrize(
    ("errors", "state", "serving"), [(1, "rolled_back", "1"), (0, "promoted", "2")]
)
def test_a_restart_undoes_no_verdict(worker, errors, state, serving):
    first = worker(**QUICK)
    first.candidate.errors = errors
    for _ in range(2):
        first.send(700)
        first.clock.advance(60)
        settle([first])
    before = first.handle.report()
    first.router.close()
    second = worker(**QUICK, retry=True)
    assert second.send(200) == {serving: 200}
    assert second.handle.state == state
    assert second.handle.report().to_dict() == before.to_dict()


def test_a_verdict_just_before_a_close_is_not_lost(worker, make_rig, url, monkeypatch):
    first = worker()
    # Nothing takes the verdict to the store, unless it is waited for.
    background = first.router._rollouts._controller._background
    work = background._work
    monkeypatch.setattr(background, "_work", lambda: background.flushing and work())
    first.candidate.errors = 1.0
    while first.handle.state == "running":
        first.send(1)
    first.router.close()
    assert make_rig(store=url, start=False).rollout().state == "rolled_back"


def test_a_worker_that_closes_at_once_still_pools_its_request(make_rig, url):
    first = make_rig(store=url, start=False)
    first.rollout(steps=[50])
    first.send(1)
    first.router.close()
    report = make_rig(store=url, start=False).rollout(steps=[50]).report()
    assert report.stable.requests + report.candidate.requests == 1


def test_a_handle_knows_the_verdict_before_its_worker_starts(worker, make_rig, url):
    worker().handle.abort()
    assert make_rig(store=url, start=False).rollout().state == "rolled_back"


def test_a_retry_starts_with_no_evidence_in_any_worker(worker):
    workers = [worker(), worker()]
    workers[0].candidate.errors = 1.0
    workers[0].send(500)
    settle(workers)
    workers[1].rollout(retry=True)
    settle(workers)
    for rig in workers:
        report = rig.rollout().report()
        assert (report.state, report.candidate.errors) == ("running", 0)


def test_replacing_a_model_restarts_the_evidence_for_all(worker):
    workers = [worker(), worker()]
    for rig in workers:
        rig.send(300)
    settle(workers)
    workers[0].router.add("m", Model(workers[0].clock, 0), version="2")
    settle(workers)
    assert [rig.handle.report().stable.requests for rig in workers] == [0, 0]


def test_a_process_that_serves_nothing_can_send_the_labels(worker, url):
    serving, draw = worker(), random.Random(0).random
    labeller = Router(store=url, events=EventBus())
    for index in range(3000):
        version, accuracy = ("2", 0.8) if index % 15 == 0 else ("1", 0.95)
        labeller.feedback("m", draw() < accuracy, version=version)
    labeller.close()
    settle([serving])
    report = serving.handle.report()
    assert report.state == "rolled_back"
    assert (report.candidate.labels, report.stable.labels) == (200, 2800)


def test_a_hung_store_delays_neither_requests_nor_the_rollback(worker, monkeypatch):
    workers = [worker(), worker()]
    rig, release = workers[0], threading.Event()
    control, callers = rig.router._control, set()

    def hanging(function):
        def call(*args, **kwargs):
            callers.add(threading.current_thread())
            assert release.wait(60)
            return function(*args, **kwargs)

        return call

    monkeypatch.setattr(control, "command", hanging(control.command))
    monkeypatch.setattr(type(control.evidence), "open", hanging(type(control.evidence).open))
    rig.candidate.errors = 1.0
    try:
        failed = rig.send(2000)["error"]
        assert failed <= 20
        assert (rig.handle.state, workers[1].handle.state) == ("rolled_back", "running")
        assert threading.current_thread() not in callers
    finally:
        release.set()
    settle(workers)
    report = workers[1].handle.report()
    assert (report.state, report.candidate.errors) == ("rolled_back", failed)


def lose_answers(patch):
    write = SQLiteStore.write

    def doubtful(store, space, changes, expect):
        written = write(store, space, changes, expect)
        if space.startswith(("evidence@", "pool@")):
            raise StoreError("the connection broke")
        return written

    patch.setattr(SQLiteStore, "write", doubtful)


def test_evidence_outlasts_a_write_whose_answer_was_lost(worker, monkeypatch):
    rig = worker()
    with monkeypatch.context() as patch:
        lose_answers(patch)
        served = rig.send(300)["1"]
        assert not rig.router.flush(30)
    served += rig.send(300)["1"]
    assert rig.handle.report().stable.requests == served


KILLED = """
import os, signal, sys
from inferroute import Router

router = Router(store=sys.argv[1])
router.add("m", abs, version="1")
router.add("m", abs, version="2")
router.rollout("m", "2")
for number in range(400):
    router.infer("m", number, key=f"customer-{number}")
assert router.flush(30)
os.kill(os.getpid(), signal.SIGKILL)
"""


def test_a_killed_worker_s_evidence_stays_and_holds_no_key(worker, url, tmp_path):
    assert subprocess.run([sys.executable, "-c", KILLED, url]).returncode == -signal.SIGKILL
    report = worker().handle.report()
    assert report.stable.requests + report.candidate.requests == 400
    assert not any(b"customer-" in file.read_bytes() for file in tmp_path.glob("routes.db*"))


def test_a_store_outage_holds_the_steps_but_not_the_guards(make_rig):
    store, clock = MemoryStore(), FakeClock()
    line = Line(store)
    cut_off, other = (make_rig(store=each, clock=clock) for each in (line, store))
    rollout = cut_off.rollout(**QUICK)
    settle([cut_off, other])
    line.down = True
    cut_off.send(1000)
    clock.advance(60)
    assert not cut_off.router.flush(30)
    assert rollout.percent == 20
    cut_off.candidate.errors = 1.0
    cut_off.send(1000)
    assert cut_off.send(100) == {"1": 100}
    line.down = False
    settle([cut_off, other])
    assert other.rollout().report().summary == rollout.report().summary
    assert other.send(100) == {"1": 100}


def test_a_verdict_is_announced_once_though_the_store_is_down(make_rig):
    rig = make_rig(store=(line := Line(MemoryStore())))
    rig.rollout(**QUICK)
    settle([rig])
    rig.router.events.subscribe((changes := []).append, RoutingChanged)
    line.down, rig.candidate.errors = True, 1.0
    rig.send(1000)
    assert not rig.router.flush(30)
    assert [(each.action, each.weights) for each in changes] == [("rollback", {"1": 100})]
    line.down = False
    settle([rig])
    assert (len(changes), rig.story()[-1]) == (1, "RolledBack")


def test_a_verdict_waits_for_no_exchange_of_evidence_that_hangs(make_rig, monkeypatch):
    rig, other = make_rig(store=(store := MemoryStore())), make_rig(store=store)
    run = rig.rollout(**QUICK)._run
    settle([rig, other])
    rig.router.events.subscribe((changes := []).append, RoutingChanged)
    (line := Line(store)).flowing.clear()
    monkeypatch.setattr(run, "exchange", lambda *_, **__: line.scan("") and None)
    try:
        assert line.stuck.wait(30)
        rig.candidate.errors = 1.0
        rig.send(1000)
        until(lambda: changes and other.router.endpoint("m").weights == {"1": 100})
    finally:
        line.flowing.set()
    settle([rig])
    assert (len(changes), rig.story()[-1]) == (1, "RolledBack")


def test_a_merger_that_was_started_again_listens_for_alarms(worker, monkeypatch):
    rig, listened = worker(), threading.Event()
    rig.router.close()
    rig.router.start()
    settle([rig, worker()])
    monkeypatch.setattr(RolloutRun, "merging", True)
    monkeypatch.setattr(rig.handle._run, "hears_alarm", listened.set)
    settle([rig])
    assert listened.wait(10)


def test_a_worker_needs_more_evidence_alone_than_the_pool_does(make_rig):
    line = Line(MemoryStore())
    single, cut_off = make_rig(), make_rig(store=line)
    single.candidate.errors = cut_off.candidate.errors = 1.0
    judged, waiting = single.rollout(steps=[50]), cut_off.rollout(steps=[50])
    settle([cut_off])
    line.down = True
    while judged.state == "running":
        assert single.send(1) == cut_off.send(1)
    assert waiting.state == "running"
    line.down = False
    settle([cut_off])
    assert waiting.report().summary == judged.report().summary


def test_a_shadow_s_report_covers_all_workers_and_outlasts_them(make_rig, url):
    first, second = (make_rig(store=url) for _ in range(2))
    first.router.shadow("m", "2", compare=lambda live, shadow: False)
    settle([second])
    second.candidate.errors = 1.0
    first.send(30)
    second.send(12)
    settle([first, second])
    first.router.close()
    for rig in (second, make_rig(store=url)):
        report = rig.router.shadows("m")["2"].report()
        assert (report.mirrored, report.errors, report.compared, report.agreed) == (42, 12, 30, 0)
    board = second.router._control.evidence
    assert describe_shadows("m", board.traffic("m"), board) == {"2": report}


def test_replacing_a_shadow_s_model_restarts_its_report_for_all(make_rig, url):
    workers = [make_rig(store=url) for _ in range(2)]
    shadow = workers[0].router.shadow("m", "2")
    workers[0].send(30)
    settle(workers)
    workers[1].router.add("m", Model(workers[1].clock, 0), version="2")
    workers[1].send(5)
    settle(workers)
    assert shadow.report().mirrored == 5


def test_a_shadow_s_counts_outlast_a_write_whose_answer_was_lost(make_rig, url, monkeypatch):
    rig = make_rig(store=url)
    shadow = rig.router.shadow("m", "2")
    with monkeypatch.context() as patch:
        lose_answers(patch)
        rig.send(30)
        assert not rig.router.flush(30)
        assert shadow.report().mirrored == 30
    rig.send(12)
    settle([rig])
    assert shadow.report().mirrored == 42


def test_feedback_is_kept_when_no_thread_can_start(make_rig, url, monkeypatch):
    serving = make_rig(store=url)
    rollout = serving.rollout()
    receipt = serving.router.infer("m", 1).receipt
    assert serving.router.flush(30)

    def refuse(thread):
        raise RuntimeError("can't start new thread")

    job = Router(store=url)
    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", refuse)
        job.feedback("m", 1.0, receipt=receipt)
    job.close()
    assert rollout.report().effects["score"].labels == 1
