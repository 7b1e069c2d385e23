"""What ``Router.feedback`` and ``Router.feedback_batch`` call."""

import math
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from inferroute._runtime._extras import import_safely
from inferroute._runtime._process import after_fork
from inferroute._runtime._rate_limited_log import RateLimitedLog
from inferroute._values._names import check_name
from inferroute.backends._receipt import (
    Receipt,
    endpoint_tag,
    hash_key,
    read_receipt,
    shared_assignment,
    shorten,
    unit_of,
)
from inferroute.errors import InferRouteError, InvalidInputError, NotFoundError, StoreError
from inferroute.events import _rollout_types as events
from inferroute.rollouts._authority import Authority, RouterStore
from inferroute.rollouts._controller import RolloutController
from inferroute.rollouts._progress import read
from inferroute.rollouts._runs import RunRegistry, new_run, shadow_runs
from inferroute.rollouts._settings import SCORE
from inferroute.rollouts.feedback import _causes as causes
from inferroute.rollouts.feedback._labels import (
    BATCHES_KEPT,
    Label,
    LabelFields,
    check_request_id,
    check_side,
    check_values,
    is_pair,
    ranges,
)
from inferroute.rollouts.feedback._result import FeedbackResult
from inferroute.rollouts.feedback._rows import RowReader, rows_of
from inferroute.rollouts.stats._arms import CANDIDATE, STABLE
from inferroute.routing import _changes, _edits
from inferroute.routing._table import Table
from inferroute.routing._traffic import Scope

if TYPE_CHECKING:
    from inferroute.rollouts._collector import Collector
    from inferroute.rollouts._run import RolloutRun
    from inferroute.rollouts.feedback._batch import LabelBatch
    from inferroute.rollouts.shadows._shadow_run import ShadowRun

_PATIENCE = 5.0
_MAX_BATCH_ID = 256
_NO_RANGES = ranges(None)
_NO_VALUES: Mapping[str, float] = {}


class Feedback:
    def __init__(
        self,
        table: Table,
        authority: Authority,
        runs: RunRegistry,
        controller: RolloutController,
        shadows: Callable[[str], "list[ShadowRun]"],
    ) -> None:
        self._table, self._authority = table, authority
        self._runs, self._controller, self._shadows = runs, controller, shadows
        self._warnings = RateLimitedLog()
        self._batches: dict[str, deque[str]] = {}  # With no store: each endpoint's latest ids.
        kinds = (events.FeedbackReceived, events.MetricFeedbackReceived)
        self._scores, self._values = map(table.journal.interest, kinds)
        self._reset()
        after_fork(self._reset)

    def _reset(self) -> None:
        self._one_batch = threading.RLock()

    # One label

    def add(
        self,
        endpoint: str,
        score: object,
        receipt: str | None,
        version: str | None,
        request_id: str | None,
        key: object,
        shadow: object = None,
    ) -> None:
        table = self._table
        # The checks that a label for a served endpoint is sure to pass are skipped.
        known = table.endpoints.get(endpoint) if type(endpoint) is str else None
        if known is None or table.closed:
            table.check_open()
            known = table.endpoints.get(endpoint := check_name("endpoint", endpoint))
        serving = known is not None and table.started
        run = self._runs.by_endpoint.get(endpoint) if serving else None
        if request_id is not None:
            check_request_id(request_id)
        if (receipt is None) == (version is None):
            raise InvalidInputError("feedback needs the answer's receipt or its version, not both")
        if version is None:
            if known is None:
                self._check_endpoint(endpoint)
            about = read_receipt(receipt, endpoint, endpoint_tag(endpoint))
            if is_pair(about.assignment):
                return self._add_pair(endpoint, run, about, score, shadow)
        if shadow is not None:
            raise InvalidInputError("shadow= needs the .receipt of a pair that a judge was given")
        values = check_values(score, self._ranges(endpoint, None) if run is None else run.ranges)
        label: LabelFields
        if version is None:
            label = about + (values, table.clock.time(), _NO_VALUES, False)  # noqa: RUF005
        else:
            if known is None or type(version) is not str or version not in known.versions:
                version = self._own_version(endpoint, check_name("version", version))
            if request_id is None:
                label = (
                    version,
                    None,
                    None,
                    None,
                    hash_key(key),
                    (),
                    values,
                    None,
                    _NO_VALUES,
                    False,
                )
            else:
                label = self._by_request_id(run, version, request_id, key, values)
        # Until the router starts, nothing has looked whether metrics are collected.
        journal = table.journal
        if journal.observed or self._scores.wanted or self._values.wanted or not table.started:
            self._announce(endpoint, Label(*label), request_id)
        if not serving:
            journal.drain()  # No background thread does it.
            self._controller.send_label(endpoint, Label(*label))
        elif run is not None and run.verdict is None and run.active and run.add_label(label):
            self._controller.on_outcome(run, urgent=False)
        return None

    def _add_pair(
        self, endpoint: str, run: "RolloutRun | None", about: Receipt, live: object, shadow: object
    ) -> None:
        """It is no event, as the pairs that get labels may be no fair sample of either version."""
        attempt = about.assignment and about.assignment.attempt
        shadows = self._shadows(endpoint) if self._table.started else []
        own = next((each for each in shadows if each.attempt_id == attempt), None)
        staged = run if run is not None and run.attempt_id == attempt else None
        known = owner.ranges if (owner := own or staged) else _NO_RANGES
        now = self._table.clock.time()
        label = Label(*about, check_side(live, known), now, check_side(shadow, known))
        if own is not None:
            if own.add_label(label):
                own.look()
        elif staged is None and self._authority.evidence is not None:
            self._controller.send_label(endpoint, label)
        elif run is None or not run.live:
            self._warnings.warn(causes.STRAY_PAIR, endpoint)
        elif run.add_label(label):
            self._controller.on_outcome(run, urgent=False)

    def _ranges(self, endpoint: str, run: "RolloutRun | None") -> dict[str, float]:
        if run is not None:
            return run.ranges
        known = self._table.endpoints.get(endpoint)
        progress = None if known is None else read(known.traffic.trial)
        return _NO_RANGES if progress is None else ranges(progress.plan.guards)

    def _check_endpoint(self, endpoint: str) -> None:
        """With a store an unknown name stands: another worker may have it."""
        if self._authority.evidence is None:
            _edits.find(self._table.endpoints, endpoint)

    def _by_request_id(
        self,
        run: "RolloutRun | None",
        version: str,
        request_id: str,
        key: object,
        values: dict[str, float],
    ) -> LabelFields:
        hashed, request = hash_key(key), shorten(request_id)
        if run is not None:
            arm = {run.progress.stable: STABLE, run.trial.candidate: CANDIDATE}.get(version)
            remembered, assigned = run.recent.find(request_id, arm)
            if assigned is not None:
                place, time, own_key, _, segments = assigned
                hashed = hashed if own_key is None and key is not None else unit_of(assigned)
                now, assignment = self._table.clock.time(), shared_assignment(*place)
                about = version, request, assignment, time, hashed, segments
                return *about, values, now, _NO_VALUES, False
            if remembered:
                return Label(version, request, None, 0.0, hashed, (), values)
        return Label(version, request, None, None, hashed, (), values)

    def _own_version(self, endpoint: str, name: str) -> str:
        """What an alias means. With a store an unknown name stands: another worker may have it."""
        known = self._table.endpoints.get(endpoint)
        if (known is None and self._authority.evidence) or (known and name in known.versions):
            return name
        try:
            known = _edits.find(self._table.endpoints, endpoint)
            return _changes.own_version(known.traffic, Scope(endpoint, known.versions), name)
        except NotFoundError:
            if self._authority.evidence is None:
                raise
            return name

    def _announce(self, endpoint: str, label: Label, request_id: str | None) -> None:
        emit = self._table.journal.emit
        if request_id is None and label.request and not label.request.startswith("@"):
            request_id = label.request
        about = {**self._answerer(endpoint, label.version), "request_id": request_id}
        for name, value in label.values.items():
            if math.isnan(value):
                continue
            if name == SCORE:
                emit(events.FeedbackReceived, score=value, **about)
            else:
                emit(events.MetricFeedbackReceived, metric=name, value=value, **about)

    def _answerer(self, endpoint: str, version: str) -> dict[str, str]:
        """A receipt has a hash in place of a long name, and may name another endpoint's version."""
        if version.startswith("@"):
            known = self._table.endpoints.get(endpoint)
            names = () if known is None else known.versions
            version = next((name for name in names if shorten(name) == version), version)
        elif "@" in version:
            endpoint, _, version = version.partition("@")
        return {"endpoint": endpoint, "version": version}

    # A batch

    def add_batch(self, endpoint: str, labels: Any, batch_id: str) -> FeedbackResult:
        table = self._table
        table.check_open()
        self._check_endpoint(check_name("endpoint", endpoint))
        if not isinstance(batch_id, str) or not 0 < len(batch_id) <= _MAX_BATCH_ID:
            raise InvalidInputError(
                f"a batch's id is text of 1 to {_MAX_BATCH_ID} characters, such as "
                f"'labels-2026-03-01', not {batch_id!r:.100}"
            )
        rows, log = rows_of(labels), causes.CauseLog(endpoint)
        if (store := self._authority.evidence) is None:
            batch, is_new = self._count_here(endpoint, rows, batch_id, log)
        else:
            batch, is_new = self._send_batch(store, endpoint, rows, batch_id, log)
        if not is_new:
            log.note(causes.REPEATED_BATCH, batch_id)
            count = batch.accepted + batch.dropped.total()
            return FeedbackResult(accepted=0, dropped={causes.REPEATED_BATCH: count})
        for (version, metric), (values, total) in batch.sums.items():
            about = {**self._answerer(endpoint, version), "batch_id": batch_id, "metric": metric}
            table.journal.emit(
                events.FeedbackBatchReceived, count=values, mean=total / values, **about
            )
        table.journal.drain()
        return FeedbackResult(accepted=batch.accepted, dropped=dict(batch.dropped))

    def _count_here(
        self, endpoint: str, rows: Iterable[Any], batch_id: str, log: causes.CauseLog
    ) -> tuple["LabelBatch", bool]:
        with self._one_batch:
            run = self._runs.by_endpoint.get(endpoint) if self._table.started else None
            run = run if run is not None and run.live else None
            collectors: list[Collector] = [*self._shadows(endpoint), *filter(None, [run])]
            batch = self._reduce(endpoint, rows, {each: each.seen() for each in collectors}, log)
            ids = self._batches.setdefault(endpoint, deque(maxlen=BATCHES_KEPT))
            if batch_id in ids:
                return batch, False
            if batch.uses_id:
                ids.append(batch_id)
            for collector, part in zip(collectors, batch.parts, strict=True):
                collector.add_batch(*part.folded(collector.seen(), self._table.clock.time()))
            if run is not None:
                self._controller.settle(run)
            return batch, True

    def _send_batch(
        self,
        store: RouterStore,
        endpoint: str,
        rows: Iterable[Any],
        batch_id: str,
        log: causes.CauseLog,
    ) -> tuple["LabelBatch", bool]:
        outbox = import_safely("inferroute.rollouts.store._outbox")
        with _as_store_error():
            if self._table.started:  # A rollout that it has only just declared must have begun.
                self._controller.flush(_PATIENCE)
            if (traffic := store.traffic(endpoint)) is None:
                raise NotFoundError(f"the store knows no endpoint {endpoint!r}")
            trial, clock = traffic.active_trial, self._table.clock
            collectors = list(shadow_runs().stored_runs(store, endpoint, clock).values())
            if trial is not None and (progress := read(trial)) and progress.since is not None:
                collectors.append(new_run(endpoint, trial, progress, clock, shared=True))
            seen = {each: each.read_total(store).seen for each in collectors}
        batch = self._reduce(endpoint, rows, seen, log)
        with _as_store_error():
            is_new = outbox.send_batch(store, endpoint, batch_id, batch)
        self._controller.hurry()
        return batch, is_new

    def _reduce(
        self,
        endpoint: str,
        rows: Iterable[Any],
        seen: Mapping["Collector", Mapping[int, Any]],
        log: causes.CauseLog,
    ) -> "LabelBatch":
        """``seen`` has the labels that each of the endpoint's shadows, and its rollout, has had."""
        module, known = import_safely("inferroute.rollouts.feedback._batch"), dict[str, float]()
        for each in [self._ranges(endpoint, None), *(collector.ranges for collector in seen)]:
            known |= {name: max(largest, known.get(name, 0.0)) for name, largest in each.items()}
        parts = [module.BatchPart(each.filing(), labels) for each, labels in seen.items()]
        batch: LabelBatch = module.LabelBatch(RowReader(endpoint, known), log, parts)
        batch.take(rows, self._table.clock.time())
        return batch


@contextmanager
def _as_store_error() -> Iterator[None]:
    """A store that a user wrote may raise anything."""
    try:
        yield
    except InferRouteError:
        raise
    except Exception as error:
        raise StoreError(f"the batch may not be stored, so send it again: {error!r}") from error
