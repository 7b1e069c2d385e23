"""Totals that the workers of one host share through a folder.

Each worker keeps its own totals in a file that it holds locked. A file that can be locked is a
dead worker's, however it died, and is folded into one archive. A scrape reads only these files,
and they only grow, so no series ever goes down.
"""

import contextlib
import hashlib
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import orjson

from inferroute._runtime._process import after_fork, log
from inferroute.events._files import locked, try_lock
from inferroute.events.metrics._catalog import CATALOG
from inferroute.events.metrics._totals import Totals

FORMAT = 1
KEEP_SECONDS = 86_400.0
"""How long the archive keeps a version that no worker has any more."""
_LOCK_SECONDS = 5.0
_ARCHIVE = "archive.json"

State = dict[str, Any]
"""``totals`` and ``gauges``, each as rows."""


def _version(row: list[Any]) -> str:
    """The ``endpoint@version`` that a row is about, or empty text."""
    name, labels, _ = row
    about_one = name in CATALOG and "inferroute.version" in CATALOG[name].attributes
    return "@".join(labels[:2]) if about_one else ""


class SharedFolder:
    """``state`` returns this worker's totals. Methods block, and may raise ``OSError``."""

    def __init__(self, directory: Path, router: str, state: Callable[[], State]) -> None:
        digest = hashlib.sha256(router.encode()).hexdigest()[:16]
        self._folder = directory / f"inferroute-{digest}"
        self._state = state
        self._release: Callable[[], object] = lambda: None
        self._left = False
        self._reset()
        after_fork(self._reset)

    def _reset(self) -> None:
        # In a forked child this closes only the child's copy. Left open, it would make the
        # parent look alive for as long as the child is.
        self._release()
        self._own = self._folder / f"worker-{os.getpid()}-{os.urandom(8).hex()}.json"
        self._published: bytes | None = None
        self._turn = threading.RLock()  # So that an older state never replaces a newer one.

    def publish(self) -> None:
        with self._locked() as data:
            first = self._published is None
            self._publish(data)
            if first:  # So that files do not pile up while nobody scrapes.
                self._gather()

    def exchange(self) -> list[State]:
        """Publish, and return the archive followed by every living worker."""
        with self._locked() as data:
            self._publish(data)
            return self._gather()

    def leave(self) -> None:
        """Unlock this worker's file, as its exit would. Scrapes go on counting its totals."""
        self._left = True
        self._release()

    @contextlib.contextmanager
    def _locked(self) -> Iterator[bytes]:
        """Yields this worker's state. That may wait for its locks, so no other worker must."""
        began = time.monotonic()
        with self._turn:
            waited = time.monotonic() - began
            data = orjson.dumps({"format": FORMAT, **self._state()})
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            descriptor = os.open(self._folder, os.O_RDONLY)
            try:
                with locked(descriptor, _LOCK_SECONDS, waited=waited):
                    yield data
            finally:
                os.close(descriptor)

    def _publish(self, data: bytes) -> None:
        if self._left:  # Its file may have been folded, and a new one would count it all twice.
            return
        if data != self._published or not self._own.exists():
            descriptor = self._replace(self._own, data)
            self._release()
            self._release = finalizer = weakref.finalize(self, os.close, descriptor)
            finalizer.atexit = False  # The exit hook still has to publish after weakref's has run.
            self._published = data
            if self._left:  # Another thread called `leave` meanwhile.
                finalizer()

    def _replace(self, path: Path, data: bytes) -> int:
        """Swap in new contents, and return a descriptor that holds their lock."""
        draft = self._folder / "draft"
        draft.unlink(missing_ok=True)
        descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            try_lock(descriptor)
            with open(descriptor, "wb", closefd=False) as file:
                file.write(data)
            draft.replace(path)
        except BaseException:
            os.close(descriptor)
            raise
        return descriptor

    def _gather(self) -> list[State]:
        archive, _ = self._read(self._folder / _ARCHIVE)
        # An archive in a newer format is left for the newer release's workers to update.
        may_fold = archive["format"] == FORMAT
        states = [archive] if may_fold else []
        living, dead = [], {}
        for path in sorted(self._folder.glob("worker-*.json")):
            if path.name in archive.get("folded", ()):
                path.unlink()  # Whoever folded it died before removing it.
                continue
            state, alive = self._read(path)
            if state["format"] == FORMAT:
                if alive:
                    living.append(state)
                else:
                    dead[path] = {**state, "gauges": []}
        states += dead.values()
        if dead and may_fold:
            self._fold(states, living, list(dead))
        return states + living

    def _fold(self, states: list[State], living: list[State], paths: list[Path]) -> None:
        """``states`` are the archive's, and then those of the dead workers in ``paths``."""
        now = time.time()
        # The folder outlives restarts, so without this, old versions would fill every label set.
        seen = {
            name: at for name, at in states[0].get("seen", {}).items() if now - at < KEEP_SECONDS
        }
        for state in (*states[1:], *living):
            seen |= {_version(row): now for row in (*state["totals"], *state["gauges"])}
        seen[""] = now
        totals = Totals()
        for state in states:
            totals.absorb(row for row in state["totals"] if _version(row) in seen)
        archive = {
            "format": FORMAT,
            "totals": (rows := totals.rows()),
            "gauges": [],
            "seen": {name: seen.get(name, now) for name in map(_version, rows)},
            "folded": [path.name for path in paths],
        }
        os.close(self._replace(self._folder / _ARCHIVE, orjson.dumps(archive)))
        for path in paths:
            path.unlink()

    @staticmethod
    def _read(path: Path) -> tuple[State, bool]:
        """The state in a file, and whether its writer is alive."""
        state: State = {"format": FORMAT, "totals": [], "gauges": []}
        alive = False
        try:
            with path.open("rb") as file:
                try:
                    with locked(file.fileno(), 0):
                        pass
                except TimeoutError:
                    alive = True
                found = orjson.loads(file.read())
            if found["format"] == FORMAT:
                Totals().absorb(found["totals"])
            state |= found
        except FileNotFoundError:
            pass
        except (ValueError, LookupError, TypeError):  # A power cut can leave a file empty.
            log.warning("the metrics in %r are damaged, and were left out", str(path))
        return state, alive
