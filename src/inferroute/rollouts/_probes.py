"""Which agreeing pairs a judge is given under ``only_disagreements``, to check that they tie."""

import math
import threading

from inferroute.rollouts._settings import PROBES

_SECONDS_BETWEEN_RETRIES = 10.0


class Probes:
    """One that the judge fails on is replaced: now and then, or at once when the judge works."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._left, self._failed = PROBES, 0
        self._retry_at = math.inf

    def take(self, now: float) -> bool:
        """Whether the agreeing pair of a request that came at ``now`` is one."""
        with self._lock:
            if self._left:
                self._left -= 1
            elif self._failed and now >= self._retry_at:
                self._failed -= 1
                self._retry_at = now + _SECONDS_BETWEEN_RETRIES
            else:
                return False
            return True

    def note_failure(self, now: float) -> None:
        with self._lock:
            self._failed += 1
            self._retry_at = now + _SECONDS_BETWEEN_RETRIES

    def note_judge_works(self) -> None:
        with self._lock:
            self._left, self._failed = self._left + self._failed, 0
