"""``feedback_batch``, on a router that is alone and from a job that shares a store."""

import contextlib
import csv
import random
import signal
import subprocess
import sys
from decimal import Decimal
from types import MappingProxyType

import numpy as np
import pytest

from inferroute.control import MemoryStore
from inferroute.errors import InvalidInputError, NotFoundError, StoreError
from inferroute.events import FeedbackBatchReceived
from inferroute.rollouts.feedback import _batch, _spool
from tests.support.labelled import Site, Tap, lose_reply, once, receipts
from tests.support.redis import redis_server

NAN = float("nan")


@pytest.fixture(params=["alone", "with a store"])
def site(request):
    """Its ``sender`` is the worker itself, or with a store a job that serves nothing."""
    with contextlib.closing(Site(None if request.param == "alone" else MemoryStore())) as site:
        site.server = site.worker()
        site.sender = site.server if site.store is None else site.job()
        yield site


@pytest.fixture
def shared():
    with contextlib.closing(Site(MemoryStore())) as site:
        site.server = site.worker()
        yield site


def send(router, labels, id="monday"):
    result = router.feedback_batch("m", labels, id=id)
    return result.accepted, result.dropped


def right(some):
    return [{"receipt": receipt, "accuracy": 1} for receipt in some]


def receipts_of(router, version, count):
    results = (router.infer("m", number) for number in range(20 * count + 100))
    return [result.receipt for result in results if result.version == version][:count]


def as_mappings(columns):
    rows = zip(*columns.values(), strict=True)
    return (MappingProxyType(dict(zip(columns, row, strict=True))) for row in rows)


def as_pandas(columns):
    return pytest.importorskip("pandas").DataFrame(columns, index=[7] * len(columns["receipt"]))


def as_nullable_pandas(columns):
    return as_pandas(columns).convert_dtypes()


def as_polars(columns):
    return pytest.importorskip("polars").DataFrame(columns)


FRAMES = [as_pandas, as_nullable_pandas, as_polars]
SHAPES = [as_mappings, *(pytest.param(each, marks=pytest.mark.extras) for each in FRAMES)]


@pytest.mark.parametrize("shape", SHAPES)
def test_a_null_or_nan_does_not_apply(site, shape):
    columns = {
        "receipt": [*receipts_of(site.server, "2", 5), None],
        "accuracy": [True, False, None, True, None, True],
        "cost": [NAN, 10.0, 30.0, None, None, 1.0],
    }
    assert send(site.sender, shape(columns)) == (5, {"no receipt": 1})
    accuracy, cost = (site.report().effects[name] for name in ("accuracy", "cost"))
    assert (accuracy.labels, accuracy.candidate, accuracy.stable) == (3, 2 / 3, None)
    assert (cost.labels, cost.candidate) == (2, 20)


@pytest.mark.parametrize("shape", SHAPES)
def test_a_column_that_is_no_metric_spoils_no_row(site, shape):
    columns = {
        "receipt": receipts(site.server, 3),
        "accuracy": [1.0, 0.0, None],
        "comment": ["fine", "wrong", "unsure"],
        "checked.by": ["a", "b", "c"],
    }
    assert send(site.sender, shape(columns)) == (3, {})
    assert (site.labels(), site.report().uncounted) == (2, {})


def test_numbers_under_an_unknown_name_are_reported(site):
    rows = [{**row, "acuracy": 1} for row in right(receipts(site.server, 3))]
    del rows[0]["accuracy"]
    assert send(site.sender, rows) == (2, {"unknown metric": 1})
    assert (site.labels(), site.report().uncounted) == (2, {"unknown metric": 3})


def test_any_kind_of_number_is_a_value(site):
    values = [np.True_, np.int8(0), np.float32(0.5), np.array(1.0), Decimal("0.5")]
    values += [np.float32("nan"), Decimal("nan")]
    some = np.array(receipts_of(site.server, "1", len(values)))
    assert send(site.sender, as_mappings({"receipt": some, "accuracy": values})) == (7, {})
    effect = site.report().effects["accuracy"]
    assert (effect.labels, effect.stable) == (5, 0.6)


@pytest.mark.extras
def test_the_nulls_of_pandas_are_known_in_mappings_too(site):
    pd = pytest.importorskip("pandas")
    columns = {"receipt": [*receipts(site.server, 3), pd.NA], "accuracy": [pd.NA, pd.NaT, 1, 1]}
    assert send(site.sender, as_mappings(columns)) == (3, {"no receipt": 1})
    assert site.labels() == 1


def test_bad_rows_are_dropped_by_cause_and_logged_once(site, caplog):
    router = site.server
    earlier = receipts(router, 1)[0]
    router.add("m", repr, version="2")
    router.add("other", repr)
    assert router.flush(30)
    good, spare = receipts(router, 2)
    bad = {
        "no receipt": [("", 1), (None, 1)],
        "damaged receipt": [(spare[:-3], 1), (spare.lower(), 1), (17, 1)],
        "another endpoint": [(router.infer("other", 0).receipt, 1)],
        "not a number": [(spare, "yes"), (spare, [1])],
        "out of range": [(spare, 2), (spare, -1), (spare, float("inf"))],
        "not assigned by the rollout": [(router.infer("m", 0, version="2").receipt, 1)],
        "an earlier model or rollout": [(earlier, 1)],
    }
    pairs = [(good, 1), *(pair for each in bad.values() for pair in each)]
    rows = [{"receipt": receipt, "accuracy": value, "cost": 1} for receipt, value in pairs]
    counts = {cause: len(each) for cause, each in bad.items()}
    assert send(site.sender, rows) == (1, counts)
    assert (site.labels(), site.labels("cost"), site.report().uncounted) == (1, 1, counts)
    assert [caplog.text.count(f"not counted: {cause}") for cause in bad] == [1] * len(bad)


@pytest.mark.parametrize("labels", ["text", {"receipt": "x"}, 3, None, [("receipt", 1)]])
def test_what_is_not_made_of_rows_is_refused(site, labels):
    with pytest.raises(InvalidInputError, match="iterable of mappings"):
        send(site.sender, labels)


@pytest.mark.extras
@pytest.mark.parametrize("shape", FRAMES)
def test_a_frame_needs_its_receipts(shared, shape):
    frame = shape({"receipt": ["x"], "accuracy": [1]})[["accuracy"]]
    with pytest.raises(InvalidInputError, match="column 'receipt'"):
        send(shared.job(), frame)


def test_a_batch_needs_an_id_and_a_known_endpoint(site):
    for id in ("", None, 7, "x" * 257):
        with pytest.raises(InvalidInputError, match="id is text"):
            send(site.sender, [], id)
    with pytest.raises(NotFoundError):
        site.sender.feedback_batch("absent", [], id="monday")


@pytest.fixture
def small_chunks(monkeypatch):
    """So that a few hundred rows go the way of a million."""
    monkeypatch.setattr(_batch, "_CHUNK", 37)
    monkeypatch.setattr(_batch, "WINDOW", 90)
    monkeypatch.setattr(_spool, "_ROWS_AT_ONCE", 50)
    monkeypatch.setattr(_spool, "_IN_MEMORY", 1000)


def test_rows_that_share_a_receipt_are_averaged(site, small_chunks):
    many, *others = receipts_of(site.server, "2", 100)
    rows = [{"receipt": many, "cost": cost} for cost in (100, 200, 600)]
    rows[1:1] = [{"receipt": receipt, "cost": 0} for receipt in others]
    assert send(site.sender, rows) == (102, {})
    effect = site.report().effects["cost"]
    assert (effect.labels, effect.candidate) == (100, 3)


@pytest.mark.parametrize("store", [lambda: None, MemoryStore], ids=["alone", "with a store"])
def test_the_order_of_the_rows_does_not_matter(store, small_chunks):
    def effects(order):
        with contextlib.closing(Site(store())) as site:
            router, draw = site.worker(), random.Random(0).random
            results = [router.infer("m", 0, key=n % 300, request_id=str(n)) for n in range(500)]
            rows = [
                {"receipt": result.receipt, "accuracy": draw() < 0.8, "cost": draw()}
                for result in [*results, *results[:100]]
            ]
            assert send(router, order(rows)) == (600, {})
            report = site.report()
            assert report.state == "running"
            return report.effects

    first = effects(list)
    assert first["accuracy"].labels == 500
    assert effects(reversed) == first
    assert effects(lambda rows: sorted(rows, key=lambda row: row["accuracy"])) == first


def test_a_batch_rolls_back_a_worse_candidate(site):
    results = [site.server.infer("m", number) for number in range(300)]
    send(site.sender, ({"receipt": r.receipt, "accuracy": r.version == "1"} for r in results))
    assert site.server.flush(30)
    assert (site.report().state, site.report().effects["accuracy"].state) == (
        "rolled_back",
        "harmful",
    )


def test_an_id_counts_once(site):
    assert send(site.sender, right(receipts(site.server, 10))) == (10, {})
    assert send(site.server, right(receipts(site.server, 4))) == (0, {"repeated batch": 4})
    assert (site.labels(), site.report().uncounted) == (10, {})


def test_a_batch_that_failed_or_was_all_wrong_can_be_sent_again(site):
    rows = right(receipts(site.server, 10))

    def interrupted():
        yield from rows
        raise OSError("the warehouse went away")

    with pytest.raises(OSError, match="warehouse"):
        send(site.sender, interrupted())
    assert send(site.sender, [{"accuracy": 1}]) == (0, {"no receipt": 1})
    assert send(site.sender, rows) == (10, {})
    assert site.labels() == 10


def test_a_request_counts_once_for_each_metric_however_its_labels_come(site):
    server, some = site.server, receipts(site.server, 30)
    for receipt in some[:5]:
        server.feedback("m", {"accuracy": 1}, receipt=receipt)
    assert server.flush(30)
    assert send(site.sender, right(some[:20])) == (15, {"repeat": 5})
    assert send(server, right(some[10:]), "tuesday") == (10, {"repeat": 10})
    site.sender.feedback("m", {"accuracy": 0}, receipt=some[-1])
    assert send(site.sender, [{**right(some)[0], "cost": 4}], "costs") == (1, {})
    assert site.sender.flush(30)
    assert (site.labels(), site.labels("cost")) == (30, 1)
    assert site.report().uncounted == {"repeat": 16}


@pytest.mark.parametrize("merged", [False, True])
def test_batches_that_overlap_and_are_sent_at_once_count_each_request_once(shared, merged):
    some = receipts(shared.server, 30)

    def overtaken():
        yield from right(some[:20])
        assert send(shared.job(), right(some[10:]), "the other") == (20, {})
        assert not merged or shared.server.flush(30)

    send(shared.job(), overtaken())
    assert (shared.labels(), shared.report().uncounted) == (30, {"repeat": 10})


def test_a_label_that_arrives_while_a_batch_is_read_counts_once(site):
    some = receipts(site.server, 10)

    def overtaken():
        yield from right(some)
        site.server.feedback("m", {"accuracy": 1}, receipt=some[0])
        assert site.server.flush(30)

    send(site.sender, overtaken())
    assert (site.labels(), site.report().uncounted) == (10, {"repeat": 1})


def test_of_two_jobs_that_send_one_id_at_once_one_counts(shared):
    rows, tap = right(receipts(shared.server, 10)), Tap(shared.store)
    tap.before_write = once("batches", lambda: send(shared.job(), rows))
    assert send(shared.job(tap), rows) == (0, {"repeated batch": 10})
    assert (shared.labels(), shared.report().uncounted) == (10, {})


def test_a_batch_is_an_event_for_each_version_and_metric(site):
    events = []
    site.sender.events.subscribe(events.append, FeedbackBatchReceived)
    rows = right(receipts_of(site.server, "1", 3))
    rows += [{"receipt": each, "cost": 4} for each in receipts_of(site.server, "2", 2)]
    for _ in range(2):
        send(site.sender, rows)
    assert site.sender.flush(30)
    assert [(e.endpoint, e.batch_id, e.version, e.metric, e.count, e.mean) for e in events] == [
        ("m", "monday", "1", "accuracy", 3, 1),
        ("m", "monday", "2", "cost", 2, 4),
    ]


@pytest.mark.parametrize("store", [lambda: None, MemoryStore], ids=["alone", "with a store"])
def test_with_no_rollout_a_batch_is_still_checked_announced_and_counted_once(store):
    with contextlib.closing(Site(store())) as site:
        router, events = site.worker(guards=None), []
        router.events.subscribe(events.append, FeedbackBatchReceived)
        rows = right(receipts(router, 3))
        rows += [{"receipt": "?", "accuracy": 1}, {**rows[0], "accuracy": "yes"}]
        assert send(router, rows) == (3, {"damaged receipt": 1, "not a number": 1})
        assert send(router, rows) == (0, {"repeated batch": 5})
        assert router.flush(30)
        assert [(event.metric, event.count) for event in events] == [("accuracy", 3)]


@pytest.mark.parametrize("fault", ["down", "goes down", "write is lost", "reply is lost"])
def test_after_a_store_error_a_rerun_counts_once(shared, fault):
    rows, tap = right(receipts(shared.server, 10)), Tap(shared.store)
    job = shared.job(tap)
    tap.down = fault == "down"
    if fault == "write is lost":
        tap.before_write = once("batches", lose_reply)
    elif fault == "reply is lost":
        tap.after_write = once("batches", lose_reply)

    def read():
        yield from rows
        tap.down = fault == "goes down"

    with pytest.raises(StoreError):
        send(job, read())
    tap.down, stored = False, fault == "reply is lost"
    assert shared.server.flush(30)
    assert shared.labels() == 10 * stored
    assert send(job, rows) == ((0, {"repeated batch": 10}) if stored else (10, {}))
    assert (shared.labels(), shared.report().uncounted) == (10, {})


JOB = """
import os, signal, sqlite3, sys
from inferroute import Router
from inferroute.control import RedisStore, SQLiteStore
from inferroute.rollouts.feedback import _batch

url, path, fatal = sys.argv[1:]
_batch.WINDOW = 100  # As in a large batch, most rows are then beyond the window for repeats.

def reach(point):
    if point == fatal:
        os.kill(os.getpid(), signal.SIGKILL)

def connect(*arguments, real=sqlite3.connect, **options):
    connection = real(*arguments, **options)
    connection.execute("PRAGMA cache_size = 1")  # So the file is changed before the commit.
    connection.set_trace_callback(lambda sql: sql == "COMMIT" and reach("writing"))
    return connection

def write(self, *arguments, real={kind: kind.write for kind in (RedisStore, SQLiteStore)}):
    reach("before the write")
    real[type(self)](self, *arguments)
    reach("after the write")
    return True

def rows():
    for number, line in enumerate(open(path)):
        reach("reading" if number == 500 else None)
        yield {"receipt": line.strip(), "accuracy": 1}

sqlite3.connect, RedisStore.write, SQLiteStore.write = connect, write, write
print(Router(store=url).feedback_batch("m", rows(), id="monday").accepted)
"""


@pytest.mark.parametrize("kind", ["sqlite", pytest.param("redis", marks=pytest.mark.extras)])
@pytest.mark.parametrize("last", ["before the write", "after the write"])
def test_a_job_that_is_killed_and_run_again_loses_none_and_counts_none_twice(tmp_path, kind, last):
    with contextlib.ExitStack() as stack:
        url, points = f"sqlite:///{tmp_path}/routes.db", ["reading", "writing", last]
        if kind == "redis":
            url, points = stack.enter_context(redis_server(tmp_path)).url, ["reading", last]
        site = stack.enter_context(contextlib.closing(Site(url)))
        server, stored = site.worker(), last == "after the write"
        (path := tmp_path / "receipts").write_text("\n".join(receipts(server, 1000)))

        def run(point):
            command = [sys.executable, "-c", JOB, url, path, point]
            return subprocess.run(command, stdout=subprocess.PIPE, text=True, timeout=90)

        for point in points:
            assert run(point).returncode == -signal.SIGKILL
            assert server.flush(30)
            assert site.labels() == (1000 if point == "after the write" else 0)
        assert run("never").stdout == ("0\n" if stored else "1000\n")
        assert server.flush(30)
        assert (site.labels(), site.report().uncounted) == (1000, {})


@pytest.mark.parametrize(
    ("metric", "blanks", "proved"),
    [
        ("cost", (0, 0.3), False),
        ("cost", (0.3, 0.6), False),
        ("cost", (0.3, 0.3), True),
        ("accuracy", (0, 0.3), False),
        ("accuracy", (0.5, 0.7), True),  # It may really apply to fewer of its answers.
    ],
)
def test_answers_that_cannot_be_scored_do_not_help_a_candidate(site, metric, blanks, proved):
    luck = random.Random(0)
    rows = [
        {"receipt": receipt, metric: NAN if luck.random() < share else luck.uniform(0.99, 1)}
        for version, share in zip("12", blanks, strict=True)
        for receipt in receipts_of(site.server, version, 2000)
    ]
    assert send(site.sender, rows) == (4000, {})
    assert site.server.flush(30)
    report = site.report()
    assert (report.effects[metric].state == "proved") is proved
    assert ("blank or NaN" in str(report.waiting_for)) is not proved


@pytest.mark.parametrize(("values", "proved"), [((0.99, 1), False), ((1,), True)])
@pytest.mark.parametrize("kind", [dict, MappingProxyType])
def test_single_blanks_hold_proof_too_unless_values_are_yes_or_no(site, values, proved, kind):
    luck = random.Random(0)
    for version, share in zip("12", (0, 0.3), strict=True):
        for receipt in receipts_of(site.server, version, 1000):
            value = None if luck.random() < share else luck.choice(values)
            site.sender.feedback("m", kind({"cost": value}), receipt=receipt)
    assert site.sender.flush(30)
    assert site.server.flush(30)
    assert (site.report().effects["cost"].state == "proved") is proved


def test_a_misspelt_column_with_blanks_can_be_mended(site):
    some = receipts(site.server, 10)
    values = [1, *[None] * 9]
    rows = [{"receipt": r, "Accuracy": v} for r, v in zip(some, values, strict=True)]
    assert send(site.sender, rows) == (9, {"unknown metric": 1})
    rows = [{"receipt": r, "accuracy": v, "account": 7} for r, v in zip(some, values, strict=True)]
    assert send(site.sender, rows) == (10, {})
    assert site.labels() == 1


def test_the_rows_of_a_csv_reader_are_taken(site):
    cells = ["1", " 0.5", "True", "FALSE", "", "NA", "yes"]
    lines = [f"{r},{cell}" for r, cell in zip(receipts(site.server, 7), cells, strict=True)]
    rows = csv.DictReader(["receipt,accuracy", *lines])
    assert send(site.sender, rows) == (6, {"not a number": 1})
    assert site.labels() == 4
