"""From a request that both versions have run to evidence, for shadows and replays alike."""

import math
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import attrs

from inferroute._runtime._rate_limited_log import RateLimitedLog
from inferroute.backends._copies import snapshot
from inferroute.backends._loops import LoopEndedError
from inferroute.backends._receipt import Assigned, Assignment, hash_key, shorten, write_receipt
from inferroute.errors import InvalidInputError
from inferroute.events._records import Route
from inferroute.rollouts._segments import segments_of
from inferroute.rollouts._settings import MEASURED, Judge, as_number
from inferroute.rollouts.feedback._labels import Label, check_side
from inferroute.rollouts.shadows._answers import TOO_LONG, Attempt, Complete, describe_failure
from inferroute.rollouts.shadows._pair import Pair
from inferroute.rollouts.stats import _outcome as outcome
from inferroute.rollouts.stats._arms import CANDIDATE, SHADOW_STEP, STABLE

if TYPE_CHECKING:
    from inferroute.rollouts._collector import Collector

_BY_AGREEMENT = {
    True: outcome.COPY_AGREED,
    False: outcome.COPY_DISAGREED,
    None: outcome.COPY_ANSWERED,
}
JUDGED, JUDGE_ERRORS, UNJUDGED = "judged", "judge_errors", "unjudged"
_BAD_SCORES = (
    "it must return None or (live_score, shadow_score), each a number or numbers by metric, which "
    "are finite, not negative, and at most 1 unless the metric has a relative_margin"
)


@attrs.define
class CopiedRequest:
    """A request as it was before either version saw it."""

    payload: Any
    params: Mapping[str, Any] | None
    attributes: Mapping[str, Any] | None
    key: Any
    id: str
    time: float

    def copied(self) -> "CopiedRequest":
        payload, params, attributes = map(snapshot, (self.payload, self.params, self.attributes))
        return CopiedRequest(payload, params, attributes, self.key, self.id, self.time)


class Pairing:
    """Files one request with a ``Collector``. ``look`` is called when that is due for one."""

    def __init__(
        self,
        collector: "Collector",
        request: CopiedRequest,
        agreed: bool | None,
        look: Callable[[], object],
    ) -> None:
        self._collector, self._request, self._look = collector, request, look
        self._plan, self._attempt = collector.progress.plan, collector.attempt_id
        self._agreed, self._differed = agreed, int(not agreed)
        self._segments = segments_of(request.attributes, self._plan.guards.segments)
        self._is_probe = False

    def add(self, live: Attempt, shadow: Attempt) -> bool:
        """Count both attempts, and return whether they make a pair that a judge could be given."""
        own = outcome.COPY_FAILED if shadow.error else _BY_AGREEMENT[self._agreed]
        endings = [(STABLE, outcome.COPY_FAILED if live.error else outcome.COPY_ANSWERED)]
        endings.append((CANDIDATE, own))
        whole = live.is_whole and shadow.is_whole
        # If only one stream is too long they differ, and that must not pass unseen.
        cut = (live.is_whole or shadow.is_whole) and any(
            each.answer is TOO_LONG for each in (live, shadow)
        )
        values = self._reported(live, shadow) if whole else None
        if whole or cut:
            endings.append((self._differed, outcome.PAIR_MADE))
            if values is None:
                endings.append((self._differed, outcome.PAIR_UNUSABLE))
        self._add(*endings)
        if values is not None and any(values):
            self._label(*values, reported=True)
        return whole

    def _reported(self, live: Attempt, shadow: Attempt) -> list[dict[str, float]] | None:
        """What each side reported or took. ``None`` if only the shadow's values are unusable."""
        stage, sides = self._plan.shadow, [dict[str, float](), dict[str, float]()]
        for metric in self._plan.guards.metrics:
            if (name := metric.name) in MEASURED:
                # A copy does not run under a live request's conditions, so only if asked to.
                asked = stage is not None and name in stage.prove
                times = [e.duration if name == "duration" else e.latency for e in (live, shadow)]
                given: list[Any] = [each if asked else None for each in times]
            else:
                given = [(each.reported or {}).get(name) for each in (live, shadow)]
            numbers = [math.nan if each is None else as_number(each) for each in given]
            usable = [0 <= number <= metric._largest for number in numbers]
            if given[CANDIDATE] is not None and usable[STABLE] and not usable[CANDIDATE]:
                return None
            if all(ok or each is None for ok, each in zip(usable, given, strict=True)):
                for side, number, ok in zip(sides, numbers, usable, strict=True):
                    side.update({name: number} if ok else {})
        return sides

    # Judging

    def is_for_the_judge(self) -> bool:
        stage = self._plan.shadow
        if not (self._agreed and stage is not None and stage.only_disagreements):
            return True
        self._is_probe = self._collector.probes.take(self._request.time)
        return self._is_probe

    def pair(self, live: Any, shadow: Any) -> Pair:
        request, route = self._request, Route(self._collector.endpoint, self._plan.candidate, "")
        return Pair(
            payload=request.payload,
            params=request.params or {},
            attributes=request.attributes or {},
            live=live,
            shadow=shadow,
            agreed=bool(self._agreed),
            receipt=write_receipt(route, request.id, self._assigned(self._differed)),
        )

    def judge(self, judge: Judge, pair: Pair, complete: Complete, log: RateLimitedLog) -> str:
        """Call the judge and file its label. Returns the name of the count that this adds to."""
        collector = self._collector
        returned = False
        try:
            scores, returned = complete(judge(pair)), True
            scores = _checked(scores, collector.ranges)
        except LoopEndedError:
            return self.drop()
        except BaseException as error:
            self.drop()
            self._add((self._differed, outcome.PAIR_UNUSABLE))
            log.warn(
                "the judge of %r on %r failed: %s",
                *(self._plan.candidate, collector.endpoint),
                _BAD_SCORES if returned else f"it raised {describe_failure(error)}",
            )
            return JUDGE_ERRORS
        collector.probes.note_judge_works()
        if self._is_probe:
            self._add((self._differed, outcome.PAIR_PROBED))
        if scores is not None:
            self._label(*scores)
        return JUDGED

    def drop(self) -> str:
        if self._is_probe:
            self._collector.probes.note_failure(self._request.time)
        return UNJUDGED

    # Filing

    def _assigned(self, arm: int) -> Assigned:
        assignment = Assignment(self._collector.endpoint, self._attempt, SHADOW_STEP, arm)
        return assignment, self._request.time, self._request.key, 0, self._segments

    def _add(self, *endings: tuple[int, int]) -> None:
        outcomes = [(self._assigned(arm), ending, 0, 0.0, 0.0, None) for arm, ending in endings]
        if self._collector.add_outcomes(*outcomes):
            self._look()

    def _label(
        self, live: Mapping[str, float], shadow: Mapping[str, float], *, reported: bool = False
    ) -> None:
        place, time, key, _, segments = self._assigned(self._differed)
        assignment = Assignment(*place)
        about = (self._plan.candidate, shorten(self._request.id), assignment, time, hash_key(key))
        if self._collector.add_label(Label(*about, segments, live, time, shadow, reported)):
            self._look()


def _checked(scores: Any, known: Mapping[str, float]) -> list[dict[str, float]] | None:
    if scores is None:
        return None
    if not isinstance(scores, tuple | list) or len(scores) != 2:
        raise InvalidInputError("a judge gives a score for each answer")
    return [check_side(score, known) for score in scores]
