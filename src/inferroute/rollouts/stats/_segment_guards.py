"""Errors and metrics within each segment, where a mean over all requests would hide harm.

A segment is guarded, and not proved: harm is a loss of over the whole margin.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from inferroute.events._effect import Effect
from inferroute.rollouts._segments import MISSING
from inferroute.rollouts._settings import Metric, RolloutPlan
from inferroute.rollouts._wording import (
    counted,
    describe_effect,
    describe_paired_effect,
    describe_segment,
)
from inferroute.rollouts.stats import _outcome as outcome
from inferroute.rollouts.stats._arms import CANDIDATE, STABLE
from inferroute.rollouts.stats._errors import ERRORS
from inferroute.rollouts.stats._evalues import HOLD, PROOF
from inferroute.rollouts.stats._evidence import SETTLED, Evidence, groups
from inferroute.rollouts.stats._failures import DEAD_AFTER, FEWEST_FAILURES
from inferroute.rollouts.stats._labels import groupings
from inferroute.rollouts.stats._margin import MarginTest
from inferroute.rollouts.stats._metric import MetricSignal
from inferroute.rollouts.stats._pairs import PairedMetric
from inferroute.rollouts.stats._requests import Requests
from inferroute.rollouts.stats._samples import Sample, UnpairedSample
from inferroute.rollouts.stats._signal import FEW_KEYS, Signal
from inferroute.rollouts.stats._tally import Array
from inferroute.rollouts.stats._tally_rows import TallyRows


class Segments(NamedTuple):
    """One attribute's segments, and each one's evidence of harm."""

    attribute: str
    sample: Sample
    levels: Array
    conclusive: Array


class SegmentEffect(NamedTuple):
    attribute: str
    value: str
    effect: Effect
    concern: tuple[float, float]
    """Higher is worse: the evidence of harm, and then the loss as a multiple of the margin."""
    holds: bool


class SegmentGuard(Signal):
    """The segments share this signal's part of the chance of a false alarm."""

    about: str
    """The name of its metric, or "errors"."""

    def sample(self, evidence: Evidence, place: int) -> Sample | None:
        raise NotImplementedError

    def can_prove(self, evidence: Evidence) -> bool:
        raise NotImplementedError

    def describe(self, sample: Sample, row: int, effect: Effect) -> str:
        raise NotImplementedError

    def _judged(self, attribute: str, sample: Sample) -> Segments:
        conclusive = (sample.worse_keys == 0) | (sample.worse_keys > FEW_KEYS)
        return Segments(attribute, sample, sample.harm(sample.margin.size), conclusive)

    def _all(self, evidence: Evidence) -> list[Segments]:
        def judge() -> list[Segments]:
            return [
                self._judged(attribute, sample)
                for place, attribute in enumerate(self.guards.segments)
                if (sample := self.sample(evidence, place)) is not None
            ]

        return evidence.remembered((self.name, "judged"), judge)

    def _handicap(self, evidence: Evidence) -> float:
        return math.log(max(1, sum(len(each.levels) - 1 for each in self._all(evidence))))

    def harm(self, evidence: Evidence, *, partial: bool = False) -> float:
        if partial and not self.urgent:  # A part may have labels without their requests.
            return 0.0
        levels = (float((each.levels * each.conclusive).max()) for each in self._all(evidence))
        return max(0.0, max(levels, default=0.0) - self._handicap(evidence))

    def conclusive(self, evidence: Evidence) -> bool:
        return True

    def holds_step(self, evidence: Evidence) -> bool:
        return any(each.levels.max() > HOLD for each in self._all(evidence))

    def suspects(self, evidence: Evidence) -> Iterator[tuple[float, tuple[str, str, str]]]:
        for attribute, sample, levels, _ in self._all(evidence):
            for row in np.flatnonzero(levels > HOLD).tolist():
                yield float(levels[row]), (self.about, attribute, sample.names[row])

    def effects(self, evidence: Evidence, threshold: float) -> Iterator[SegmentEffect]:
        threshold += self._handicap(evidence)
        for attribute, sample, levels, conclusive in self._all(evidence):
            proved = (sample.proof() >= PROOF) & self.can_prove(evidence)
            effects = sample.effects(conclusive & (levels >= threshold), proved)
            losses = np.nan_to_num(sample.loss / sample.margin.size, nan=-math.inf)
            for row, effect in enumerate(effects):
                if effect.labels or effect.difference is not None or effect.stable is not None:
                    concern = max(0.0, float(levels[row])), float(losses[row])
                    holds = concern[0] > HOLD
                    yield SegmentEffect(attribute, sample.names[row], effect, concern, holds)

    def has_finding(self, evidence: Evidence) -> bool:
        return self.holds_step(evidence)

    def finding(self, evidence: Evidence) -> str:
        """About the worst segment. One that could end the rollout comes before one that holds."""
        _, _, row, (attribute, sample, _, conclusive) = max(
            (
                (bool(each.conclusive[row]), each.levels[row], row, each)
                for each in self._all(evidence)
                for row in np.flatnonzero(each.levels > HOLD).tolist()
            ),
            key=lambda found: found[:2],
        )
        none = np.zeros(len(sample.names), bool)
        words = self.describe(sample, row, sample.effects(none, none)[row])
        keys = sample.worse_keys[row]
        few = f", from {counted(keys, 'key')}" if keys and not conclusive[row] else ""
        return f"in {describe_segment(attribute, sample.names[row])}, {words}{few}"

    def why_held(self, evidence: Evidence) -> str:
        return self.finding(evidence)

    def _fold(
        self,
        requests: Requests,
        evidence: Evidence,
        applies: Array,
        values: Array,
        keys: Array | None,
        given: Array | None = None,
    ) -> None:
        for cell, rows in requests.cells:
            if (rows := rows & applies).any():
                for place, grouping in requests.groupings():
                    tally = TallyRows.of(values, keys, grouping, rows, given=given)
                    evidence.add_rows(self.name, place, cell, tally)

    def _unpaired(self, evidence: Evidence, place: int, margin: MarginTest) -> Sample | None:
        numbers = sorted({cell.step for cell in evidence.rows.get((self.name, place), ())})
        steps = [evidence.rows_in_step(self.name, place, number) for number in numbers]
        return UnpairedSample(margin, steps) if steps else None


class SegmentErrors(SegmentGuard):
    """Requests that fail, are refused or hang. ``staged``: mirrored ones, in the shadow stage."""

    about = ERRORS
    weight = 4.0
    urgent = True

    def __init__(self, plan: RolloutPlan, *, staged: bool) -> None:
        super().__init__("segments:shadow" if staged else "segments:errors", plan)
        self.shadow_stage_only = staged

    def fold(self, requests: Requests, evidence: Evidence, now: float) -> None:
        if self.shadow_stage_only:
            applies, bad = (
                requests.ended(*outcome.COPY_ENDINGS),
                requests.ended(outcome.COPY_FAILED),
            )
        else:
            bad = requests.ended(outcome.FAILED, outcome.REFUSED, outcome.OVERDUE)
            applies = requests.compared & (bad | requests.ended(outcome.ANSWERED))
            applies &= ~requests.has(outcome.WAS_OVERDUE)
        self._fold(requests, evidence, applies, bad, requests.keys)

    def sample(self, evidence: Evidence, place: int) -> Sample | None:
        """With no tolerance, one of many segments would nearly always hold the step by chance."""
        cells = evidence.rows.get((self.name, place), {})
        stable = [rows for cell, rows in cells.items() if cell.arm == STABLE]
        rate = sum(r.totals.sum() for r in stable) / max(1, sum(r.counts.sum() for r in stable))
        size = min(0.5, self.guards.negligible_error_rate + rate)
        return self._unpaired(evidence, place, MarginTest(Metric("_", better="lower", margin=size)))

    def _judged(self, attribute: str, sample: Sample) -> Segments:
        _, _, levels, conclusive = super()._judged(attribute, sample)
        failed, count = sample.arms[CANDIDATE].totals, sample.arms[CANDIDATE].counts
        # If a segment is one key, the versions never serve it in the same step, and no test can
        # compare them. A candidate that fails there throughout must still not be promoted.
        dead = (failed >= np.maximum(DEAD_AFTER, 0.95 * count)) & ~(sample.means[STABLE] >= 0.5)
        levels = np.where(dead, np.maximum(levels, HOLD + 0.1), levels)
        return Segments(attribute, sample, levels, conclusive & (failed >= FEWEST_FAILURES))

    def bars_proof(self, evidence: Evidence) -> list[str]:
        """What it waits for if no request has had an attribute, as when that is misspelt."""
        return [
            f"a request with the attribute {attribute!r}, which is in segments"
            for attribute, sample, _, _ in self._all(evidence)
            if not any(arm.counts[np.array(arm.names) != MISSING].any() for arm in sample.arms)
        ]

    def can_prove(self, evidence: Evidence) -> bool:
        return True

    def describe(self, sample: Sample, row: int, effect: Effect) -> str:
        stable, candidate = sample.arms
        noun = "mirrored request" if self.shadow_stage_only else "request"
        return (
            f"{counted(candidate.totals[row], 'error')} in {counted(candidate.counts[row], noun)} "
            f"against {stable.totals[row]:,.0f} in {stable.counts[row]:,.0f}"
        )


class SegmentMetric(SegmentGuard):
    def __init__(self, whole: MetricSignal) -> None:
        super().__init__(f"segments:{whole.name}", whole.plan)
        self._whole, self.weight = whole, whole.weight / 2
        self.about = self.labelled = whole.metric.name

    def fold(self, requests: Requests, evidence: Evidence, now: float) -> None:
        reported, values = self._whole.measure(requests)
        if (default := self._whole.metric.default) is not None:
            served, values = requests.ending < outcome.OVERDUE, np.where(reported, values, default)
            self._fold(requests, evidence, served, values, requests.units, reported)
        elif reported.any():
            self._fold(requests, evidence, reported, values, self._whole.keys_of(requests))

    def fold_labels(self, labels: Array, evidence: Evidence, now: float) -> None:
        labels, default = labels[~np.isnan(labels["time"])], self._whole.metric.default
        for place, grouping in groupings(labels):
            for cell, rows in groups(labels["step"], SETTLED, labels["arm"]):
                values, keys = labels["value"], labels["unit"]
                tally = TallyRows.of(values, keys, grouping, rows, replacing=default)
                evidence.add_rows(self.name, place, cell, tally)

    def sample(self, evidence: Evidence, place: int) -> Sample | None:
        return self._unpaired(evidence, place, self._whole.margin)

    def can_prove(self, evidence: Evidence) -> bool:
        return self._whole.is_proved(evidence, self._whole.margin.size)

    def describe(self, sample: Sample, row: int, effect: Effect) -> str:
        counts = [int(arm.counts[row]) for arm in sample.arms]
        return describe_effect(self.about, effect, counts, self._whole.noun, judged=False)


class SegmentPairs(SegmentGuard):
    shadow_stage_only = True

    def __init__(self, whole: PairedMetric) -> None:
        super().__init__(f"segments:{whole.name}", whole.plan)
        self._whole, self.weight, self.about = whole, whole.weight / 2, whole.metric.name

    def sample(self, evidence: Evidence, place: int) -> Sample | None:
        return self._whole.sample(evidence, place) if self._whole.has_values(evidence) else None

    def can_prove(self, evidence: Evidence) -> bool:
        return self._whole.is_proved(evidence)

    def describe(self, sample: Sample, row: int, effect: Effect) -> str:
        return describe_paired_effect(self.about, effect, "pair", judged=False)


def signals(plan: RolloutPlan, others: list[Signal]) -> Iterator[Signal]:
    if plan.guards.segments:
        yield SegmentErrors(plan, staged=False)
        yield from (SegmentMetric(each) for each in others if isinstance(each, MetricSignal))
        if plan.shadow is not None:
            yield SegmentErrors(plan, staged=True)
            yield from (SegmentPairs(each) for each in others if isinstance(each, PairedMetric))
