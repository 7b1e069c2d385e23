"""Collecting evidence in one process, for a rollout or a shadow, and pooling it in the store.

A request or a label only appends to a list. Those lists are folded into evidence in bulk. The
entries' fields lie end to end, as a tuple kept for each would set the garbage collector going.
"""

import math
import threading
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

from inferroute._runtime._clock import Clock
from inferroute._runtime._process import after_fork
from inferroute.rollouts._authority import StoredEvidence
from inferroute.rollouts._gathering import OwnEvidence
from inferroute.rollouts._probes import Probes
from inferroute.rollouts._progress import Progress
from inferroute.rollouts.feedback._causes import CauseLog
from inferroute.rollouts.feedback._filing import Filing
from inferroute.rollouts.feedback._labels import LABEL_FIELDS, LabelFields, ranges
from inferroute.rollouts.stats._analysis import Analysis
from inferroute.rollouts.stats._evidence import Evidence
from inferroute.rollouts.stats._outcome import OUTCOME_FIELDS, Outcome
from inferroute.rollouts.stats._tally import Array
from inferroute.rollouts.store import _keys
from inferroute.rollouts.store._evidence_store import EvidenceStore
from inferroute.rollouts.store._outbox import Outbox


class Collector:
    """Safe from any thread. Its lock is held for no I/O, and takes no other lock."""

    def __init__(self, endpoint: str, progress: Progress, clock: Clock, *, shared: bool) -> None:
        self.endpoint = endpoint
        self.models = progress.models
        """What the stored state names its models, or will once it has begun."""
        self.analysis = Analysis(progress.plan)
        self.ranges = ranges(progress.plan.guards)
        self._clock, self._shared = clock, shared
        self._monotonic = clock.monotonic
        self._log = CauseLog(endpoint)
        self._reset()
        after_fork(self._reset)

    def _reset(self) -> None:
        self.outcomes: list[Any] = []
        self.labels: list[Any] = []
        self.countdown = 0
        self.next_look = math.inf
        """A look is due after ``countdown`` more outcomes, or at this monotonic time."""
        self.probes = Probes()
        self.behind = self._shared  # The store may know more, even of a rollout that has ended.
        self._lock = threading.Lock()
        self._own = OwnEvidence(self.analysis, shared=self._shared)
        self._folded = self._confirmed = self._sending = 0  # Running counts of observations.
        self._pooled: Evidence | None = None
        self._outbox: Outbox | None = None
        self._store: EvidenceStore | None = None

    @property
    def progress(self) -> Progress:
        raise NotImplementedError

    @property
    def attempt_id(self) -> bytes:
        return self.progress.attempt_id(self.models)

    # Gathering

    def add_outcomes(self, *outcomes: Outcome) -> bool:
        """Return whether a look is due."""
        self.outcomes += [*chain.from_iterable(outcomes)]  # In one step, as others append too.
        self.countdown -= 1
        return self.due

    def add_label(self, label: LabelFields) -> bool:
        self.labels += label
        self.countdown -= 1
        return self.due

    @property
    def due(self) -> bool:
        return self.countdown <= 0 or self._monotonic() >= self.next_look

    @property
    def backlog(self) -> int:
        return _count(self.outcomes, self.labels)

    def filing(self) -> Filing:
        return Filing(self.progress, self.attempt_id, self.analysis, self._log, self._clock.time())

    def seen(self) -> Mapping[int, Array]:
        with self._lock:
            self._fold()
            return self._own.total.seen

    def add_batch(self, evidence: Evidence, fingerprints: Array) -> None:
        with self._lock:
            self._own.add_batch(evidence, fingerprints)

    def _fold(self, overdue: Sequence[Outcome] = ()) -> int:
        """Return how many outcomes and labels were waiting."""
        now = self._clock.time()
        # Other threads may append meanwhile, so only what is there now is taken. Labels are taken
        # first, so that none is counted before its pair.
        labels, outcomes = self.labels[:], self.outcomes[:]
        del self.outcomes[: len(outcomes)], self.labels[: len(labels)]
        self._folded += (waiting := _count(outcomes, labels))
        if outcomes or overdue:
            self._own.add_outcomes([*outcomes, *chain.from_iterable(overdue)], now)
        if labels:
            self._own.add_labels(labels, self.filing(), now)
        return waiting

    def _review(self, total: Evidence) -> Evidence:
        self.analysis.review(total, self.progress.since, self.progress.step, self._clock.time())
        return total

    # The store. Each of these blocks, and is for one thread at a time.

    @property
    def unsent(self) -> bool:
        unconfirmed = self._outbox is not None and self._outbox.unconfirmed is not None
        return self._shared and bool(self.backlog or self._own.has_unsent or unconfirmed)

    @property
    def unconfirmed(self) -> int:
        """How many requests and labels the store may not have."""
        return self.backlog + self._folded - self._confirmed if self.unsent else 0

    def send(self, stored: StoredEvidence, *, alarm: bool = False) -> None:
        outbox = self._outbox = self._outbox or Outbox(
            _keys.attempt_prefix(self.endpoint, self.progress),
            None if self._store is None else self._store.turns.worker,
        )
        outbox.send(stored)
        self._confirmed = self._sending
        with self._lock:
            self._fold()
            self._sending = self._folded
            if self._own.has_unsent:
                outbox.unconfirmed = self._own.take_unsent()
        outbox.send(stored, alarm=alarm)
        self._confirmed = self._sending

    def _store_in(self, stored: StoredEvidence) -> EvidenceStore:
        self._store = self._store or EvidenceStore(stored, self.endpoint, self.progress)
        return self._store

    def read_total(self, stored: StoredEvidence) -> Evidence:
        """For a process that is not serving. It sends nothing and decides nothing."""
        store = EvidenceStore(stored, self.endpoint, self.progress)
        self._pooled = self._review(store.read(self.analysis, self._clock.time()))
        return self._pooled

    def leave(self, stored: StoredEvidence) -> None:
        if self._outbox is not None:
            self._outbox.leave(stored)
        if self._store is not None:
            self._store.turns.leave()


def _count(outcomes: list[Any], labels: list[Any]) -> int:
    return len(outcomes) // OUTCOME_FIELDS + len(labels) // LABEL_FIELDS
