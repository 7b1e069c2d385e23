"""From outcomes to evidence, and from evidence to a decision: roll back, go on, or wait."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

from inferroute.events._effect import Effect, Segments
from inferroute.events.monitoring._variables import Variable
from inferroute.rollouts._settings import MEASURED, SCORE, RolloutPlan
from inferroute.rollouts.stats._arms import SHADOW_STEP
from inferroute.rollouts.stats._catalogue import catalogue
from inferroute.rollouts.stats._errors import Errors
from inferroute.rollouts.stats._evidence import Evidence
from inferroute.rollouts.stats._labels import (
    FEW_LABELS,
    are_new,
    remembering,
    row_type,
    signal_name,
)
from inferroute.rollouts.stats._metric import MetricSignal
from inferroute.rollouts.stats._overdue import Overdue
from inferroute.rollouts.stats._pair_counts import PairCounts
from inferroute.rollouts.stats._pairs import PairedMetric
from inferroute.rollouts.stats._requests import Requests
from inferroute.rollouts.stats._score import min_feedback_needs
from inferroute.rollouts.stats._segment_guards import SegmentEffect, SegmentGuard
from inferroute.rollouts.stats._signal import Reader, RolloutStep, Signal
from inferroute.rollouts.stats._tally import Array

_S = TypeVar("_S")

_SUSPECTS = 10
_HARMED = "harmed"
_FOR_THE_TOTAL = 0.9  # The rest of the chance of a false alarm is for parts of the evidence.


class Analysis:
    """One plan's signals. ``fold`` is for one thread at a time; nothing else changes it."""

    def __init__(self, plan: RolloutPlan) -> None:
        self.plan = plan
        self.signals = catalogue(plan)
        self.row = row_type(plan)
        self.metrics, self.paired = self._of_kind(MetricSignal), self._of_kind(PairedMetric)
        self._segmented = self._of_kind(SegmentGuard)
        self._about_pairs = [*self.paired, *self._of_kind(PairCounts), *self._segmented]
        (self.errors,), (self.overdue,) = self._of_kind(Errors), self._of_kind(Overdue)
        self._reading = [signal for signal in self.signals if signal.reader({}) is not None]
        for place, signal in enumerate(self._reading):
            signal.place = place
        self.reads_only_reported = all(each in self.metrics for each in self._reading)
        """Whether the readers look at nothing but the values that hooks report."""
        self._weight = sum(signal.weight for signal in self.signals)

    def _of_kind(self, kind: type[_S]) -> list[_S]:
        return [signal for signal in self.signals if isinstance(signal, kind)]

    # Gathering

    def readers(self, monitored: Mapping[str, Variable]) -> list[Reader]:
        return [reader for signal in self._reading if (reader := signal.reader(monitored))]

    def fold(self, outcomes: Sequence[Any], now: float) -> Evidence:
        """``outcomes`` are the fields of each ``Outcome``, end to end."""
        evidence = Evidence()
        if outcomes:
            requests = Requests(outcomes)
            for signal in self.signals:
                signal.fold(requests, evidence, now)
        return evidence

    def fold_labels(self, labels: Array, now: float) -> Evidence:
        evidence = Evidence()
        places = {signal.metric.name: place for place, signal in enumerate(self.metrics)}
        paired = labels["step"] == SHADOW_STEP
        for signal in self.signals:
            if signal.labelled is not None:
                chosen = labels["metric"] == places[signal.labelled]
                if len(own := labels[chosen & (paired == signal.shadow_stage_only)]):
                    signal.fold_labels(own, evidence, now)
        return evidence

    def without_repeats(self, labels: Array, evidence: Evidence) -> Array:
        """The labels that ``evidence`` has not seen, which it remembers from now on."""
        new: Array = labels[are_new(labels["fingerprint"], evidence.seen)]
        evidence.seen = remembering(evidence.seen, new["fingerprint"])
        return new

    def review(self, evidence: Evidence, since: float | None, step: int, now: float) -> None:
        """Bring the total up to date, before it is judged."""
        evidence.since, evidence.step = now if since is None else since, step
        evidence.running = max(0.0, now - evidence.since)
        evidence.settle(now - (self.plan.guards.label_delay or 0.0))
        evidence.pool_segments()
        for signal in self.signals:
            signal.review(evidence)

    # Judging

    def threshold(self, signal: Signal) -> float:
        """Evidence of harm that ends the rollout. The signals share the chance of a false alarm."""
        chance = self.plan.guards.false_alarm * _FOR_THE_TOTAL * signal.weight / self._weight
        return -math.log(chance) if chance else math.inf

    def harmed(
        self, evidence: Evidence, *, handicap: float = 0.0, urgent: bool = False
    ) -> Signal | None:
        """The signal on which the candidate must be rolled back, if there is one.

        ``handicap`` raises the threshold for a part of the evidence, as a correction for multiple
        testing: each part is another chance of a false alarm.
        """
        found = [
            (excess, signal)
            for signal in self.signals
            if signal.urgent or not urgent
            if (excess := self._excess(signal, evidence, handicap)) >= 0
            and signal.conclusive(evidence)
        ]
        if not found:
            return None
        _, worst = max(found, key=lambda pair: pair[0])
        # Values that were on their way may weaken the evidence, but the verdict stands.
        evidence.notes[_HARMED] = worst.name
        return worst

    def why_harmed(self, signal: Signal, evidence: Evidence) -> str:
        """The signal's finding, and those of any segments that may explain it."""
        others = [each for each in self._segmented if each.has_finding(evidence)]
        return "; ".join(each.finding(evidence) for each in dict.fromkeys([signal, *others]))

    def _excess(self, signal: Signal, evidence: Evidence, handicap: float) -> float:
        return signal.harm(evidence, partial=handicap > 0) - self.threshold(signal) - handicap

    def nearest_harm(self, evidence: Evidence) -> float:
        """The most that any signal has of the evidence that a rollback takes, as a share."""
        return max(signal.harm(evidence) / self.threshold(signal) for signal in self.signals)

    def needs(self, evidence: Evidence, step: RolloutStep) -> Iterator[str]:
        """The evidence that a step is waiting for. With none, it is over once its time is up."""
        staged = step.number == SHADOW_STEP
        # After the shadow stage there is no more evidence that could end a hold by its signals.
        signals = [each for each in self.signals if each.shadow_stage_only == staged]
        for signal in signals:
            yield from signal.needs(evidence, step)
        if not staged:
            yield from min_feedback_needs(self.metrics, evidence, step)
        holds = (signal.why_held(evidence) for signal in signals if signal.holds_step(evidence))
        for why in dict.fromkeys(holds):
            yield f"a doubt to be settled ({why})"

    def is_passed(self, evidence: Evidence, step: RolloutStep) -> bool:
        """Whether ``needs`` is empty. It makes no forecast, which would take most of the time."""
        return next(self.needs(evidence, step._replace(explained=False)), None) is None

    def is_proved_in_pairs(self, evidence: Evidence) -> bool:
        """Whether pairs have proved all that they must, and no error or segment holds the stage."""
        wanted = [each for each in self.paired if each.live.is_proved_in_pairs]
        proved = all(each.is_proved(evidence) for each in wanted)
        staged = [each for each in self.signals if each.shadow_stage_only]
        held = any(each.holds_step(evidence) or each.bars_proof(evidence) for each in staged)
        return proved and not held

    def checks_quality(self, evidence: Evidence) -> bool:
        """Whether anything could have shown that the candidate's answers are wrong."""
        guards, shadow = self.plan.guards, self.plan.shadow
        labels = sum(evidence.imported.labels) + sum(
            arm.labels for arm in evidence.totals(signal_name(SCORE))
        )
        named = any(metric.name not in MEASURED for metric in guards.metrics)
        asked = guards.variables or guards.min_feedback or (shadow and shadow.min_agreement)
        named |= shadow is not None and SCORE in shadow.prove
        return bool(named or asked or labels >= FEW_LABELS)

    # Explaining

    def _is_harmful(self, signal: Signal, evidence: Evidence) -> bool:
        if evidence.notes.get(_HARMED) == signal.name:
            return True
        return self._excess(signal, evidence, 0.0) >= 0 and signal.conclusive(evidence)

    def deciding(self, evidence: Evidence) -> list[MetricSignal | PairedMetric]:
        """For each metric that has a finding: its pairs, or else its live values."""
        chosen: list[MetricSignal | PairedMetric] = list(self.metrics)
        for place, paired in enumerate(self.paired):
            live = paired.live
            if paired.has_finding(evidence) and not self._is_harmful(live, evidence):
                unlabelled = not any(arm.labels for arm in evidence.totals(live.name))
                if live.is_proved_in_pairs or unlabelled or self._is_harmful(paired, evidence):
                    chosen[place] = paired
        return [signal for signal in chosen if signal.has_finding(evidence)]

    def effects(self, evidence: Evidence, step: RolloutStep | None) -> dict[str, Effect]:
        return {
            each.metric.name: each.effect(evidence, step, harmful=self._is_harmful(each, evidence))
            for each in self.deciding(evidence)
        }

    def segments(self, evidence: Evidence) -> Segments:
        """By attribute, value and metric, with the worst values first."""
        found: dict[str, dict[str, dict[str, SegmentEffect]]] = {
            attribute: {} for attribute in self.plan.guards.segments
        }
        paired = {each.metric.name for each in self.deciding(evidence) if each.shadow_stage_only}
        # The guard that the overall effect comes from goes first. The other can only show harm.
        for guard in sorted(
            self._segmented, key=lambda g: g.shadow_stage_only != (g.about in paired)
        ):
            for each in guard.effects(evidence, self.threshold(guard)):
                known = found[each.attribute].setdefault(each.value, {})
                shown = known.setdefault(guard.about, each)
                if each.holds and each.concern > shown.concern:
                    known[guard.about] = each
        return {
            attribute: {
                value: {name: each.effect for name, each in values[value].items()}
                for value in sorted(values, key=lambda value: _concern(values[value]), reverse=True)
            }
            for attribute, values in found.items()
        }

    def suspects(self, evidence: Evidence) -> list[tuple[str, str, str]]:
        """The metric, attribute and value of the segments with the most evidence of harm."""
        found = [each for guard in self._segmented for each in guard.suspects(evidence)]
        return list(dict.fromkeys(about for _, about in sorted(found, reverse=True)))[:_SUSPECTS]

    def findings(
        self, evidence: Evidence, effects: Mapping[str, Effect], *, steps: bool = True
    ) -> list[str]:
        """A line for each signal that has a finding. With no ``steps``, only about pairs."""
        deciding, lines = self.deciding(evidence), []
        signals = self.signals if steps else self._about_pairs
        for signal in filter(lambda each: each.has_finding(evidence), signals):
            if not isinstance(signal, MetricSignal | PairedMetric):
                lines.append(signal.finding(evidence))
            elif signal in deciding:
                lines.append(signal.describe(evidence, effects[signal.metric.name]))
            elif (effect := signal.effect(evidence, None, harmful=False)).labels:
                lines.append(signal.describe(evidence, effect))
        if not steps:  # A rollout says that it is waiting for these.
            for signal in filter(lambda each: each.shadow_stage_only, self.signals):
                lines += [f"proof needs {wanted}" for wanted in signal.bars_proof(evidence)]
        return lines


def _concern(metrics: Mapping[str, SegmentEffect]) -> tuple[bool, float, float]:
    """By harm, then by its evidence, then by the largest loss or, with none, the least gain."""
    levels, losses = zip(*(each.concern for each in metrics.values()), strict=True)
    harmful = any(each.effect.state == "harmful" for each in metrics.values())
    return harmful, max(levels), max(losses) if max(losses) > 0 else sum(losses)
