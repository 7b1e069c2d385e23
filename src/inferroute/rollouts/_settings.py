"""What users can set on a rollout or a shadow."""

import itertools
import math
import numbers
import re
from collections.abc import Callable, Iterable, Mapping
from decimal import Decimal
from functools import partial
from typing import Any, Literal, cast

import attrs

from inferroute._values._docstrings import explain_fields
from inferroute._values._names import check_count, check_flag, check_name, check_number
from inferroute._values._options import (
    Assumed,
    VersionName,
    described,
    from_plain,
    option,
    pop_options,
    positional,
    to_plain,
)
from inferroute.errors import ConfigError
from inferroute.events.monitoring._variables import Variable
from inferroute.rollouts._directions import check_higher_is_meant

MAX_STEPS = 50
MAX_WATCHES = 20
MAX_METRICS = 20
MAX_SEGMENTS = 5
MAX_VALUE = 1e100  # Sums of the squares of such values cannot overflow.

PROBES = 5
"""So many agreeing pairs are judged under ``only_disagreements``, to check that they are ties."""

SCORE = "score"
"""The metric that a bare number in feedback is."""
MEASURED = ("duration", "time_to_first_chunk")
"""The metrics that the router measures itself."""
METRIC_NAME_RULE = (
    "a metric's name is up to 100 letters, digits, '_' and '-', and is neither 'errors' nor "
    "'receipt'"
)
_METRIC_NAME = re.compile(r"[\w-]{1,100}")

_Check = Callable[[Any], Any]

Compare = Callable[[Any, Any], Any]
"""Given the live answer and the shadow's, whether they agree."""
Judge = Callable[[Any], Any]
"""Given a ``Pair``, the scores of its two answers, or ``None``."""


def _between(what: str, low: float, high: float, example: str, *, ends: str = "[]") -> _Check:
    """A converter to a float in an interval, whose ``ends`` are closed ``[]`` or open ``()``."""

    def convert(value: Any) -> float:
        try:
            number = check_number(what, value, allow_zero=True)
        except ConfigError:
            number = float("nan")
        above = number > low if ends[0] == "(" else number >= low
        below = number < high if ends[1] == ")" else number <= high
        if above and below:
            return number
        wanted = f"above {low:g}" if ends[0] == "(" else f"at least {low:g}"
        wanted += f" and below {high:g}" if ends[1] == ")" else f" and at most {high:g}"
        raise ConfigError(f"{what} must be {wanted}, such as {example}, not {value!r:.100}")

    return convert


def _share(what: str, example: str, ends: str = "[)") -> _Check:
    return _between(what, 0, 1, example, ends=ends)


def _seconds(what: str, *, allow_zero: bool = True) -> _Check:
    return lambda value: check_number(what, value, allow_zero=allow_zero)


def _count(what: str, minimum: int) -> _Check:
    return lambda value: check_count(what, value, minimum=minimum)


def _threshold(what: str) -> _Check:
    def convert(value: Any) -> float:
        try:
            check_number(what, value if isinstance(value, bool) else abs(value), allow_zero=True)
        except (ConfigError, TypeError):
            raise ConfigError(f"{what} must be a finite number, not {value!r:.100}") from None
        return float(value)

    return convert


def _of(kind: type | tuple[type, ...], wanted: str) -> Any:
    def validate(_: object, field: "attrs.Attribute[Any]", value: object) -> None:
        if not isinstance(value, kind):
            raise ConfigError(f"{field.name} must be {wanted}, not {value!r:.100}")

    return validate


def _listed(what: str, values: object, limit: int, example: str) -> list[Any]:
    if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
        raise ConfigError(f"{what} must be a list, such as {example}, not {values!r:.100}")
    items = list(itertools.islice(values, limit + 1))
    if len(items) > limit:
        raise ConfigError(f"{what} may hold {limit} items at most")
    return items


@explain_fields
@attrs.frozen(kw_only=True)
class Watch:
    """Guards a rollout without labels, by how often a variable passes a threshold.

    For example, ``Watch(variable="risk", above=0.8)`` rolls back a candidate that gives a risk
    above 0.8 more often than stable does. Give exactly one of ``above``, ``below`` and ``equals``,
    and put the watch in ``Guards(variables=[...])``.

    Raises:
        ConfigError: A setting has the wrong type or is out of its range.
    """

    variable: str = attrs.field(
        validator=_of(str, "the name of a variable"),
        metadata=described(
            "The name of a monitored variable, or of a value that a hook or backend reports."
        ),
    )
    above: float | None = option(
        None, "Count the values that are above this number.", _threshold("above")
    )
    below: float | None = option(
        None, "Count the values that are below this number.", _threshold("below")
    )
    equals: str | int | bool | None = attrs.field(
        default=None,
        validator=_of((str, int, type(None)), "text, a whole number or a bool"),
        metadata=described("Count the values that are equal to this."),
    )
    worse: Literal["more", "less", "either"] = option(
        "more",
        "Whether the candidate is worse if it has such values more often than stable, less "
        "often, or either.",
    )
    tolerance: float = option(
        0.0,
        "How far the two versions' shares of such values may differ without harm. 0.02 is two "
        "percentage points.",
        _share("tolerance", "0.02"),
    )

    def __attrs_post_init__(self) -> None:
        Variable(self.variable)  # It checks the name.
        if sum(bound is not None for bound in (self.above, self.below, self.equals)) != 1:
            raise ConfigError(
                f"the watch on {self.variable!r} needs exactly one of above, below and equals"
            )
        if self.worse not in ("more", "less", "either"):
            raise ConfigError(f"worse must be 'more', 'less' or 'either', not {self.worse!r:.100}")

    def __str__(self) -> str:
        if self.above is not None:
            return f"{self.variable} above {self.above:g}"
        if self.below is not None:
            return f"{self.variable} below {self.below:g}"
        return f"{self.variable} equal to {self.equals!r}"


def _watches(values: Iterable[Watch]) -> tuple[Watch, ...]:
    example = "[Watch(variable='score', above=0.9)]"
    items = _listed("variables", values, MAX_WATCHES, example)
    if not all(isinstance(item, Watch) for item in items):
        raise ConfigError(f"variables must hold Watch objects, such as {example}")
    return tuple(items)


def as_number(value: Any) -> float:
    """A metric's value as a float, or NaN if it is not one number."""
    if type(value) is float or type(value) is bool:
        return float(value)
    try:
        if getattr(value, "shape", None) == ():
            value = value.item()  # A numpy bool, which `prediction == truth` gives, is no Real.
        return float(value) if isinstance(value, numbers.Real | Decimal) else math.nan
    except (OverflowError, ValueError):
        return math.nan


def is_metric_name(name: object) -> bool:
    return (
        isinstance(name, str)
        and _METRIC_NAME.fullmatch(name) is not None
        and name not in ("errors", "receipt")
    )


def _margin(value: Any) -> float:
    try:
        margin: float = _share("margin", "0.02", "()")(value)
    except ConfigError as error:
        hint = "; for values above 1, give a relative_margin" if as_number(value) >= 1 else ""
        raise ConfigError(f"{error}{hint}") from None
    return margin


def _metric_name(name: str) -> str:
    if not is_metric_name(name):
        raise ConfigError(f"{METRIC_NAME_RULE}; not {name!r:.200}")
    return str.__str__(name)


@explain_fields
@attrs.frozen(kw_only=True, field_transformer=positional("name"))
class Metric:
    """A measure of quality on whose mean a candidate must be proved no worse than stable.

    Its values come from ``Router.feedback``, or from what a hook or backend reports under its name.
    Give exactly one of ``margin`` and ``relative_margin``. A narrower margin takes more labels, and
    ``plan_labels`` says how many.

    Raises:
        ConfigError: A setting has the wrong type or is out of its range.
    """

    name: str = attrs.field(
        converter=_metric_name,
        kw_only=False,
        metadata=described(
            "The name under which its values are sent or reported. The router itself measures "
            "duration and time_to_first_chunk, in seconds."
        ),
    )
    better: Literal["higher", "lower"] = option(
        cast("Literal['higher']", Assumed("higher")),
        "Whether higher or lower values are better. It is required if the name reads as a cost, "
        "such as abs_error or output_tokens.",
    )
    margin: float | None = option(
        None,
        "For values from 0 to 1, how much worse than stable's mean is acceptable. 0.02 is two "
        "percentage points.",
        _margin,
    )
    relative_margin: float | None = option(
        None,
        "For values from 0 up, how much worse is acceptable as a share of stable's mean. 0.05 "
        "is 5%.",
        _between("relative_margin", 0, 1000, "0.05", ends="(]"),
    )
    default: float | None = option(
        None,
        "The value of a request that still has no label after label_delay. Use it where only "
        "complaints, or only clicks, are sent.",
        _between("default", 0, MAX_VALUE, "0"),
    )

    def __attrs_post_init__(self) -> None:
        where = f"metric {self.name!r}"
        if self.better not in ("higher", "lower"):
            raise ConfigError(f"better must be 'higher' or 'lower', not {self.better!r:.100}")
        if (self.margin is None) == (self.relative_margin is None):
            raise ConfigError(
                f"{where} needs exactly one of margin, for values from 0 to 1, and "
                "relative_margin, for values from 0 up"
            )
        if isinstance(self.better, Assumed):
            if self.name not in MEASURED:
                check_higher_is_meant(self.name)
            object.__setattr__(self, "better", "higher")
        if self.better == "higher" and (self.relative_margin or 0) >= 1:
            raise ConfigError(
                f"{where}: where higher is better, a relative_margin of 1 or more accepts any "
                "candidate; give a share of stable's mean, such as 0.05"
            )
        if self.default is not None and self.default > self._largest:
            raise ConfigError(f"{where} has a margin, so its default must be from 0 to 1")
        if self.name in MEASURED and (self.better == "higher" or self.default is not None):
            raise ConfigError(f"{where} is a time, so it takes better='lower' and no default")

    @property
    def _largest(self) -> float:
        """The largest value that it may have."""
        return MAX_VALUE if self.margin is None else 1.0


def _metrics(values: Iterable[Metric]) -> tuple[Metric, ...]:
    example = "[Metric('accuracy', margin=0.02)]"
    items = _listed("metrics", values, MAX_METRICS, example)
    if not all(isinstance(item, Metric) for item in items):
        raise ConfigError(f"metrics must hold Metric objects, such as {example}")
    names = [item.name for item in items]
    if twice := [name for name in names if names.count(name) > 1]:
        raise ConfigError(f"metric {twice[0]!r} is given twice; keep one")
    return tuple(items)


def _names(what: str, values: Iterable[str], limit: int, example: str) -> tuple[str, ...]:
    names = _listed(what, values, limit, example)
    for name in names:
        if not (isinstance(name, str) and name.isprintable() and 0 < len(name) <= 100):
            raise ConfigError(f"{what} must hold names, such as {example}, not {name!r:.100}")
        if names.count(name) > 1:
            raise ConfigError(f"{what} has {name!r} twice; keep one")
    return tuple(map(str.__str__, names))


def _segments(values: Iterable[str]) -> tuple[str, ...]:
    return _names("segments", values, MAX_SEGMENTS, "['country']")


def _proved(values: Iterable[str]) -> tuple[str, ...]:
    return _names("prove", values, MAX_METRICS + 1, "['accuracy']")


_SEGMENTS = (
    "The names of request attributes, such as country. Errors and metrics are also judged within "
    "each of their values."
)
_ONLY_DISAGREEMENTS = (
    "Whether to judge only the pairs whose answers differ, and count the rest as ties. That is "
    "sound only for a metric that has a margin and applies to every request."
)


@explain_fields
@attrs.frozen(kw_only=True)
class Guards:
    """What a rollout must prove before it promotes a candidate, and what makes it roll back.

    With the defaults it judges errors and latency. Add ``metrics`` to judge the answers too.

    Raises:
        ConfigError: A setting has the wrong type or is out of its range.
    """

    metrics: tuple[Metric, ...] = attrs.field(
        default=(),
        converter=_metrics,
        metadata=described(
            "The measures of quality on which the candidate must be proved no worse than stable."
        ),
    )
    label_delay: float | None = option(
        None,
        "The seconds within which nearly all labels arrive. Only requests that are this old "
        "count towards proof.",
        _seconds("label_delay"),
    )
    segments: tuple[str, ...] = attrs.field(
        default=(), converter=_segments, metadata=described(_SEGMENTS)
    )

    error_ratio: float = option(
        3.0,
        "Promotion needs evidence that the candidate fails less than this many times as often "
        "as stable.",
        _between("error_ratio", 1, 1000, "3", ends="(]"),
    )
    negligible_error_rate: float = option(
        0.0025,
        "An error rate that is always acceptable, however low stable's is.",
        _share("negligible_error_rate", "0.0025", "()"),
    )
    slowdown: float = option(
        1.25,
        "The candidate may take up to this many times as long as stable.",
        _between("slowdown", 1, 1e6, "1.25"),
    )
    latency_slack: float = option(
        0.0005,
        "The candidate may also take up to this many seconds longer than stable, whatever the "
        "ratio.",
        _seconds("latency_slack"),
    )
    score_drop: float = option(
        0.0,
        "How much lower than stable's the candidate's mean score may be, where feedback is a "
        "bare number.",
        _share("score_drop", "0.01"),
    )
    variables: tuple[Watch, ...] = attrs.field(
        default=(),
        converter=_watches,
        metadata=described(
            "Watches, each of which compares how often a variable passes a threshold in the two "
            "versions."
        ),
    )

    max_error_rate: float | None = option(
        None,
        "Roll back if the candidate's error rate is above this, whatever stable's is.",
        _share("max_error_rate", "0.05", "()"),
    )
    max_p99: float | None = option(
        None,
        "Roll back if the candidate's 99th percentile of latency is above this many seconds, "
        "whatever stable's is.",
        _seconds("max_p99", allow_zero=False),
    )
    min_score: float | None = option(
        None,
        "Roll back if the candidate's mean score is below this, whatever stable's is.",
        _share("min_score", "0.9", "()"),
    )

    min_requests: int = option(
        50, "How many requests the candidate must answer in each step.", _count("min_requests", 1)
    )
    min_feedback: int | None = option(
        None,
        "How many labels the candidate needs before it is promoted. If there are no metrics, "
        "this count takes the place of proof.",
        _count("min_feedback", 0),
    )
    false_alarm: float = option(
        0.01,
        "The chance allowed, over a whole rollout, of rolling back a harmless candidate.",
        _between("false_alarm", 0, 0.5, "0.01", ends="(]"),
    )

    def __attrs_post_init__(self) -> None:
        for metric in self.metrics:
            if metric.default is not None and self.label_delay is None:
                raise ConfigError(
                    f"metric {metric.name!r} has a default, so the guards need a label_delay: the "
                    "seconds after which a request with no label takes that value"
                )

    def _tolerated(self) -> tuple[float, float]:
        """The slowdown and the slack. Their defaults give way to a wider margin on a time."""
        times = [metric for metric in self.metrics if metric.name in MEASURED]
        slowdown, slack, defaults = self.slowdown, self.latency_slack, attrs.fields(Guards)
        if slowdown == defaults.slowdown.default:
            slowdown = max([slowdown, *(1 + (each.relative_margin or 0) for each in times)])
        if slack == defaults.latency_slack.default:
            slack = max([slack, *(each.margin or 0 for each in times)])
        return slowdown, slack


@explain_fields
@attrs.frozen(kw_only=True)
class ShadowStage:
    """A first stage of a rollout, in which the candidate gets only copies of requests.

    A candidate that fails here is rolled back before any caller has had its answers.

    Raises:
        ConfigError: A setting has the wrong type or is out of its range.
    """

    percent: float = option(
        100.0, "The percentage of requests to copy.", _between("percent", 0, 100, "10", ends="(]")
    )
    seconds: float = option(60.0, "The fewest seconds that this stage lasts.", _seconds("seconds"))
    requests: int = option(
        100,
        "How many copies must have run before the first step, in all workers together.",
        _count("requests", 1),
    )
    min_agreement: float | None = option(
        None,
        "Roll back if the share of answers on which the two versions agree is below this.",
        _share("min_agreement", "0.95", "()"),
    )
    prove: tuple[str, ...] = attrs.field(
        default=(),
        converter=_proved,
        metadata=described(
            "The names of metrics that must be proved on pairs of answers before the first step."
        ),
    )
    only_disagreements: bool = option(
        False, _ONLY_DISAGREEMENTS, partial(check_flag, "only_disagreements")
    )


def _check_proofs(stage: ShadowStage, metrics: Iterable[Metric]) -> None:
    declared = {metric.name: metric for metric in metrics}
    for name in stage.prove:
        if name not in declared and name != SCORE:
            raise ConfigError(f"prove names {name!r}; declare it in the guards' metrics")
        relative = name in declared and declared[name].margin is None and name not in MEASURED
        if relative and stage.only_disagreements:
            raise ConfigError(
                f"metric {name!r} has a relative_margin, so it cannot be proved with "
                "only_disagreements; judge every pair"
            )


def _stage(value: ShadowStage | bool | None) -> ShadowStage | None:
    """As in a config file, true is a stage with the default settings, and false is none."""
    if isinstance(value, bool):
        return ShadowStage() if value else None
    return value


def _steps(values: Iterable[float]) -> tuple[float, ...]:
    check = _between("each step, a percentage,", 0, 100, "5", ends="()")
    steps = _listed("steps", values, MAX_STEPS, "(5, 25, 50)")
    # Many write the promotion as a last step. With no traffic on stable it could not be judged.
    if len(steps) > 1 and isinstance(steps[-1], numbers.Real) and steps[-1] == 100:
        steps.pop()
    percents = tuple(check(step) for step in steps)
    if not percents or any(a >= b for a, b in itertools.pairwise(percents)):
        raise ConfigError(f"steps must be percentages that rise, such as (5, 25, 50), not {steps}")
    return percents


def _step_seconds(value: float | Iterable[float]) -> float | tuple[float, ...]:
    check = _seconds("step_seconds")
    if isinstance(value, str) or not isinstance(value, Iterable):
        return float(check(value))
    return tuple(map(check, _listed("step_seconds", value, MAX_STEPS, "(60, 60, 3600)")))


@attrs.frozen(kw_only=True)
class RolloutOptions:
    """The settings of a rollout that are stored with it."""

    steps: tuple[float, ...] = attrs.field(
        default=(5.0, 25.0, 50.0),
        converter=_steps,
        metadata=described(
            "The candidate's percentage of the traffic at each step. Promotion follows the last."
        ),
    )
    step_seconds: float | tuple[float, ...] = attrs.field(
        default=60.0,
        converter=_step_seconds,
        metadata=described(
            "The fewest seconds that each step lasts, or a list with one number for each step."
        ),
    )
    max_seconds: float | None = option(
        None,
        "Roll back, as inconclusive, if there is no verdict after this many seconds. Pauses "
        "and waits for approval do not count.",
        _seconds("max_seconds", allow_zero=False),
    )
    approval: bool = option(
        False,
        "Whether to stay on the last step until someone approves the promotion.",
        partial(check_flag, "approval"),
    )
    fallback: bool = option(
        False,
        "Whether stable answers a request on which the candidate fails. The failure still "
        "counts against the candidate.",
        partial(check_flag, "fallback"),
    )
    guards: Guards = attrs.field(
        factory=Guards,
        validator=_of(Guards, "a Guards object"),
        metadata=described(
            "What must be proved, and what counts as harm. By default, only errors, latency and "
            "bare scores are judged."
        ),
    )
    shadow: ShadowStage | None = attrs.field(
        default=None,
        converter=_stage,
        validator=_of((ShadowStage, type(None)), "a ShadowStage, True or None"),
        metadata=described(
            "A first stage in which the candidate gets only copies of requests. True gives one "
            "with the default settings."
        ),
    )

    def __attrs_post_init__(self) -> None:
        if isinstance(self.step_seconds, tuple) and len(self.step_seconds) != len(self.steps):
            raise ConfigError(
                f"step_seconds must be one number, or one for each of the {len(self.steps)} steps "
                f"below 100%, not {len(self.step_seconds)} numbers"
            )
        if self.shadow is not None:
            _check_proofs(self.shadow, self.guards.metrics)

    def _seconds_on(self, step: int) -> float:
        seconds = self.step_seconds
        return seconds[step] if isinstance(seconds, tuple) else seconds


def _version(name: str) -> str:
    return check_name("version", name)


@attrs.frozen(kw_only=True)
class RolloutPlan(RolloutOptions):
    """How to roll out one candidate."""

    candidate: VersionName = attrs.field(
        converter=_version, metadata=described("The version to roll out.")
    )


def plan_for(settings: RolloutOptions, candidate: str) -> RolloutPlan:
    fields = pop_options(RolloutOptions, attrs.asdict(settings, recurse=False))
    return RolloutPlan(**fields, candidate=candidate)


def _function(what: str, arguments: str) -> _Check:
    def check(value: Any) -> Any:
        if not callable(value):
            raise ConfigError(f"{what} must be a function of ({arguments}), not {value!r:.100}")
        return value

    return check


# Without slots, so that a class can inherit both these fields and those of RolloutOptions.
@attrs.frozen(kw_only=True, slots=False)
class ShadowFunctions:
    """The functions that ``shadow`` takes, and ``rollout`` for its shadow stage.

    Those from code or a file apply only in that process. A command puts their paths in the store.
    """

    compare: Compare | None = option(
        None,
        "A function of (live, shadow) that says whether the live answer and the shadow's "
        "agree. By default they must be equal, with floats compared to five digits.",
        _function("compare", "live, shadow"),
    )
    judge: Judge | None = option(
        None,
        "A function that is given a pair of answers to one request, and returns (live_score, "
        "shadow_score), or None to give no label.",
        _function("judge", "pair"),
    )


NO_FUNCTIONS = ShadowFunctions()


def check_functions(functions: ShadowFunctions, stage: ShadowStage | None) -> None:
    if stage is None and (given := [*to_plain(functions)]):
        raise ConfigError(f"{given[0]} is for a shadow stage; add shadow=ShadowStage(), or drop it")


@explain_fields
@attrs.frozen(kw_only=True)
class RolloutSettings(RolloutOptions, ShadowFunctions):
    """How to roll out each new model of a registry, for ``Follow(rollout=...)``.

    ``compare`` and ``judge`` apply to the shadow stage, and need one.

    Raises:
        ConfigError: A setting has the wrong type or is out of its range.
    """

    def __attrs_post_init__(self) -> None:
        super().__attrs_post_init__()
        check_functions(functions_of(self), self.shadow)


def functions_of(settings: RolloutSettings | None) -> ShadowFunctions:
    fields = {} if settings is None else attrs.asdict(settings, recurse=False)
    return ShadowFunctions(**pop_options(ShadowFunctions, fields))


@attrs.frozen(kw_only=True)
class ShadowSettings:
    """The arguments of ``Router.shadow`` that are stored with the endpoint's traffic."""

    percent: float = option(
        100.0,
        "The percentage of requests to copy. 0 stops the shadow.",
        _between("percent", 0, 100, "10"),
    )
    metrics: tuple[Metric, ...] = attrs.field(
        default=(),
        converter=_metrics,
        metadata=described(
            "The measures of quality on which to compare the two answers to each request."
        ),
    )
    segments: tuple[str, ...] = attrs.field(
        default=(), converter=_segments, metadata=described(_SEGMENTS)
    )
    only_disagreements: bool = option(
        False, _ONLY_DISAGREEMENTS, partial(check_flag, "only_disagreements")
    )

    def __attrs_post_init__(self) -> None:
        self.as_plan("checked")

    def as_plan(self, version: str) -> RolloutPlan:
        """Shadows and replays are judged as the shadow stage of this plan, which never ends."""
        names = [metric.name for metric in self.metrics]
        stage = ShadowStage(prove=names, only_disagreements=self.only_disagreements)
        # No live step follows, so no request takes a metric's default.
        metrics = [attrs.evolve(metric, default=None) for metric in self.metrics]
        guards = Guards(metrics=metrics, segments=self.segments)
        return RolloutPlan(candidate=version, guards=guards, shadow=stage)

    @classmethod
    def of_plan(cls, plan: RolloutPlan) -> "ShadowSettings":
        only = plan.shadow is not None and plan.shadow.only_disagreements
        guards = plan.guards
        return cls(metrics=guards.metrics, segments=guards.segments, only_disagreements=only)

    @classmethod
    def of_details(cls, details: Mapping[str, Any]) -> "ShadowSettings":
        """From what the traffic holds of a shadow. Settings that are damaged are passed over."""
        try:
            return from_plain(cls, details)
        except (ValueError, TypeError, ConfigError):
            return cls()
