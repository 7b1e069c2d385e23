"""In a large fleet a worker reads a summary of the reports, and comes to the same view."""

import json
import random

import pytest

from inferroute.control import MemoryStore
from inferroute.control.sharing import _worker_registry
from inferroute.control.sharing._worker_registry import SMALL_FLEET, WorkerRegistry, vanished_since
from inferroute.control.sharing._worker_reports import WorkerReport
from inferroute.control.state._manifest import ManifestEntry
from inferroute.errors import StoreError
from inferroute.testing import FakeClock
from tests.support.counting import CountingStore
from tests.support.fleet import served

SPACE, HALF = "workers@default", {"1": 50, "2": 50}
LARGE = SMALL_FLEET + 4


class Worker:
    """The registry of a worker in another process, which takes each step when it is told to."""

    def __init__(self, store, clock, declaration="old"):
        self.store, self.clock, self.started = CountingStore(store), clock, clock.time()
        self.registry = WorkerRegistry(self.store, "default", clock)
        self.registry.let_expire()
        self.declare(declaration)

    def declare(self, declaration):
        self.declaration, self.manifest = declaration, {"m": ManifestEntry(declaration, ())}
        self.turn()

    def turn(self, **options):
        assert self.registry.read(as_worker=True, **options) is None
        now = self.clock.time()
        report = WorkerReport(
            id=self.registry.id,
            host="",
            pid=1,
            started=self.started,
            seen=now,
            expires=now + 10,
            revision=1,
            requests=0,
            errors=0,
            counts={},
            problems={},
        )
        self.registry.announce(report, self.manifest)

    @property
    def sees(self):
        return {entry.declaration for entry in self.registry.entries.get("m", ())}


class Site:
    def __init__(self, size):
        self.store, self.clock = MemoryStore(), FakeClock()
        self.workers = [Worker(self.store, self.clock) for _ in range(size)]
        self.run(6)

    def add(self, declaration):
        self.workers.append(Worker(self.store, self.clock, declaration))
        return self.workers[-1]

    def run(self, seconds):
        for _ in range(seconds // 2):
            self.clock.advance(2)
            for worker in self.workers:
                worker.turn()

    def vanished(self):
        return len(vanished_since(self.store, "default", 0))


def test_a_worker_s_traffic_does_not_grow_with_the_fleet():
    def traffic(size):
        site = Site(size)
        before = sum(worker.store.moved for worker in site.workers)
        site.run(12)
        return (sum(worker.store.moved for worker in site.workers) - before) / size

    assert traffic(150) == pytest.approx(traffic(LARGE), rel=0.1)


def test_after_an_outage_a_worker_renews_one_report_and_takes_nobody_for_dead():
    site = Site(50)
    site.add("new")
    site.run(2)
    site.clock.advance(600)
    first = site.workers[0]
    first.store.counts.clear()
    first.turn(after_gap=True)
    assert first.store.counts["writes"] <= 5
    assert first.sees == {"old", "new"}
    assert (len(site.store.scan(SPACE, "live/worker/")), site.vanished()) == (51, 0)


@pytest.mark.parametrize("seed", range(5))
def test_every_worker_sees_what_the_others_hold_through_any_comings_and_goings(seed):
    site, draw, killed = Site(LARGE), random.Random(seed), 0
    for _ in range(40):
        worker, declaration = draw.choice(site.workers), draw.choice("abc")
        match draw.choice(["start", "start", "close", "kill", "declare"]):
            case "start":
                site.add(declaration)
            case "declare":
                worker.declare(declaration)
            case "close":
                site.workers.remove(worker)
                worker.registry.leave()
            case "kill":
                site.workers.remove(worker)
                killed += 1
                site.run(10)
        for _ in range(2):
            for each in draw.sample(site.workers, len(site.workers)):
                each.turn()
        for each in site.workers:
            assert each.sees == {other.declaration for other in site.workers if other is not each}
    site.run(6)
    assert site.vanished() == killed
    assert len(site.store.scan(SPACE, "live/worker/")) == len(site.workers)


def test_a_worker_that_was_only_held_up_has_not_vanished():
    site = Site(LARGE)
    late = site.workers.pop(0)
    site.run(16)
    assert site.vanished() == 1
    late.turn()
    assert site.vanished() == 0


@pytest.mark.parametrize(("full_pace", "counted"), [(LARGE, 0), (LARGE // 3, 1)])
def test_a_worker_may_have_died_at_any_time_until_its_next_report(monkeypatch, full_pace, counted):
    monkeypatch.setattr(_worker_registry, "_FULL_PACE", full_pace)
    site = Site(LARGE)
    site.workers.pop()
    last_report = site.clock.time()
    site.run(16)
    # The time itself is not moved, or a rollout that ended a moment later would not count it.
    assert vanished_since(site.store, "default", last_report + 3) == [last_report] * counted


def test_a_census_deletes_no_marker_that_a_new_worker_has_just_taken_up():
    site = Site(LARGE)
    site.add("new")
    site.run(2)
    site.workers.pop().registry.leave()
    first, scan = site.workers[0], site.workers[0].store.scan

    def overtaken(space, prefix):
        found, first.store.scan = scan(space, prefix), scan
        site.add("new")
        return found

    first.store.scan = overtaken
    first.turn()
    assert len(site.store.scan(SPACE, "manifest/")) == 2
    site.run(4)
    assert first.sees == {"old", "new"}


@pytest.mark.parametrize("key", ["summary", "joined"])
@pytest.mark.parametrize("text", ["", "[]", '{"workers":99,"holders":{"a":7}}'])
def test_a_damaged_summary_is_made_again(key, text):
    site = Site(LARGE)
    site.store.write(SPACE, {key: text}, {})
    site.run(2)
    assert site.workers[0].sees == {"old"}
    assert json.loads(site.store.read(SPACE, ["summary"])["summary"])["workers"] == LARGE


# Through routers


def poll(router):
    """What its thread does four times a second. A flush would read more."""
    records = router._control.records
    records._submit(records._poll).result(30)


def test_a_deploy_and_its_reversal_reach_a_large_fleet(fleet):
    old = [fleet.worker("1", "2") for _ in range(LARGE)]
    new = fleet.worker("1", "2", split=HALF)
    for router in old:
        poll(router)
        assert served(router) == {"1", "2"}
    assert len(fleet.operator.status().workers) == LARGE + 1
    fleet.stop(new)
    assert fleet.serving() == {"1"}


class WithoutReports(CountingStore):
    """A cluster can lose the node that has the reports, and keep the one with the table."""

    def __init__(self, store):
        super().__init__(store)
        self.meanwhile = None

    def read(self, space, keys):
        if space == SPACE and self.meanwhile:
            self.meanwhile()
            raise StoreError("that node is down")
        return super().read(space, keys)


def test_a_rollback_is_obeyed_before_reports_that_are_due_are_read(fleet):
    router = fleet.worker("1", "2", split=HALF, store=(store := WithoutReports(fleet.store)))
    assert router.flush(30)
    store.meanwhile = lambda: None
    assert not router.flush(30)
    seen = []

    def roll_back_between_polls():
        fleet.command("rollback")
        store.meanwhile = lambda: seen.append(router.endpoint("m").weights)

    router._control.records._submit(roll_back_between_polls).result(30)
    poll(router)
    assert seen[0] == {"1": 100}


def test_and_also_after_a_deploy_whose_workers_cannot_be_seen(fleet):
    router = fleet.worker("1", "2", split=HALF, store=(store := WithoutReports(fleet.store)))
    store.meanwhile = lambda: None
    assert not router.flush(30)
    fleet.worker("1", "2", split={"1": 10, "2": 90})
    fleet.command("rollback")
    poll(router)
    assert served(router) == {"1"}
    store.meanwhile = None
    assert fleet.serving() == {"1"}


def test_a_rollback_waits_for_no_report(fleet, monkeypatch):
    monkeypatch.setattr("inferroute.control.sharing._sync.REPORT_SECONDS", 3600.0)
    router = fleet.worker("1", "2", split=HALF, store=(store := CountingStore(fleet.store)))
    assert router.flush(30)
    store.counts.clear()
    fleet.command("rollback")
    poll(router)
    assert (served(router), store.counts["workers read"]) == ({"1"}, 0)


@pytest.mark.parametrize(("workers", "slowdown"), [(250, 1), (375, 1.5), (500, 2), (10_000, 2)])
def test_a_very_large_fleet_polls_and_reports_less_often(fleet, monkeypatch, workers, slowdown):
    monkeypatch.setattr(WorkerRegistry, "size", workers)
    router = fleet.worker("1", "2", split=HALF)
    records = router._control.records
    records._submit(records._poll).result(30)
    assert records._thread.interval == 0.25 * slowdown

    def until_next_report():
        records._sync.run(thorough=True)
        return records._sync._next_report.left()

    assert 2 * slowdown - 0.9 < records._submit(until_next_report).result(30) <= 4
