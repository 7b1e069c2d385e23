"""What a signal is: one way in which a candidate can be worse than stable.

To add one, subclass ``Signal`` in a file of its own, and list it in ``_catalogue``.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from inferroute.backends._call import Call
from inferroute.events.monitoring._variables import Variable
from inferroute.rollouts._settings import RolloutPlan
from inferroute.rollouts._wording import counted
from inferroute.rollouts.stats._arms import CANDIDATE
from inferroute.rollouts.stats._evalues import HOLD, difference_test, doublings
from inferroute.rollouts.stats._evidence import Evidence
from inferroute.rollouts.stats._requests import Requests
from inferroute.rollouts.stats._tally import UNKEYED, Array, ValueTally

Reader = Callable[[Call, Any], tuple[float, float]]
"""Reads a request and its answer on the caller's thread, before either can change. It gives a
value or NaN, and how much of what it looked for was unusable, from 0 to 1. A stream's answer is
``None``."""

FEW_KEYS = 5
"""Harm that comes from no more keys than this may be the keys' fault, not the candidate's."""
HARM_LAMBDAS = doublings(0.125, 32)


class RolloutStep(NamedTuple):
    """The step that is being judged."""

    number: int
    share: float
    """The candidate's share of the traffic, from 0 to 1."""
    risk: float
    """Its share once this step is passed. The evidence that is asked for grows with it."""
    explained: bool = True
    """Whether anyone will read what it waits for, and so whether to make forecasts."""


class Signal:
    """By default its values run from 0 (good) to 1 (bad), and a higher mean is harm.

    An instance serves one rollout in one process. Only ``measure`` may change it.
    """

    weight = 1.0
    """Its share of the chance of a false alarm, relative to the other signals' weights."""
    urgent = False
    """Whether a failure of the candidate is judged on it before the caller gets the exception."""
    shadow_stage_only = False
    """Whether it can hold the shadow stage alone. Other signals' ``needs`` hold only the steps."""
    slots = 256
    """How many slots its keys are hashed to. Like its name, this is part of the stored format."""
    labelled: str | None = None
    """The name of the metric whose labels ``fold_labels`` is given: of pairs, or else of steps."""
    tolerance = 0.0
    place = -1
    """Where what its ``reader`` gives stands among a request's readings."""

    def __init__(self, name: str, plan: RolloutPlan) -> None:
        self.name = name
        self.plan = plan
        self.guards = plan.guards

    # Gathering

    def reader(self, monitored: Mapping[str, Variable]) -> Reader | None:
        """For a signal about payloads or answers. ``monitored`` are the version's variables.

        ``measure`` gets what was read from ``requests.reading(self.place)``.
        """
        return None

    def measure(self, requests: Requests) -> tuple[Array, Array] | None:
        """Which requests have a value, and a value for every request."""
        return None

    def fold(self, requests: Requests, evidence: Evidence, now: float) -> None:
        if (measured := self.measure(requests)) is None:
            return
        applies, values = measured
        if not applies.any():
            return
        for cell, rows in requests.cells:
            if (rows := rows & applies).any():
                own = requests.key_slots(self.keys_of(requests), rows, self.slots)
                evidence.add(self.name, cell, ValueTally.of(values[rows] * 1.0, own, self.slots))

    def fold_labels(self, labels: Array, evidence: Evidence, now: float) -> None:
        """``labels`` are rows of ``_labels.row_type``."""

    def keys_of(self, requests: Requests) -> Array | None:
        return requests.keys

    def review(self, evidence: Evidence) -> None:
        """Called at each look at the total, to keep whatever it needs in ``evidence.notes``."""

    # Judging

    def harm(self, evidence: Evidence, *, partial: bool = False) -> float:
        """The logarithm of the e-value against no harm. ``partial`` evidence is not the total."""
        moments = evidence.strata(self.name)
        if not is_higher(moments, self.tolerance):
            return 0.0
        return float(difference_test(moments, self.tolerance, 1, HARM_LAMBDAS))

    def conclusive(self, evidence: Evidence) -> bool:
        """Whether enough ``harm`` may end the rollout, and not merely hold it."""
        return not 0 < self.worse_keys(evidence) <= FEW_KEYS

    def worse_keys(self, evidence: Evidence, sign: int = 1) -> int:
        """About how many of the candidate's keys fare worse than stable does on average."""
        stable, candidate = evidence.totals(self.name)
        counts, totals, _ = candidate.by_slot()
        usual = stable.mean or 0.0
        if not (worse := int(np.count_nonzero(sign * (totals / counts - usual) > 0))):
            return 0
        count, total, _ = candidate.sums[UNKEYED]
        return worse + round(max(0.0, sign * (total - usual * count)))

    def holds_step(self, evidence: Evidence) -> bool:
        """Whether harm is suspected, though not shown. Reports call that a doubt."""
        return self.harm(evidence) > HOLD

    def needs(self, evidence: Evidence, step: RolloutStep) -> Iterator[str]:
        """What the step must wait for, in words that follow "waiting for"."""
        return iter(self.bars_proof(evidence))

    def bars_proof(self, evidence: Evidence) -> list[str]:
        """Those of its needs that hold a shadow stage too."""
        return []

    # Explaining

    def finding(self, evidence: Evidence) -> str:
        """What it has seen of the candidate, against stable or against its limit."""
        raise NotImplementedError

    def has_finding(self, evidence: Evidence) -> bool:
        return bool(evidence.totals(self.name)[CANDIDATE].count)

    def why_held(self, evidence: Evidence) -> str:
        keys = self.worse_keys(evidence)
        few = f", counted from {counted(keys, 'key')}" if 0 < keys <= 10 * FEW_KEYS else ""
        return f"{self.finding(evidence)}{few}"


def is_higher(moments: Array, by: float = 0.0, sign: int = 1) -> bool:
    """Whether in some step the candidate's mean is beyond stable's. If not, no test can say so."""
    for stable, candidate in moments.tolist():
        if stable[0] and candidate[0]:
            difference = candidate[1] / candidate[0] - stable[1] / stable[0]
            if sign * difference > by:
                return True
    return False
