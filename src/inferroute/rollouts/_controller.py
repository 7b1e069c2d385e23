"""Acting on evidence: at once in this process, then through the store for all the others."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Protocol

from inferroute._runtime._background import Background
from inferroute._runtime._deadline import Deadline
from inferroute._runtime._process import after_fork, log
from inferroute._runtime._rate_limited_log import RateLimitedLog
from inferroute.rollouts import _commands as commands
from inferroute.rollouts._authority import Authority, RouterStore
from inferroute.rollouts.feedback._labels import Label
from inferroute.rollouts.feedback._sender import LabelSender
from inferroute.routing._table import Table

if TYPE_CHECKING:
    from inferroute.rollouts._run import Decision, RolloutRun

_IDLE_SECONDS = _SYNC_SECONDS = 1.0
_SHORTEST_PAUSE = 0.05
_REASON = 1000  # The most characters of a reason that history keeps.
_LISTEN_SECONDS = 0.1
_VERDICT_PATIENCE = 0.25
_FOLDING_PATIENCE = 5.0
_MAX_BACKLOG = 8192  # Beyond this, callers help the background thread, which bounds the memory.


class _OneAtATime:
    """Lets one thread of the process fold evidence in the background. Where a process has many
    routers, more would only take the interpreter from the threads that read their tables."""

    def __init__(self) -> None:
        self._reset()
        after_fork(self._reset)

    def _reset(self) -> None:
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def turn(self, patience: float) -> Iterator[bool]:
        lock = self._lock
        taken = lock.acquire(timeout=patience)
        try:
            yield taken
        finally:
            if taken:
                lock.release()


_folding = _OneAtATime()


class Sender(Protocol):
    """Labels or shadows, whose evidence goes to the store on the same thread as a rollout's."""

    @property
    def busy(self) -> bool: ...

    @property
    def used(self) -> bool:
        """Whether it may have left something in the store for ``leave`` to remove."""

    def deliver(self, store: RouterStore, /) -> None: ...

    def leave(self, store: RouterStore, /) -> None: ...


class RolloutController:
    """With no store, callers judge the evidence when a look is due. With one, a thread does."""

    def __init__(
        self, table: Table, authority: Authority, runs: Callable[[], Iterable["RolloutRun"]]
    ) -> None:
        self._table = table
        self._authority = authority
        self._runs = runs
        self._warnings = RateLimitedLog()
        self.senders: list[Sender] = []
        self._leaving = False
        self._background = Background("rollouts", self._sync, _SYNC_SECONDS, rest=_SHORTEST_PAUSE)
        self._listener = Background("rollouts", self._listen, _LISTEN_SECONDS)
        self._overtaker = Background("rollouts", self._send_verdicts)
        self._threads = self._background, self._listener, self._overtaker
        self._reset()
        after_fork(self._reset)

    def _reset(self) -> None:
        self._labels = LabelSender(self._table.clock)
        self._stalled = Deadline(0.0)  # It passes unless exchanges keep their pace.

    def models(self, endpoint: str, stable: str, candidate: str) -> tuple[str, ...]:
        return tuple(self._authority.model(endpoint, version) for version in (stable, candidate))

    def on_outcome(self, run: "RolloutRun", *, urgent: bool) -> None:
        """On a request's path, so it never waits for the store."""
        shared, decision = self._authority.evidence is not None, None
        if urgent:
            run.look(urgent=True)
            if shared and run.raises_alarm():
                self.hurry()
        due = run.verdict is None and (run.backlog > _MAX_BACKLOG if shared else run.due)
        if due:
            # The garbage collector can end a request at any moment, also in the middle of a look.
            decision = run.look(wait=False)
        if shared and run.due:
            run.put_off_look()
        self._cut_off(run)
        if shared or not (due or run.verdict):
            return
        try:  # Around the acquire too, since Ctrl-C can come just after it.
            if run.acting.acquire(blocking=False):
                self._act(run, decision)
        except BaseException:
            self._table.refresh(run.endpoint)  # A change may be recorded, and not yet in force.
            raise
        finally:
            try:  # noqa: SIM105 - suppress() makes calls, at which Ctrl-C could skip the release
                run.acting.release()
            except RuntimeError:
                pass  # Another thread has it.

    def _cut_off(self, run: "RolloutRun") -> None:
        """After a verdict the candidate gets no more requests, however long the store takes."""
        if run.verdict is not None and run.trial.active:
            self._table.refresh(run.endpoint)
            self.hurry()
            if self._authority.evidence is not None:
                self._overtaker.ask(_VERDICT_PATIENCE)

    def _send_verdicts(self) -> None:
        """Those that ``_sync`` has not come to, as when a write of evidence hangs."""
        for run in self._runs():
            if run.verdict is not None and run.trial.active:
                with contextlib.suppress(Exception):  # `_sync` tries again, and reports it.
                    self._act(run, None)

    def send_label(self, endpoint: str, label: Label) -> None:
        """For an endpoint that this process is not serving."""
        if self._authority.evidence is not None:
            self._background.ask(0.0 if self._labels.add(endpoint, label) else None)

    def hurry(self) -> None:
        if self._authority.evidence is not None:
            self._background.ask(0.0)

    def start(self) -> None:
        if self._authority.evidence is None:
            self.flush(0.0)
        self.tick()

    def tick(self) -> None:
        runs = [run for run in self._runs() if _unfinished(run)]
        if self._authority.evidence is None:
            for run in runs:
                # Under traffic only callers look, so this thread's timing changes no verdict.
                idle = time.monotonic() - run.active_at > _IDLE_SECONDS
                if idle and (run.due or run.backlog or run.in_flight.requests):
                    self.settle(run)
        elif self._busy():
            self._background.ask(0.0 if any(run.changed for run in runs) else None)
            exchanging = not self._stalled.passed
            for run in runs:
                if run.live and not run.changed and run.wants_look(exchanging=exchanging):
                    with _folding.turn(0.0) as taken:
                        if taken:
                            run.look(wait=False)
                    self._cut_off(run)

    def settle(self, run: "RolloutRun") -> None:
        """Bring a rollout up to date. It is for a router with no store."""
        with run.acting:
            decision = run.look()
            self._cut_off(run)
            self._act(run, decision)

    def flush(self, timeout: float) -> bool:
        if self._authority.evidence is not None:
            unread = any(run.unread for run in self._runs())
            return not (unread or self._busy()) or self._background.flush(timeout)
        for run in self._runs():
            if self._table.started and _unfinished(run):
                self.settle(run)
        return True

    def hand_over(self, timeout: float) -> None:
        """Wait for the store to take any verdict that holds only here so far, and to hear that a
        rollout has begun, as its evidence has nowhere to go until then."""
        runs = [run for run in self._runs() if run.trial.active]
        untold = (run.verdict or (run.progress.since is None and run.unsent) for run in runs)
        if self._authority.evidence is not None and any(untold):
            self._background.flush(timeout)

    def close(self, timeout: float) -> None:
        if self._authority.evidence is None:
            return
        self._leaving, deadline = True, Deadline(timeout)
        self.flush(timeout)
        for thread in self._threads:
            thread.close(deadline.left())
        self._labels.report_losses()
        for run in self._runs():
            if lost := run.unconfirmed:
                log.warning(
                    "router %r closes before its store has confirmed %d requests and labels of the "
                    "rollout of %r, which are lost",
                    *(self._table.name, lost, run.endpoint),
                )

    def reopen(self) -> None:
        self._leaving = False
        for thread in self._threads:
            thread.reopen()
        self._reset()

    def _act(self, run: "RolloutRun", decision: "Decision | None") -> None:
        if self._table.closed:
            return  # The evidence is still pooled, so the next worker comes to the same verdict.
        (trial, seen), now = run.standing, self._table.clock.time()
        command = partial(self._authority.command, run.endpoint)
        if not trial.active:
            if commands.unrecorded_end(trial, seen):
                command("rollout", partial(commands.record_end, now=now))
            return
        models = self.models(run.endpoint, seen.stable, trial.candidate)
        if seen.since is not None and seen.models != models:
            command("rollout", partial(commands.begin, seen=seen, now=now, models=models))
        elif (why := run.verdict) is not None:
            command(
                "rollback",
                partial(commands.condemn, seen=seen, now=now, why=why),
                reason=why[:_REASON],
            )
        elif seen.since is None:
            command("rollout", partial(commands.begin, seen=seen, now=now, models=models))
        elif decision is not None:
            # It is about the step that was judged, which another worker may have ended since.
            seen, why = decision.progress, decision.why
            plan = seen.plan
            ends = seen.step + 1 == len(plan.steps) and (seen.approved or not plan.approval)
            action = "rollback" if not decision.passed else "promote" if ends else "rollout"
            change = commands.advance if decision.passed else commands.expire
            command(action, partial(change, seen=seen, now=now, why=why), reason=why[:_REASON])

    def _busy(self) -> bool:
        runs = self._runs() if self._table.started else ()
        senders = (self._labels, *self.senders)
        sending = any(each.busy or (self._leaving and each.used) for each in senders)
        return sending or any(map(_unfinished, runs))

    def _sync(self) -> bool:
        store, thorough = self._authority.evidence, self._background.flushing
        assert store is not None
        runs = list(self._runs()) if self._table.started else []
        pending = [run for run in runs if _unfinished(run) or (thorough and run.unread)]
        jobs = [partial(self._sync_one, store, run, thorough) for run in pending]
        jobs += [partial(each.deliver, store) for each in (self._labels, *self.senders)]
        if self._leaving:
            jobs += [partial(each.leave, store) for each in (self._labels, *self.senders)]
            jobs += [partial(run.leave, store) for run in runs]
        succeeded = True
        for job in jobs:
            try:
                job()
            except Exception as error:
                succeeded = False
                template = "rollouts of router %r cannot use the store, and will try again: %r"
                self._warnings.warn(template, self._table.name, error)
        self._stalled = Deadline(1.5 * _SYNC_SECONDS)
        if self._busy() and not self._leaving:
            self._background.ask()
        if succeeded and store.workers > 1 and any(run.merging for run in runs):
            self._listener.ask()
        return succeeded

    def _listen(self) -> None:
        """Between merges, the merger watches for another worker's alarm."""
        # `_sync` reports a store that fails, and begins this again once it works.
        with contextlib.suppress(Exception):
            if runs := [run for run in self._runs() if run.merging]:
                if any(run.hears_alarm() for run in runs):
                    self.hurry()
                self._listener.ask()

    def _sync_one(self, store: RouterStore, run: "RolloutRun", thorough: bool) -> None:
        was_active = run.active
        if not thorough and run.makes_way(store.workers):
            return
        with _folding.turn(0.0 if thorough else _FOLDING_PATIENCE):
            run.look(urgent=not (thorough or run.look_waits or run.due))
        if was_active and not thorough and run.makes_way(store.workers):
            return  # It ended during the look, as it will in some worker of any large fleet.

        def act() -> None:
            self._cut_off(run)
            self._act(run, None)

        act()  # A verdict goes first, and even if the evidence cannot follow.
        if run.progress.since is None:
            return
        try:
            decision = run.exchange(store, thorough=thorough, workers=store.workers, on_verdict=act)
        finally:
            self._cut_off(run)
        if decision is not None or run.verdict is not None:
            self._act(run, decision)


def _unfinished(run: "RolloutRun") -> bool:
    trial, progress = run.standing
    if trial.active or commands.unrecorded_end(trial, progress):
        return True
    return progress.since is not None and (run.unsent or run.behind)
