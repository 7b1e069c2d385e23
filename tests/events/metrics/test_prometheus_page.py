import contextlib
import fcntl
import json
import os
import subprocess
import sys
import textwrap
import threading
import time
from pathlib import Path

import pytest

from inferroute import Router, Variable
from inferroute.errors import ConfigError
from inferroute.events import EventBus, _files
from inferroute.events.metrics import _folder
from inferroute.events.metrics._catalog import CATALOG
from tests.support.events import Ping
from tests.support.metrics import check_page, eventually, samples, total

pytestmark = pytest.mark.extras
client = pytest.importorskip("prometheus_client")

REQUESTS = "request_duration_seconds_count"


@pytest.fixture
def worker(tmp_path):
    """Makes routers that share a folder, as workers do."""
    routers = []

    def make(requests=0, name="default"):
        router = Router(name=name, events=EventBus())
        router.add("fraud", abs, version="1")
        router.add("fraud", abs, version="2")
        router.prometheus(tmp_path)
        router.start()
        for _ in range(requests):
            router.infer("fraud", 1)
        assert router.flush(60)
        routers.append(router)
        return router

    yield make
    for router in routers:
        router.close()


def test_any_name_stays_a_label(inferroute_router):
    name = 'team/"a"\\} 1 é'
    exporter = inferroute_router.prometheus()
    inferroute_router.add(name, abs)
    inferroute_router.infer(name, 1)
    page = exporter.render()
    check_page(page)
    assert total(page, REQUESTS, endpoint=name, version="1", reason="stable") == 1


def test_it_joins_the_hosts_registry_and_other_routers(worker):
    first, second = worker(2, name="first").prometheus(), worker(3, name="second").prometheus()
    registry = client.CollectorRegistry(auto_describe=True)
    registry.register(first)
    assert total(client.generate_latest(registry), REQUESTS) == 2
    page = first.render(second, first)
    check_page(page)
    assert [total(page, REQUESTS, router=name) for name in ("first", "second")] == [2, 3]


def test_gauges_are_joined_across_living_workers(worker):
    one, two, gone = worker(1), worker(2), worker(4)
    two.split("fraud", {"1": 1, "2": 1})
    two.flush(60)
    gone.close()
    page = one.prometheus().render()
    assert total(page, REQUESTS) == 7
    assert total(page, "worker_active") == 2
    assert [each.value for each in samples(page, "routing_weight_ratio")] == [0.75, 0.25]


def test_a_closed_router_lets_go_of_its_file_and_is_counted_once(worker, tmp_path):
    gone, other = worker(4), worker(1)
    exporter = gone.prometheus()
    gone.close()
    for each in (exporter, other.prometheus(), exporter):
        assert total(each.render(), REQUESTS) == 5
        assert len(list(tmp_path.rglob("worker-*"))) == 1


def test_workers_publish_without_being_flushed(worker):
    busy, scraped = worker(), worker()
    busy.infer("fraud", 1)
    eventually(lambda: total(scraped.prometheus().render(), REQUESTS) == 1)


def test_workers_with_different_buckets_add_up(worker):
    for buckets in ([1, 10], [5]):
        router = worker()
        router.monitoring.add("fraud", Variable("x", source="input", buckets=buckets))
        for value in (1, 7):
            router.infer("fraud", value)
        router.flush(60)
    page = router.prometheus().render()
    check_page(page)
    assert total(page, "variable_distribution_count") == 4
    assert total(page, "variable_distribution_sum") == 16


def test_hundreds_of_workers_come_and_go(tmp_path):
    script = """
        import os, signal, sys
        from inferroute import Router

        router = Router()
        router.add("fraud", abs)
        exporter = router.prometheus(sys.argv[1])
        router.infer("fraud", 1)  # The children must not count this one again.
        for number in range(200):
            if (pid := os.fork()) == 0:
                for _ in range(3):
                    router.infer("fraud", 1)
                if number % 50 == 0:
                    sys.exit()
                router.flush(60)
                os.kill(os.getpid(), signal.SIGKILL)
            os.waitpid(pid, 0)
            files = sum(len(names) for _, _, names in os.walk(sys.argv[1]))
            assert files <= 4, files
        sys.stdout.buffer.write(exporter.render())
    """
    command = [sys.executable, "-c", textwrap.dedent(script), tmp_path]
    page = subprocess.run(command, check=True, stdout=subprocess.PIPE, timeout=110).stdout
    assert total(page, REQUESTS) == 1 + 200 * 3
    assert total(page, "worker_active") == 1
    assert sum(path.stat().st_size for path in tmp_path.rglob("*.json")) < 5000


def leave_a_dead_worker(tmp_path, requests, version="1"):
    with Router(events=EventBus()) as router:
        router.add("fraud", abs, version=version)
        router.prometheus(tmp_path)
        for _ in range(requests):
            router.infer("fraud", 1)


def test_the_archive_forgets_only_versions_that_are_long_gone(worker, tmp_path, monkeypatch):
    exporter = worker().prometheus()
    for version in ("2", "old", "new"):
        if version == "new":
            assert total(exporter.render(), REQUESTS, version="old") == 1
            monkeypatch.setattr(_folder, "KEEP_SECONDS", 0)
        leave_a_dead_worker(tmp_path, 1, version)
        exporter.render()
    kept = samples(exporter.render(), REQUESTS)
    assert {each.labels["inferroute_version"]: each.value for each in kept} == {"2": 1, "new": 1}


def test_dying_halfway_through_a_fold_counts_nothing_twice(worker, tmp_path, monkeypatch):
    exporter = worker(1).prometheus()
    leave_a_dead_worker(tmp_path, 2)
    unlink = Path.unlink

    def die(path, **options):
        if path.name.startswith("worker-"):
            raise OSError("killed")
        unlink(path, **options)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "unlink", die)
        with pytest.raises(OSError, match="killed"):
            exporter.render()
    assert total(exporter.render(), REQUESTS) == 3
    assert len(list(tmp_path.rglob("worker-*"))) == 1


def test_damaged_and_newer_files_do_not_stop_a_scrape(worker, tmp_path):
    exporter = worker(1).prometheus()
    (folder,) = tmp_path.iterdir()
    (folder / "worker-damaged.json").write_bytes(b"")
    (folder / "worker-newer.json").write_text('{"format": 2}')
    unknown = {"format": 1, "totals": [["inferroute.later", ["a"], 5]], "gauges": []}
    (folder / "worker-same.json").write_text(json.dumps(unknown))
    assert total(exporter.render(), REQUESTS) == 1
    assert (folder / "worker-newer.json").exists()
    assert not (folder / "worker-damaged.json").exists()
    assert json.loads((folder / "archive.json").read_text())["totals"] == unknown["totals"]


def test_a_stuck_folder_fails_the_scrape_and_no_request(worker, tmp_path, monkeypatch):
    monkeypatch.setattr(_folder, "_LOCK_SECONDS", 0.01)
    router = worker()
    descriptor = os.open(next(tmp_path.iterdir()), os.O_RDONLY)
    fcntl.flock(descriptor, fcntl.LOCK_EX)
    assert router.infer("fraud", -1).value == 1
    with pytest.raises(TimeoutError):
        router.prometheus().render()
    os.close(descriptor)
    monkeypatch.undo()
    assert total(router.prometheus().render(), REQUESTS) == 1


def test_a_scrape_s_wait_behind_others_counts_towards_its_limit(tmp_path, monkeypatch):
    class BusyTurn(contextlib.nullcontext):
        def __enter__(self):
            time.sleep(0.05)

    folder, tries = _folder.SharedFolder(tmp_path, "r", dict), []
    folder._turn = BusyTurn()
    monkeypatch.setattr(_folder, "_LOCK_SECONDS", 0.05)
    monkeypatch.setattr(_files, "try_lock", tries.append)
    with pytest.raises(TimeoutError, match=r"over 0\.05 s"):
        folder.exchange()
    assert len(tries) == 1


def test_the_folder_comes_from_the_environment(inferroute_router, tmp_path, monkeypatch):
    monkeypatch.setenv("PROMETHEUS_MULTIPROC_DIR", str(tmp_path))
    inferroute_router.prometheus().render()
    assert len(list(tmp_path.rglob("worker-*.json"))) == 1


def test_a_bad_folder_is_refused(inferroute_router, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ConfigError, match="cannot share metrics"):
        inferroute_router.prometheus(tmp_path / "file")
    assert inferroute_router.prometheus(tmp_path / "a") is inferroute_router.prometheus()
    with pytest.raises(ConfigError, match="already shares"):
        inferroute_router.prometheus(tmp_path / "b")


def test_the_docs_list_every_metric():
    page = (Path(__file__).parents[3] / "docs" / "metrics.md").read_text()
    for name, metric in CATALOG.items():
        assert f"| `{name}` | `{metric.prometheus_name}` |" in page


def test_a_router_is_not_taken_for_its_exporter(inferroute_router):
    with pytest.raises(ConfigError, match=r"router\.prometheus\(\) returns, not a Router"):
        inferroute_router.prometheus().render(inferroute_router)


def test_an_event_with_an_odd_timestamp_does_not_fail_a_scrape(inferroute_router):
    released, bus = threading.Event(), inferroute_router.events
    bus.subscribe(lambda _: released.wait(60), Ping)
    exporter = inferroute_router.prometheus()
    inferroute_router.start()
    try:
        for _ in range(2):
            bus.publish(Ping(1, timestamp="noon"))
        assert total(exporter.render(), "bus_depth") >= 1
    finally:
        released.set()


@pytest.mark.parametrize(("value", "buckets"), [(-5, [1, 2]), (5, [-1, 1]), (5, [1, 2])])
def test_a_registry_gives_valid_openmetrics_for_negative_values(inferroute_router, value, buckets):
    from prometheus_client.openmetrics import exposition, parser

    router, registry = inferroute_router, client.CollectorRegistry()
    router.add("m", abs)
    registry.register(exporter := router.prometheus())
    router.monitoring.add("m", Variable("x", source="input", buckets=buckets))
    router.infer("m", value)
    router.flush()
    families = parser.text_string_to_metric_families(exposition.generate_latest(registry).decode())
    names = {sample.name for family in families for sample in family.samples}
    assert "inferroute_variable_distribution_bucket" in names
    assert ("inferroute_variable_distribution_sum" in names) == (min(value, *buckets) > 0)
    assert b"inferroute_variable_distribution_sum" in exporter.render()


def test_a_worker_that_waits_for_its_own_locks_holds_up_no_other(tmp_path):
    entered, release = threading.Event(), threading.Event()
    empty = {"totals": [], "gauges": []}
    stalled = _folder.SharedFolder(
        tmp_path, "default", lambda: (entered.set(), release.wait(60), empty)[-1]
    )
    (thread := threading.Thread(target=stalled.publish)).start()
    try:
        assert entered.wait(60)
        assert len(_folder.SharedFolder(tmp_path, "default", lambda: empty).exchange()) == 2
    finally:
        release.set()
        thread.join()
