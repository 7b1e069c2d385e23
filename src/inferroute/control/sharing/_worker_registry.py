"""The live workers' reports and manifests, in the store.

A worker needs to know which manifests are held, and not by whom. Each has a *marker* while it is
held. A *census* reads every report, deletes the expired ones and the markers that nobody holds, and
stores a summary that names a holder or two for each manifest. In a small fleet every read is a
census. In a large one a worker reads only the summary, the markers and one holder's report for each
manifest. Whoever first finds such a holder gone, or the summary old, takes the next census.
"""

import contextlib
import math
import weakref
from collections.abc import Mapping

import attrs

from inferroute._runtime._clock import Clock
from inferroute._runtime._process import after_fork
from inferroute.control.sharing._worker_reports import HOLDERS, WorkerReport, WorkerSummary
from inferroute.control.state._json import (
    DamagedError,
    decode,
    digest,
    encode,
    new_id,
    reading,
)
from inferroute.control.state._manifest import (
    Manifest,
    ManifestEntry,
    manifest_from_dict,
    manifest_to_dict,
)
from inferroute.control.stores._store import Store
from inferroute.errors import StoreError

REPORT_SECONDS = 2.0
EXPIRY_SECONDS = 10.0
SMALL_FLEET = 8
_FULL_PACE, _SLOWEST = 250, 2.0  # Workers, and a factor.
_CENSUS_SECONDS = 5.0
_CLAIM_SECONDS = 2.0
_VANISHED_KEPT = 1000

# Workers that run the same code share one manifest, which is large and is fetched once. A marker
# for it is kept among the reports, so that one small scan lists both workers and manifests.
_LIVE = "live/"
_REPORT = "live/worker/"
_MARKER = "live/manifest/"
_MANIFEST = "manifest/"
_SUMMARY = "summary"
_JOINED = "joined"
_VANISHED = "vanished/"


# Workers in this very process need no clock to show that they are alive.
_in_this_process: "weakref.WeakValueDictionary[str, WorkerRegistry]" = weakref.WeakValueDictionary()


class WorkerRegistry:
    """One process's view of a router's workers. For one thread at a time."""

    def __init__(self, store: Store, router: str, clock: Clock) -> None:
        self.id = new_id()
        self.reports: dict[str, WorkerReport] = {}
        """Those of the live workers that were read last. After ``read_all``, that is all."""
        self.entries: dict[str, frozenset[ManifestEntry]] = {}
        """By endpoint, what the other live workers declare. It is replaced, never edited."""
        self._store, self._space, self._clock = store, _space(router), clock
        self._found: dict[str, str] = {}
        self._summary = WorkerSummary()
        self._last_changed: dict[str, float] = {}
        self._manifests: dict[str, Manifest] = {}
        self._mine: tuple[Manifest, str] | None = None
        self._leaving = False
        # Until `_spare_until`, a report counts as alive if it was so at `_read_at`.
        self._read_at, self._spare_until = math.inf, -math.inf
        after_fork(self.let_expire)

    @property
    def size(self) -> int:
        """The number of workers at the last census. Thread-safe."""
        return self._summary.workers

    @property
    def slowdown(self) -> float:
        """How many times less often to poll and report, which are most of a store's calls."""
        return _slowdown(self.size)

    def read_all(self) -> None:
        """Read every report, and write nothing."""
        self._accept(self._store.scan(self._space, _LIVE))
        self._fetch(self._held_by_others())

    def read(
        self, *, as_worker: bool, after_gap: bool = False, thorough: bool = False
    ) -> StoreError | None:
        """Bring ``entries`` up to date. Only a worker writes; a refused write is returned.

        In a large fleet, it takes ``thorough`` or a census to find a manifest that only workers of
        release 0.1 hold, as they leave no sign of it but its marker.

        After an outage every report is stale or lost, and whoever is back first must not take the
        others for dead: it renews the reports that it was reading, once, and spares the rest.
        ``after_gap`` says that this may be so.
        """
        (summary, found), refusal = self._read_some(thorough), None
        if after_gap or (self.is_listed() and _REPORT + self.id not in found):
            self._spare_until = self._clock.monotonic() + EXPIRY_SECONDS
            try:
                self._renew_others(found)
                summary, found = self._read_some(thorough)
            except StoreError as error:
                found, refusal = self._found | found, error
        self._summary = summary
        self._accept(found)
        complete = summary.workers <= SMALL_FLEET
        try:
            if not (complete or refusal) and self._takes_census(as_worker):
                self._accept(self._with_all_reports(found))
                complete = True
            if complete and as_worker and refusal is None:
                self._store_census()
        except StoreError as error:
            refusal = error
        self._fetch(self._held_by_others() if complete else self._marked_for_others())
        if len(self.reports) > SMALL_FLEET:
            self._forget_unwatched()
        return refusal

    def holders(self, endpoint: str) -> int:
        """How many other live workers declare ``endpoint``. Call ``read_all`` first."""
        manifests = (self._manifests.get(report.manifest, ()) for report in self.reports.values())
        return sum(endpoint in manifest for manifest in manifests)

    def announce(self, report: WorkerReport, manifest: Manifest) -> None:
        """Write this worker's report. Call ``read`` first."""
        joining = not self.is_listed()
        if self._mine is None or self._mine[0] is not manifest:
            self._mine, joining = (manifest, digest(manifest_to_dict(manifest))), True
        name = self._mine[1]
        mine = {_REPORT + self.id: encode(attrs.asdict(report, recurse=False) | {"manifest": name})}
        marker, changes = {_MARKER + name: "{}"}, {**mine, _VANISHED + self.id: None}
        if joining or _MARKER + name not in self._found:
            # It points the others to the marker, and stops a census that would delete that.
            changes[_JOINED] = f"{name} {new_id()}"
        if _MARKER + name not in self._found or not self._store.write(self._space, changes, marker):
            self._store.write(self._space, {**changes, **_manifest_entries(name, manifest)}, {})
        self._found.update(mine | marker)
        if not self._leaving:
            _in_this_process[self.id] = self

    def is_listed(self) -> bool:
        return _REPORT + self.id in self._found

    def let_expire(self) -> None:
        """Let this worker's report expire, in case ``leave`` never gets through. Thread-safe."""
        self._leaving = True
        _in_this_process.pop(self.id, None)

    def leave(self) -> None:
        if self._mine is not None:
            self._store.write(self._space, {_REPORT + self.id: None, _VANISHED + self.id: None}, {})

    # Reading

    def _read_some(self, thorough: bool) -> tuple[WorkerSummary, dict[str, str]]:
        """The summary, and the keys that it makes worth reading: in a small fleet, all."""
        keys = self._keys_for(self._summary, self._found)
        found = self._store.read(self._space, list(keys))
        summary = WorkerSummary.from_text(found.get(_SUMMARY))
        if summary.workers <= SMALL_FLEET:
            return summary, self._with_all_reports(found)
        if more := self._keys_for(summary, found) - keys:
            found |= self._store.read(self._space, list(more))
        if thorough:
            found |= self._store.scan(self._space, _MARKER)
        return summary, found

    def _keys_for(self, summary: WorkerSummary, found: Mapping[str, str]) -> set[str]:
        keys = {_SUMMARY, _JOINED}
        if summary.workers > SMALL_FLEET:
            joined = found.get(_JOINED, "").split()[:1]
            own = self._mine[1:] if self._mine else ()
            keys.update(_MARKER + n for n in (*summary.holders, *self._manifests, *joined, *own))
            keys.update(_REPORT + id for id in (self.id, *summary.watched_by(self.id).values()))
        return keys

    def _with_all_reports(self, found: Mapping[str, str]) -> dict[str, str]:
        others = {key: text for key, text in found.items() if not key.startswith(_LIVE)}
        return others | self._store.scan(self._space, _LIVE)

    def _accept(self, found: dict[str, str]) -> None:
        """Keep what was read, and work out which of its reports are alive."""
        now, moment = self._clock.time(), self._clock.monotonic()
        if moment >= self._spare_until:
            self._read_at = now
        reports = {}
        for key, text in found.items():
            if (report := _parse(key, text)) is None:
                continue
            # A report that keeps changing is alive, however far behind its host's clock is.
            if self._found.get(key, text) != text:
                self._last_changed[report.id] = moment
            active = moment - self._last_changed.get(report.id, -math.inf) < EXPIRY_SECONDS
            if report.expires > min(now, self._read_at) or active or report.id in _in_this_process:
                reports[report.id] = report
        self._last_changed = {
            key: when for key, when in self._last_changed.items() if key in reports
        }
        self._found, self.reports = found, reports

    def _forget_unwatched(self) -> None:
        """Only reports that are read every time may be renewed, or be seen to change."""
        kept = {self.id, *self._summary.watched_by(self.id).values()}
        for id in self.reports.keys() - kept:
            del self.reports[id], self._found[_REPORT + id]

    def _held_by_others(self) -> set[str]:
        return {report.manifest for report in self.reports.values() if report.id != self.id}

    def _marked(self) -> set[str]:
        return {key.removeprefix(_MARKER) for key in self._found if key.startswith(_MARKER)}

    def _marked_for_others(self) -> set[str]:
        """With no census, a manifest counts as held for as long as it has a marker."""
        own = {self._mine[1]: self.id} if self._mine else {}
        watched = own | self._summary.watched_by(self.id)
        return self._held_by_others() | {n for n in self._marked() if watched.get(n) != self.id}

    def _fetch(self, wanted: set[str]) -> None:
        manifests = {name: self._manifests[name] for name in wanted & self._manifests.keys()}
        if missing := [_MANIFEST + name for name in wanted - manifests.keys()]:
            for key, text in self._store.read(self._space, missing).items():
                with contextlib.suppress(DamagedError), reading("manifest"):
                    name = key.removeprefix(_MANIFEST)
                    manifests[name] = manifest_from_dict(decode(text), name)
        if manifests.keys() != self._manifests.keys():
            entries: dict[str, frozenset[ManifestEntry]] = {}
            for manifest in manifests.values():
                for endpoint, entry in manifest.items():
                    entries[endpoint] = entries.get(endpoint, frozenset()) | {entry}
            self._manifests, self.entries = manifests, entries

    def _renew_others(self, found: Mapping[str, str]) -> None:
        now = self._clock.time()
        for report in self.reports.values():
            key = _REPORT + report.id
            current = _parse(key, found.get(key, ""))
            if report.id == self.id or (current is not None and current.seen > report.seen):
                continue
            # If this worker's own report survived, then a missing one was withdrawn, not lost.
            if current is None and _REPORT + self.id in found:
                continue
            text = encode({**decode(self._found[key]), "expires": now + EXPIRY_SECONDS})
            changes = {key: text}
            if _MARKER + report.manifest not in found and report.manifest in self._manifests:
                changes |= _manifest_entries(report.manifest, self._manifests[report.manifest])
            self._store.write(self._space, changes, {key: found.get(key)})

    # The census

    def _takes_census(self, as_worker: bool) -> bool:
        """Whether one is needed, and no other worker is taking it."""
        summary, now = self._summary, self._clock.time()
        outdated = not self._marked() <= summary.holders.keys() or any(
            id not in self.reports or self.reports[id].manifest != name
            for name, id in summary.watched_by(self.id).items()
        )
        if not as_worker:
            return outdated
        if self._mine is not None:
            holders = summary.holders.get(self._mine[1], ())
            outdated |= len(holders) < HOLDERS and self.id not in holders
        old = abs(now - summary.time) > _CENSUS_SECONDS
        if not (outdated or old) or abs(now - summary.claimed) < _CLAIM_SECONDS:
            return False
        claim = {_SUMMARY: attrs.evolve(summary, claimed=now).to_text()}
        return self._store.write(self._space, claim, {_SUMMARY: self._found.get(_SUMMARY)})

    def _store_census(self) -> None:
        """If a worker comes in between, nothing is written, and the next census tries again."""
        summary = WorkerSummary.of(self.reports.values(), self._clock.time())
        keep = {_REPORT + self.id, *(_REPORT + id for id in self.reports)}
        keep.update(_MARKER + name for name in (*summary.holders, *(self._mine or ())[1:]))
        dead: dict[str, str | None] = {
            key: text
            for key, text in self._found.items()
            if key not in keep and key.startswith((_REPORT, _MARKER))
        }
        if not dead and summary == self._summary and summary.workers <= SMALL_FLEET:
            return
        bodies = [key.removeprefix(_LIVE) for key in dead if key.startswith(_MARKER)]
        changes = dict.fromkeys([*dead, *bodies]) | self._vanishings(dead)
        expected = (dead | {_JOINED: self._found.get(_JOINED)}) if bodies else dead
        if self._store.write(self._space, changes | {_SUMMARY: summary.to_text()}, expected):
            self._found = {key: text for key, text in self._found.items() if key not in dead}
            self._summary = summary

    def _vanishings(self, dead: Mapping[str, str | None]) -> dict[str, str | None]:
        """The changes that note these workers' last reports, and forget the oldest such notes."""
        reports = filter(None, (_parse(key, text or "") for key, text in dead.items()))
        if not (new := {_VANISHED + each.id: each.seen for each in reports}):
            return {}
        times = _last_seen(self._store, self._space) | new
        oldest = sorted(times, key=times.__getitem__)[:-_VANISHED_KEPT]
        return {**{key: repr(seen) for key, seen in new.items()}, **dict.fromkeys(oldest)}


def vanished_since(store: Store, router: str, since: float) -> list[float]:
    """When each worker last reported that has stopped since, without closing or coming back."""
    if not (times := _last_seen(store, space := _space(router)).values()):
        return []
    summary = WorkerSummary.from_text(store.read(space, [_SUMMARY]).get(_SUMMARY))
    pause = REPORT_SECONDS * _slowdown(summary.workers)  # It may have lived so long after a report.
    return [seen for seen in times if seen >= since - pause]


def _slowdown(workers: int) -> float:
    return min(max(1.0, workers / _FULL_PACE), _SLOWEST)


def _last_seen(store: Store, space: str) -> dict[str, float]:
    times = dict.fromkeys(found := store.scan(space, _VANISHED), 0.0)
    for key, text in found.items():
        with contextlib.suppress(ValueError):
            times[key] = float(text)
    return times


def _space(router: str) -> str:
    return f"workers@{router}"


def _parse(key: str, text: str) -> WorkerReport | None:
    with contextlib.suppress(DamagedError), reading("report"):
        if key.startswith(_REPORT):
            report = WorkerReport.from_dict(decode(text))
            return report if key == _REPORT + report.id else None
    return None


def _manifest_entries(name: str, manifest: Manifest) -> dict[str, str]:
    return {_MARKER + name: "{}", _MANIFEST + name: encode(manifest_to_dict(manifest))}
