"""A label, and checking what ``feedback`` was given."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from inferroute.backends._receipt import Assignment
from inferroute.errors import InvalidInputError
from inferroute.rollouts._settings import (
    MAX_VALUE,
    MEASURED,
    METRIC_NAME_RULE,
    SCORE,
    Guards,
    as_number,
    is_metric_name,
)
from inferroute.rollouts.stats._arms import SHADOW_STEP

MAX_FIELDS = 100
BATCHES_KEPT = 1000
"""So many of an endpoint's batch ids are remembered."""
_MAX_REQUEST_ID = 256
_PLAIN = frozenset({float, int, bool})


class Label(NamedTuple):
    """Values by metric for one request. The first six fields are those of a ``Receipt``."""

    version: str
    request: str | None
    assignment: Assignment | None
    time: float | None
    """``None`` if the request is unknown, so that only its version tells where it belongs."""
    key: int
    segments: tuple[str, ...]
    values: Mapping[str, float]
    sent: float | None = None
    """When ``feedback`` was called, as it may be filed much later. A batch is filed at once."""
    shadow: Mapping[str, float] = {}
    """For a pair: the values of the shadow's answer. ``values`` are those of the live one."""
    reported: bool = False
    """For a pair: the versions reported these values themselves, so every pair has them."""


LabelFields = tuple[Any, ...]
"""A ``Label``, or all its fields as a plain tuple, which takes a tenth of the time to build."""
LABEL_FIELDS = len(Label._fields)


def is_pair(assignment: Assignment | None) -> bool:
    return assignment is not None and assignment.step == SHADOW_STEP


def ranges(guards: Guards | None) -> dict[str, float]:
    """The largest value of each metric that is known, and that feedback may set."""
    metrics = () if guards is None else guards.metrics
    return {SCORE: 1.0} | {
        each.name: each._largest for each in metrics if each.name not in MEASURED
    }


def check_values(score: object, known: Mapping[str, float]) -> dict[str, float]:
    """The values by metric. A blank is NaN, since which version has more is evidence too.

    ``known`` is as ``ranges`` gives it.
    """
    if type(score) is not dict and (type(score) is float or not isinstance(score, Mapping)):
        return {SCORE: _check_value(SCORE, score, known[SCORE])}
    if len(score) > MAX_FIELDS:
        raise InvalidInputError(f"a label has {MAX_FIELDS} metrics at most, not {len(score):,}")
    values = {}
    for name, value in score.items():
        if (largest := known.get(name)) is None:
            largest = _check_unknown(name)
        if type(value) in _PLAIN and 0 <= value <= largest and type(name) is str:
            values[name] = float(value)
        else:
            number = math.nan if value is None else _check_value(name, value, largest)
            values[str.__str__(name)] = number
    return values


def _check_unknown(name: str) -> float:
    """The largest value of a metric that no guard names."""
    if name in MEASURED:
        raise InvalidInputError(f"the router measures {name!r} itself; feedback cannot set it")
    if not is_metric_name(name):
        raise InvalidInputError(f"{METRIC_NAME_RULE}; not {name!r:.200}")
    return MAX_VALUE


def check_side(score: object, known: Mapping[str, float]) -> dict[str, float]:
    """The values that apply to one answer of a pair, which may be none."""
    values = {} if score is None else check_values(score, known)
    return {name: value for name, value in values.items() if not math.isnan(value)}


def _check_value(name: str, value: object, largest: float) -> float:
    if 0 <= (number := as_number(value)) <= largest:
        return number
    wanted = "from 0 to 1" if largest == 1 else "from 0 up, and finite"
    hint = "" if name == SCORE else "; None means that the metric does not apply"
    raise InvalidInputError(f"a value of {name!r} is one number {wanted}, not {value!r:.100}{hint}")


def check_request_id(request_id: object) -> None:
    if request_id is not None and not (
        isinstance(request_id, str) and 0 < len(request_id) <= _MAX_REQUEST_ID
    ):
        raise InvalidInputError("request_id is the text that the result's .request_id gave")
