"""The routing table: writers validate, load, then publish. Readers never wait for them."""

import threading
from collections import ChainMap
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

from attrs import evolve

from inferroute._runtime._clock import Clock
from inferroute._runtime._deadline import Deadline
from inferroute._runtime._process import after_fork, log
from inferroute.backends._spec import VersionSpec
from inferroute.backends._version import Version
from inferroute.backends._workers import Workers
from inferroute.errors import ClosedError
from inferroute.events._bus import EventBus
from inferroute.events._journal import Journal
from inferroute.events._records import Route
from inferroute.events._types import RoutingChanged
from inferroute.routing._compile import Compiler
from inferroute.routing._edits import Changes, Endpoints, check_spaces, find
from inferroute.routing._inventory import Inventory, await_closes
from inferroute.routing._loads import (
    LOAD_SECONDS,
    Load,
    Loads,
    Name,
    may_block,
    modules_being_imported,
)
from inferroute.routing._plan import Plan
from inferroute.routing._service import Service, Watcher
from inferroute.routing._traffic import Endpoint, Traffic

_CLOSE_WAIT = 1.0  # How long a writer waits for an idle version that it retired to close.


class Table:
    """What a router should serve (``endpoints``), and the plans that requests read.

    ``open_plans`` is empty unless the router is serving, so a request needs no other check. It
    becomes ``plans`` once the models have loaded (``started``) and the services too. Each plan
    is immutable, and a change replaces plans with one ``dict.update``. To iterate over either
    mapping, hold ``lock`` or copy it first. Nothing loads, closes or waits under ``lock``.
    """

    def __init__(
        self,
        name: str,
        clock: Clock,
        bus: EventBus,
        host: Callable[[], Any] = lambda: None,
        load_timeout: float = LOAD_SECONDS,
    ) -> None:
        self._load_timeout = load_timeout
        self.name = name
        self.clock = clock
        self.bus = bus
        self.journal = Journal(name, clock, bus)
        self.services: list[Service] = []
        self.endpoints: dict[str, Endpoint] = {}
        self.open_plans: dict[str, Plan] = {}
        self.closed = False
        self._host = host
        self._callers: dict[str, set[str]] = {}
        self._had_empty_key: set[str] = set()
        self._reset()
        after_fork(self._reset)

    def _reset(self) -> None:
        self.open_plans.clear()
        self.plans: dict[str, Plan] = {}
        self.serving = False
        self.lock = threading.RLock()
        self.started = False
        self.inventory = Inventory(self.journal, self._host)
        self.loads = self.inventory.loads = Loads(
            self.lock, self._load_timeout, self.inventory.new, self._take_pending, self._retire
        )
        self.last_plans: dict[str, Plan] = {}  # For the nested calls that finish during a close.
        self._previews: dict[str, Plan] = {}

    @property
    def workers(self) -> Workers:
        return self.inventory.workers

    def callers(self, endpoint: str) -> set[str]:
        """The endpoints that send requests to this one's versions."""
        return set(self._callers.get(endpoint, ()))

    def failures(self) -> dict[str, str]:
        """Why each ``endpoint@version`` that should be loaded is not."""
        failed = {
            each.handle.name: str(each.error) for each in list(self.inventory.failed.values())
        }
        late = (load for load in self.loads.running.copy() if load.late and load.claims)
        return failed | {load.version.handle.name: load.problem() for load in late}

    def wake(self, endpoint: str, version: str) -> Load | None:
        """The load that a request for this version must wait for. A dormant one begins now."""
        name, inventory = (endpoint, version), self.inventory
        with self.lock:
            if not self.closed and (spec := inventory.dormant.pop(name, None)) is not None:
                inventory.pending[name] = self.loads.claim(name, spec)
            load = inventory.pending.get(name)
        self.loads.start([load] if load else [])
        return load

    def check_open(self) -> None:
        if self.closed:
            raise ClosedError(
                f"router {self.name!r} is closed; start it again, or create a new one"
            )

    def plan(self, endpoint: str) -> Plan:
        """The plan in force or, before the start, the one that would be if every model loaded."""
        with self.lock:
            self.check_open()
            known = find(self.endpoints, endpoint)
            if self.started:
                return self.plans[endpoint]
            if endpoint not in self._previews:
                self._previews[endpoint] = self._compiler(known).compile()
            return self._previews[endpoint]

    def plan_for(self, endpoint: str, nested: bool) -> Plan:
        """The plan for a request. One that was accepted before a close may make ``nested`` ones."""
        if isinstance(endpoint, str):
            plan = self.open_plans.get(endpoint) or (
                self.last_plans.get(endpoint) if nested else None
            )
            if plan is not None:
                return plan
        return self.plan(endpoint)

    def apply(
        self,
        build: Callable[[], Changes],
        action: str,
        *,
        tolerate: bool = False,
        then: Callable[[], object] = lambda: None,
    ) -> None:
        """Publish what ``build`` returns, or raise and change nothing. This blocks while loading.

        ``build`` runs under the lock, and again after each round of loading, so that it always
        sees the table that it changes. ``then`` runs under the lock, once, when the last result of
        ``build`` is about to be published.

        This does not wait for a load that the caller has claimed and begun or, with ``tolerate``,
        for any; nor is a failed load then an error. Meanwhile that version's traffic goes to the
        model that it is to replace, or else to stable.
        """
        self._write(build, action, lambda _: tolerate, then, starting=False)

    def start(self) -> None:
        """Load the versions. Only a stable one must load, and is waited for without limit."""

        def optional(name: Name) -> bool:
            endpoint = self.endpoints.get(name[0])
            return endpoint is None or endpoint.traffic.stable != name[1]

        self._write(lambda: dict(self.endpoints), "start", optional, lambda: None, starting=True)

    def serve(self) -> None:
        """Let requests in."""
        with self.lock:
            self.check_open()
            self.open_plans.update(self.plans)
            self.plans = self.open_plans
            self.serving = True

    def refresh(self, *endpoints: str, action: str | None = None) -> None:
        """Compile these endpoints again, or all of them: ``adjust`` or ``watcher`` has changed.

        With an ``action``, each one whose weights change is announced.
        """
        with self.lock:
            names = endpoints or list(self.endpoints)
            if action is None:
                self._compile(names)
            else:
                self._compile_and_announce(names, action, ())

    def stop(self) -> None:
        """Take no more requests or changes."""
        with self.lock:
            self.closed = True
            self.last_plans.update(self.plans)
            self.plans.clear()
        self.loads.abandon_all()

    def reopen(self) -> None:
        """After a close, be as before the start. Work that outlasted the close goes on."""
        with self.lock:
            self.plans = {}
            self.serving = self.started = self.closed = False
            self.inventory.failed.clear()
            self.workers.reopen()
            self.loads.watch.reopen()

    def retire_all(self) -> None:
        with self.lock:
            self.last_plans.clear()
            versions = list(self.inventory.serving.values())
            self.inventory.serving.clear()
            self.inventory.pending.clear()
            self.inventory.dormant.clear()
        self.inventory.retire(versions, lambda _: None)

    def _write(
        self,
        build: Callable[[], Changes],
        action: str,
        optional: Callable[[Name], bool],
        then: Callable[[], object],
        *,
        starting: bool,
    ) -> None:
        claimed: list[Load] = []
        unwanted: list[Version] = []
        inventory, loads = self.inventory, self.loads
        inventory.writers += 1
        try:
            while True:
                with self.lock:
                    self.check_open()
                    changes = build()
                    self._validate(changes)
                    serve = starting or self.started
                    missing = dict(self._missing(changes, action)) if serve else {}
                    wanted = {name: loads.claim(name, spec) for name, spec in missing.items()}
                    claimed += wanted.values()
                    for name, load in wanted.items():
                        if load.ended and load.version.error is not None and not optional(name):
                            raise load.version.error
                    new = [
                        each for each in wanted.values() if each.began is None and not each.queued
                    ]
                    if not new:
                        then()
                        self.started = serve
                        unwanted += self._publish(changes, wanted, action)
                        return
                self._load(new, optional, starting=starting)
        finally:
            try:
                self._retire(unwanted)
                unwanted += [each.version for each in claimed if each.ended and not each.gone]
                loads.release(claimed)
            finally:
                inventory.writers -= 1
            unwanted = [each for each in unwanted if each.handle.retired]
            closing = [each for each in unwanted if not each.waits_for_this_thread]
            await_closes(closing, Deadline(_CLOSE_WAIT))
            if not self.started:
                self.journal.drain()  # The maintenance thread is not running yet.

    def _load(self, new: list[Load], optional: Callable[[Name], bool], *, starting: bool) -> None:
        """Load on this thread what must load, and what only this thread can import."""
        importing = modules_being_imported() if starting else []
        elsewhere = []
        for load in new:
            names_it = any(f"'{each}:" in str(load.spec.declared) for each in importing)
            if optional(load.name) and may_block(load.spec) and not names_it:
                elsewhere.append(load)
            else:
                self.loads.run(load)
                if load.version.error is not None and not optional(load.name):
                    raise load.version.error
        if starting:  # First the versions that get traffic.
            used = {
                (arm.rpartition("@")[0] or endpoint.name, arm.rpartition("@")[2])
                for endpoint in list(self.endpoints.values())
                for arm, _ in endpoint.references()
            }
            elsewhere.sort(key=lambda load: load.name not in used)
        self.loads.start(elsewhere)
        if starting:
            deadline = Deadline(self.loads.limit)
            self.loads.wait(elsewhere, lambda: deadline.passed)

    def _take_pending(self, load: Load) -> list[Version]:
        """Put in place a version whose load ended after its change. Hold the lock."""
        if self.inventory.pending.get(load.name) is not load:
            return []
        replaced = self.inventory.put(load.name, load)
        self._compile_and_announce([endpoint := load.name[0]], "load", [endpoint])
        return list(filter(None, [replaced]))

    def _retire(self, versions: Iterable[Version]) -> None:
        self.inventory.retire(versions, self._forget)

    def _validate(self, changes: Changes) -> None:
        after: Any = ChainMap(dict(changes), self.endpoints)
        for name in self._affected(changes):
            if (endpoint := after.get(name)) is not None:
                check_spaces(after, endpoint)

    def _affected(self, changed: Iterable[str]) -> list[str]:
        """These endpoints, their callers and those callers' callers: a plan holds other endpoints'
        versions, and also the fallbacks of those.
        """
        names = dict.fromkeys(changed)
        for _ in range(2):
            for name in list(names):
                names.update(dict.fromkeys(self._callers.get(name, ())))
        return list(names)

    def _missing(self, changes: Changes, action: str) -> Iterator[tuple[Name, VersionSpec]]:
        """What is to be loaded. A rejected version is not, unless this change asks for it."""
        inventory = self.inventory
        for endpoint in filter(None, changes.values()):
            # A worker that starts without its store takes all but stable for rejected.
            traffic = self._adjusted(endpoint) if action == "start" else endpoint.traffic
            resting = set(traffic.rejected).difference([traffic.stable], traffic.shadows)
            for version, spec in endpoint.versions.items():
                name = (endpoint.name, version)
                asked = action == "add" and inventory.dormant.get(name) is not spec
                if not inventory.has_tried(name, spec) and (version not in resting or asked):
                    yield name, spec

    def _publish(self, changes: Changes, loads: Mapping[Name, Load], action: str) -> list[Version]:
        """Put the change in force, taking from ``loads``. Return the versions to retire."""
        replaced: list[Version | None] = []
        changed, reloaded = [], {endpoint for endpoint, _ in loads}
        for name, endpoint in changes.items():
            old = self.endpoints.get(name)
            wanted = {} if endpoint is None else endpoint.versions
            for version in {} if old is None else old.versions.keys() - wanted.keys():
                replaced.append(self.inventory.put((name, version), None))
            for version, spec in wanted.items() if self.started else ():
                if (load := loads.get(key := (name, version))) is not None:
                    replaced.append(self.inventory.put(key, load))
                elif not self.inventory.has_tried(key, spec):
                    replaced.append(self.inventory.put(key, None))
                    self.inventory.dormant[key] = spec
            if endpoint != old:
                changed.append(name)
                self._register(name, old, endpoint)
        names = changes if action == "start" else [*changed, *reloaded]
        self._compile_and_announce(names, action, changed)
        return list(filter(None, replaced))

    def _register(self, name: str, old: Endpoint | None, new: Endpoint | None) -> None:
        for neighbour in () if old is None else old.neighbours():
            self._callers[neighbour].discard(name)
            if not self._callers[neighbour]:
                del self._callers[neighbour]
        if new is None:
            del self.endpoints[name]
            self._had_empty_key.discard(name)
            self.journal.counters.remove_endpoint(name)
            return
        self.endpoints[name] = new
        for neighbour in new.neighbours():
            self._callers.setdefault(neighbour, set()).add(name)

    def _compile_and_announce(
        self, names: Collection[str], action: str, changed: Collection[str]
    ) -> None:
        """Announce the ``changed`` endpoints, and any other whose weights move with them."""
        before = {name: self.plans.get(name) for name in self._affected(names)}
        skipped = self._compile(names)
        for name in changed:
            before.pop(name, None)
            self._announce(name, action, skipped.get(name, ()) if action != "load" else ())
        for name, plan in before.items():
            if plan is not None and plan.weights != self.plans.get(name, plan).weights:
                self._announce(name, action, ())

    def _compile(self, changed: Iterable[str]) -> dict[str, set[str]]:
        """Replace these plans, and their callers'. Return the rejected versions each skips."""
        self._previews.clear()
        if not self.started or self.closed:
            return {}
        names = self._affected(changed)
        compilers = {n: self._compiler(self.endpoints[n]) for n in names if n in self.endpoints}
        self.plans.update({name: compiler.compile() for name, compiler in compilers.items()})
        for name in names:
            if name not in compilers:
                self.plans.pop(name, None)
        return {name: compiler.skipped for name, compiler in compilers.items()}

    def _adjusted(self, endpoint: Endpoint) -> Traffic:
        traffic = endpoint.traffic
        for service in self.services:
            traffic = service.adjust(endpoint.name, traffic)
        return traffic

    def _compiler(self, endpoint: Endpoint) -> Compiler:
        traffic = self._adjusted(endpoint)
        return Compiler(
            endpoint if traffic is endpoint.traffic else evolve(endpoint, traffic=traffic),
            self.endpoints,
            self._version,
            self.inventory.placeholder,
            self.journal.counters.tally,
            self._watchers,
            partial(self._warn_of_empty_key, endpoint.name),
            self.started,
        )

    def _warn_of_empty_key(self, endpoint: str) -> None:
        if endpoint not in self._had_empty_key:
            self._had_empty_key.add(endpoint)
            log.warning(
                "a request to %r has an empty key. All such requests get the same version, and "
                "count as one caller in a rollout; pass key=None for a caller who has no key",
                endpoint,
            )

    def _version(self, endpoint: str, version: str) -> Version | None:
        if (loaded := self.inventory.serving.get((endpoint, version))) is not None:
            return loaded
        spec = _spec(self.endpoints, (endpoint, version))
        return None if spec is None else self.inventory.unloaded((endpoint, version), spec)

    def _watchers(self, route: Route) -> tuple[Watcher, ...]:
        found = (service.watcher(route) for service in self.services) if self.started else ()
        return tuple(watcher for watcher in found if watcher is not None)

    def _announce(self, name: str, action: str, skipped: Iterable[str]) -> None:
        endpoint = self.endpoints.get(name)
        weights: Mapping[str, float] = {}
        if endpoint is not None and self.started:
            weights = self.plans[name].weights
        elif endpoint is not None and (endpoint.traffic.rejected or self.journal.changes.wanted):
            compiler = self._compiler(endpoint)
            weights, skipped = compiler.compile().weights, compiler.skipped
        stable = None if endpoint is None else endpoint.traffic.stable
        self.journal.emit(
            RoutingChanged, endpoint=name, action=action, stable=stable, weights=dict(weights)
        )
        for version in sorted(skipped):
            log.warning(
                "version %r of endpoint %r was rejected by a rollback, so it is skipped; "
                "lift that with retry=True, or with promote",
                version,
                name,
            )

    def _forget(self, name: Name) -> None:
        with self.lock:  # Or the version could be added again, and lose its tally.
            if _spec(self.endpoints, name) is None:
                self.journal.counters.remove_version(*name)


def _spec(endpoints: Endpoints, name: Name) -> VersionSpec | None:
    endpoint = endpoints.get(name[0])
    return None if endpoint is None else endpoint.versions.get(name[1])
