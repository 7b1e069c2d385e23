"""Named metrics: proof before promotion, harm, and what the report says of them."""

import collections
import json
import math
import random

import pytest

from inferroute import Cache, Guards, Metric
from inferroute._values._options import from_plain, to_plain
from inferroute.control import MemoryStore
from inferroute.errors import ConfigError, InvalidInputError

ACCURACY = Metric("accuracy", margin=0.05)
TOKENS = Metric("tokens", better="lower", relative_margin=0.25)
COMPLAINT = Metric("complaint", better="lower", margin=0.05, default=0)


def start(rig, *metrics, steps=(50,), **guards):
    guards = Guards(metrics=metrics, negligible_error_rate=0.1, **guards)
    return rig.rollout(steps=steps, step_seconds=0, guards=guards)


def serve(rig, count, label, *, key=lambda index: None, delay=lambda values: 0, rollout=None):
    """``label(is_candidate)`` gives a request's values, which are sent ``delay`` requests later."""
    due = collections.defaultdict(list)
    for index in range(count):
        rig.clock.advance(0.1)
        result = rig.router.infer("m", 0, key=key(index))
        if rollout is not None and result.reason != "rollout":
            break
        if (values := label(result.version == "2")) is not None:
            due[index + delay(values)].append((values, result.receipt))
        for values, receipt in due.pop(index, ()):
            rig.router.feedback("m", values, receipt=receipt)
    rig.router.flush()


def right(stable, candidate, name="accuracy"):
    draw = random.Random("labels").random
    return lambda is_candidate: {name: draw() < (candidate if is_candidate else stable)}


def reporting(rig, value):
    def hook(output, context):
        if (reported := value(context.version == "2")) is not ...:
            context.report("tokens", reported)

    for version in "12":
        rig.router.add("m", bool, version=version, postprocess=hook)


def test_an_equal_model_is_proved_and_promoted(rig):
    rollout = start(rig, ACCURACY, steps=(5, 25, 50))
    serve(rig, 20_000, right(0.9, 0.9), rollout=rollout)
    report = rollout.report()
    effect = report.effects["accuracy"]
    assert (report.state, effect.state, effect.needed) == ("promoted", "proved", None)
    assert effect.limit == -0.05 < effect.low < 0 < effect.high
    assert "accuracy proved no worse" in report.summary


def test_a_worse_model_is_refused_with_an_interval_that_holds_the_truth(rig):
    rollout = start(rig, ACCURACY)
    serve(rig, 20_000, right(0.9, 0.8), rollout=rollout)
    effect = rollout.report().effects["accuracy"]
    assert (rollout.state, effect.state) == ("rolled_back", "harmful")
    assert effect.low < -0.1 < effect.high < -0.025


def test_a_declared_metric_with_no_label_holds_the_first_step(rig):
    rollout = start(rig, ACCURACY, steps=(5, 25))
    serve(rig, 3000, lambda _: None)
    report = rollout.report()
    assert (report.state, report.percent) == ("running", 5)
    assert report.waiting_for == (
        "proof that accuracy is worse by less than 0.2 for this step, and 0.05 in the end "
        "(no value has arrived)",
    )
    effect = json.loads(json.dumps(report.to_dict(), allow_nan=False))["effects"]["accuracy"]
    assert (effect["labels"], effect["difference"], effect["state"]) == (0, None, "open")


def test_every_metric_needs_its_own_proof(rig):
    rollout = start(rig, ACCURACY, Metric("recall", margin=0.05))
    label = right(0.99, 0.99)
    serve(rig, 2000, lambda candidate: label(candidate) | {"recall": None})
    effects = rollout.report().effects
    assert rollout.state == "running"
    assert (effects["accuracy"].state, effects["recall"].state) == ("proved", "open")


def test_the_effect_has_the_means_of_the_labels(rig):
    rollout = start(rig, Metric("loss", better="lower", margin=0.001))
    rollout.pause()
    serve(rig, 20, lambda candidate: {"loss": 0.25 if candidate else 0.5})
    effect = rollout.report().effects["loss"]
    assert (effect.stable, effect.candidate, effect.labels) == (0.5, 0.25, 20)
    assert (effect.difference, effect.limit) == pytest.approx((-0.25, 0.001))


def test_the_forecast_is_about_what_proof_takes(make_rig):
    ratios = []
    for seed in range(5):
        rig, draw = make_rig(seed=seed), random.Random(seed).random
        rollout = start(rig, ACCURACY)
        serve(rig, 300, lambda _, draw=draw: {"accuracy": draw() < 0.7})
        effect = rollout.report().effects["accuracy"]
        assert effect.seconds == pytest.approx(effect.needed * 0.1)
        serve(rig, 30_000, lambda _, draw=draw: {"accuracy": draw() < 0.7}, rollout=rollout)
        ratios.append((rollout.report().effects["accuracy"].labels - 300) / effect.needed)
    assert 0.3 < sorted(ratios)[2] < 3


def test_a_loss_within_the_margin_is_no_harm_once_it_is_proved(rig):
    rollout = start(rig, ACCURACY)
    rollout.pause()
    serve(rig, 12_000, lambda candidate: {"accuracy": 0.765 if candidate else 0.8})
    effect = rollout.report().effects["accuracy"]
    assert (rollout.state, effect.state) == ("paused", "proved")
    assert effect.high < -0.025


@pytest.mark.parametrize("scale", [1e-6, 1.0, 1e9])
@pytest.mark.parametrize(("factor", "state"), [(1.0, "promoted"), (1.6, "rolled_back")])
def test_a_relative_margin_works_on_any_scale(rig, scale, factor, state):
    draw = random.Random("errors").expovariate
    rollout = start(rig, Metric("error", better="lower", relative_margin=0.2))
    serve(rig, 20_000, lambda c: {"error": draw(1) * scale * (factor if c else 1)}, rollout=rollout)
    effect = rollout.report().effects["error"]
    assert rollout.state == state
    assert effect.low < (factor - 1) * scale < effect.high
    assert effect.limit == pytest.approx(0.2 * effect.stable)


@pytest.mark.parametrize(("factor", "state"), [(1.0, "promoted"), (0.5, "rolled_back")])
def test_a_relative_margin_where_higher_is_better(rig, factor, state):
    draw = random.Random("revenue").expovariate
    rollout = start(rig, Metric("revenue", relative_margin=0.2), steps=(10, 50))
    serve(rig, 20_000, lambda c: {"revenue": draw(0.01) * (factor if c else 1)}, rollout=rollout)
    assert rollout.state == state


@pytest.mark.parametrize(("factor", "state"), [(1.05, "promoted"), (3.0, "rolled_back")])
def test_a_hook_may_report_the_values(rig, factor, state):
    draw = random.Random("tokens").lognormvariate
    reporting(rig, lambda candidate: draw(5, 0.5) * (factor if candidate else 1))
    assert rig.run(start(rig, TOKENS)) == state


@pytest.mark.parametrize("bad", [math.nan, math.inf, -1, "12", None, ...])
def test_reported_values_that_are_unusable_or_missing_are_harm(rig, bad):
    draw = random.Random("tokens").random
    reporting(rig, lambda candidate: bad if candidate and draw() < 0.2 else 100)
    rollout = start(rig, TOKENS)
    assert rig.run(rollout) == "rolled_back"
    assert "'tokens' values in" in rollout.report().summary


def test_a_reported_value_that_does_not_always_apply_may_apply_less_often(rig):
    draw = random.Random("tokens").random
    reporting(rig, lambda candidate: 100 if draw() < (0.3 if candidate else 0.6) else ...)
    assert rig.run(start(rig, TOKENS)) == "promoted"


@pytest.mark.parametrize(
    ("name", "state"), [("duration", "rolled_back"), ("time_to_first_chunk", "promoted")]
)
def test_a_stream_s_times_are_built_in(rig, name, state):
    def streaming(rest):
        def model(payload):
            rig.clock.advance(0.1)
            yield 1
            rig.clock.advance(rest)
            yield 2

        return model

    rig.router.add("m", streaming(0.1), version="1")
    rig.router.add("m", streaming(0.3), version="2")
    rollout = start(rig, Metric(name, better="lower", relative_margin=0.1))
    for _ in range(400):
        list(rig.router.stream("m", 0))
    assert rollout.report().state == state


@pytest.mark.parametrize(("runaway", "state"), [(0, "promoted"), (0.3, "rolled_back")])
def test_a_stream_that_its_reader_leaves_counts_for_as_long_as_it_was_read(rig, runaway, state):
    draw = random.Random("streams").random

    def streaming(runaway):
        def model(payload):
            for _ in range(100 if draw() < runaway else 3):
                rig.clock.advance(0.1)
                yield "word"
            yield "done"

        return model

    rig.router.add("m", streaming(0), version="1")
    rig.router.add("m", streaming(runaway), version="2")
    times = ("duration", "time_to_first_chunk")
    rollout = start(rig, *(Metric(name, better="lower", relative_margin=0.1) for name in times))
    for _ in range(600):
        with rig.router.stream("m", 0) as stream:
            next(n for n, chunk in enumerate(stream) if chunk == "done" or n == 10)
    assert rollout.report().state == state


@pytest.mark.parametrize(
    ("guards", "state"), [({}, "promoted"), ({"slowdown": 1.1}, "rolled_back")]
)
def test_the_default_slowdown_gives_way_to_a_margin_on_duration(make_rig, guards, state):
    rig = make_rig(seconds=0.01, noise=0.1)
    rig.candidate.seconds *= 1.4
    rollout = start(rig, Metric("duration", better="lower", relative_margin=1), **guards)
    assert rig.run(rollout) == state


def test_values_that_are_out_of_range_only_for_the_candidate_hold_the_proof(rig):
    rollout, draw = start(rig, TOKENS), random.Random("labels").random
    results = [rig.router.infer("m", 0) for _ in range(2000)]
    rows = [
        {"receipt": each.receipt, "tokens": math.inf if each.version == "2" and draw() < 0.3 else 1}
        for each in results
    ]
    assert rig.router.feedback_batch("m", rows, id="a").dropped["out of range"] > 200
    assert "it needs values that are in range" in rollout.report().summary


def test_labels_count_for_cached_answers(rig):
    for version in "12":
        rig.router.add("m", abs, version=version, cache=Cache())
    rollout = start(rig, Metric("accuracy", margin=0.001))
    serve(rig, 1500, right(0.5, 0.5))
    assert rollout.report().effects["accuracy"].labels == 1500


# Keys


def test_many_labels_from_few_keys_prove_nothing(rig):
    rollout = start(rig, ACCURACY, steps=(30, 40, 50))
    serve(rig, 5000, lambda _: {"accuracy": 1}, key=lambda index: index % 20)
    report = rollout.report()
    assert (report.state, report.effects["accuracy"].labels) == ("running", 5000)
    assert "too few keys" in report.summary
    assert report.effects["accuracy"].needed is None


def test_a_heavy_user_counts_once(rig):
    rollout = start(rig, ACCURACY)
    (heavy,) = rig.keys_on("2", 1)
    for index in range(4000):
        key = heavy if index % 2 else index
        result = rig.router.infer("m", 0, key=key)
        rig.router.feedback("m", {"accuracy": key != heavy}, receipt=result.receipt)
    assert rollout.state == "promoted"


def test_harm_from_a_key_s_second_request_is_seen(rig):
    rollout, turns = start(rig, ACCURACY), collections.Counter()
    for index in range(6000):
        turns[key := index // 100 * 20 + index % 20] += 1
        result = rig.router.infer("m", 0, key=key)
        worse = result.version == "2" and turns[key] > 1
        rig.router.feedback("m", {"accuracy": 0.6 if worse else 0.8}, receipt=result.receipt)
    assert rollout.state == "rolled_back"


# Time


def test_drift_between_steps_is_no_difference(rig):
    rollout = start(rig, Metric("accuracy", margin=0.02), steps=(5, 50))
    draw = random.Random("labels").random
    label = lambda _: {"accuracy": draw() < (0.99 if rollout.percent == 5 else 0.8)}  # noqa: E731
    serve(rig, 40_000, label, rollout=rollout)
    assert rollout.state == "promoted"


def test_wrong_answers_that_are_known_sooner_blame_nobody(rig):
    rollout = rig.rollout(steps=(5, 50), step_seconds=300, guards=Guards(metrics=[ACCURACY]))
    delay = lambda values: 1500 if values["accuracy"] else 0  # noqa: E731
    serve(rig, 30_000, right(0.8, 0.8), delay=delay, rollout=rollout)
    assert rollout.state == "promoted"


def test_good_labels_for_requests_from_before_the_rollout_blame_nobody(rig):
    earlier = [rig.router.infer("m", 0).request_id for _ in range(2000)]
    rollout = rig.rollout(steps=(25,), step_seconds=600, guards=Guards(metrics=[ACCURACY]))
    label = right(0.5, 0.5)  # The good ones come later, so the first to arrive are mostly bad.
    for request_id in earlier:
        serve(rig, 1, label)
        rig.router.feedback("m", {"accuracy": 1}, version="1", request_id=request_id)
    assert rollout.state == "running"


@pytest.mark.parametrize("label_delay", [None, 0, 60, 300])
@pytest.mark.parametrize(("candidate", "state"), [(0.8, "rolled_back"), (0.95, "promoted")])
def test_wrong_answers_that_are_known_late_promote_no_worse_model(
    rig, label_delay, candidate, state
):
    guards = Guards(metrics=[ACCURACY], label_delay=label_delay, negligible_error_rate=0.1)
    rollout = rig.rollout(steps=[50], guards=guards)
    delay = lambda values: 0 if values["accuracy"] else 2000  # noqa: E731
    serve(rig, 10_000, right(0.95, candidate), delay=delay, rollout=rollout)
    assert rollout.state == state


def test_only_requests_that_are_label_delay_old_count_towards_proof(rig):
    rollout = start(rig, ACCURACY, label_delay=3600)
    serve(rig, 1500, right(0.98, 0.98))
    effect = rollout.report().effects["accuracy"]
    assert (rollout.state, effect.labels, effect.low, effect.needed) == ("running", 1500, -1, 0)
    rig.clock.advance(3400)
    rig.router.flush()
    assert rollout.state == "running"
    rig.clock.advance(201)
    rig.router.flush()
    assert rollout.state == "promoted"


def test_harm_does_not_wait_for_label_delay(rig):
    rollout = start(rig, ACCURACY, label_delay=86_400)
    serve(rig, 1000, right(0.9, 0.5))
    effect = rollout.report().effects["accuracy"]
    assert (rollout.state, effect.state, effect.low) == ("rolled_back", "harmful", -1)


def test_a_label_with_no_receipt_proves_nothing_under_label_delay(rig):
    rollout = start(rig, ACCURACY, label_delay=10)
    rig.send(3000, gap=0.1, label=lambda _: {"accuracy": 1})
    assert "only labels with a receipt" in rollout.report().summary


@pytest.mark.parametrize("label_delay", [None, 1])
def test_good_labels_with_receipts_and_bad_ones_without_hide_no_harm(rig, label_delay):
    rollout, label = start(rig, ACCURACY, label_delay=label_delay), right(0.95, 0.8)
    for _ in range(3000):
        rig.clock.advance(0.1)
        values = label((result := rig.router.infer("m", 0)).version == "2")
        names = {"receipt": result.receipt} if values["accuracy"] else {"version": result.version}
        rig.router.feedback("m", values, **names)
    assert rollout.state == "rolled_back"


def test_label_delay_alone_says_that_scores_are_coming(rig):
    rollout = start(rig, label_delay=3600)
    rig.send(1000)
    assert rollout.report().waiting_for[0].startswith("proof that score is worse by less than")


# Only some outcomes are sent


def complaints(stable, candidate):
    draw = random.Random("complaints").random
    return lambda own: {"complaint": 1} if draw() < (candidate if own else stable) else None


@pytest.mark.parametrize("keys", [0, 5000])
@pytest.mark.parametrize(("share", "state"), [(0.05, "promoted"), (0.25, "rolled_back")])
def test_a_request_with_no_label_has_the_default(rig, share, state, keys):
    rollout = start(rig, COMPLAINT, label_delay=30)
    key = (lambda index: index % keys) if keys else (lambda index: None)
    serve(rig, 10_000, complaints(0.05, share), key=key, delay=lambda _: 50, rollout=rollout)
    assert rollout.state == state
    effect = rollout.report().effects["complaint"]
    assert effect.low < share - 0.05 < effect.high
    assert effect.candidate == pytest.approx(share, rel=0.4)


CLICK = Metric("click", margin=0.02, default=0)


def test_clicks_that_come_late_blame_nobody(rig):
    rollout, draw = start(rig, CLICK, steps=(5, 50), label_delay=900), random.Random(0).random
    click = lambda _: {"click": 1} if draw() < 0.3 else None  # noqa: E731
    serve(rig, 12_000, click, delay=lambda _: int(3000 + 3000 * draw()))
    assert rollout.state == "running"


@pytest.mark.parametrize("store", [None, MemoryStore], ids=["alone", "with a store"])
def test_clicks_that_reach_another_worker_blame_nobody(make_rig, store):
    store, draw = store and store(), random.Random(0)
    first = make_rig(store=store)
    rigs = [first, *(make_rig(store=store, clock=first.clock, seed=seed) for seed in (1, 2))]
    rollouts = [start(rig, CLICK, steps=[5], label_delay=900) for rig in rigs]
    for index in range(9000):
        result = rigs[index % 3].router.infer("m", 0, key=index)
        if draw.random() < 0.3:
            draw.choice(rigs).router.feedback("m", {"click": 1}, receipt=result.receipt)
    assert [rollout.report().state for rollout in rollouts] == ["running"] * 3


@pytest.mark.parametrize(("earliest", "words"), [(2000, "have none"), (0, "after label_delay")])
def test_complaints_that_come_long_after_label_delay_hold_the_proof(rig, earliest, words):
    rollout, draw = start(rig, COMPLAINT, label_delay=30), random.Random(0)
    rollout.pause()
    serve(rig, 3000, complaints(0.05, 0.05), delay=lambda _: draw.randint(earliest, 2000))
    assert words in rollout.report().summary


def test_a_feed_of_complaints_that_stops_holds_the_proof(rig):
    rollout = start(rig, Metric("complaint", better="lower", margin=0.02, default=0), label_delay=1)
    serve(rig, 500, complaints(0.1, 0.1))
    serve(rig, 5000, lambda _: None)
    assert "check their feed" in rollout.report().summary


@pytest.mark.parametrize("store", [None, MemoryStore], ids=["alone", "with a store"])
@pytest.mark.parametrize("sent", ["at once", "in bulk"])
def test_complaints_that_are_judged_much_later_still_prove_it(make_rig, store, sent):
    rig, label = make_rig(store=store and store()), complaints(0.05, 0.05)
    rollout, waiting = start(rig, COMPLAINT, label_delay=600), []
    for index in range(4000):
        rig.clock.advance(0.1)
        waiting.append((label(False), rig.router.infer("m", 0).receipt))
        if index == 3999:
            rig.clock.advance(0 if sent == "at once" else 700)
        while waiting and (sent == "at once" or index == 3999):
            values, receipt = waiting.pop()
            rig.router.feedback("m", values or {}, receipt=receipt)
    rig.clock.advance(86_400 if sent == "at once" else 0)
    assert rollout.report().state == "promoted"


def test_a_broken_feed_of_complaints_does_not_look_perfect(rig):
    rollout = start(rig, COMPLAINT, label_delay=1)
    serve(rig, 3000, complaints(0.003, 0.003))
    report = rollout.report()
    assert report.state == "running"
    assert f"{20 - report.effects['complaint'].labels} more real labels" in report.summary


def test_complaints_with_no_receipt_still_show_harm(rig):
    rollout, label = start(rig, COMPLAINT, label_delay=1), complaints(0.05, 0.3)
    for _ in range(2000):
        if values := label((result := rig.router.infer("m", 0)).version == "2"):
            rig.router.feedback("m", values, version=result.version)
    assert rollout.state == "rolled_back"


@pytest.mark.parametrize(
    ("metrics", "values"),
    [([Metric("complaint", better="lower", margin=0.05)], {"complaint": 1}), ([], 0.0)],
)
def test_complaints_alone_prove_nothing_without_a_default(rig, metrics, values):
    rollout, label = rig.rollout(guards=Guards(metrics=metrics)), complaints(0.05, 0.25)
    serve(rig, 20_000, lambda own: label(own) and values)
    assert (rollout.state, rollout.percent) == ("running", 5)
    assert "declare a Metric with a default" in rollout.report().summary


def test_values_that_are_all_zero_say_why_they_prove_nothing(rig):
    reporting(rig, lambda _: 0)
    rollout = start(rig, TOKENS)
    rig.send(1000)
    assert "a value above 0" in rollout.report().summary


# Scores with no metric


def test_scores_that_vary_little_are_judged_as_keenly_as_any(rig):
    draw, rollout = random.Random(0).gauss, rig.rollout(guards=Guards(min_feedback=200))
    label = lambda result: draw(0.76 if result.version == "2" else 0.8, 0.03)  # noqa: E731
    assert rig.run(rollout, label=label) == "rolled_back"


def test_min_feedback_takes_the_place_of_proof_only_with_no_metrics(make_rig):
    states = []
    for metrics in ([], [Metric("score", margin=0.05)]):
        rig = make_rig()
        rollout = start(rig, *metrics, min_feedback=30)
        serve(rig, 200, right(0.5, 0.5, "score"))
        states.append(rollout.state)
    assert states == ["promoted", "running"]


def test_a_promotion_with_no_sign_of_quality_says_so(rig):
    rollout = start(rig)
    assert rig.run(rollout) == "promoted"
    assert "nothing showed whether its answers are right" in rollout.report().summary


# Bad input


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: Metric("a"), "exactly one"),
        (lambda: Metric("a", margin=0.1, relative_margin=0.1), "exactly one"),
        (lambda: Metric("a", margin=2), "such as 0.02"),
        (lambda: Metric("a", margin=0), "above 0"),
        (lambda: Metric("a", margin=math.nan), "above 0"),
        (lambda: Metric("a", relative_margin=5), "accepts any candidate"),
        (lambda: Metric("a", margin=0.1, better="more"), "'higher' or 'lower'"),
        (lambda: Metric("a", margin=0.1, default=2), "from 0 to 1"),
        (lambda: Metric("duration", relative_margin=0.1), "better='lower'"),
        *(
            (lambda name=name: Metric(name, margin=0.1), "a metric's name")
            for name in ("errors", "receipt", "shadow.a", "", "a b", "a\n", 3)
        ),
        (lambda: Guards(metrics=[ACCURACY, ACCURACY]), "given twice"),
        (lambda: Guards(metrics=["accuracy"]), "Metric objects"),
        (lambda: Guards(metrics=ACCURACY), "must be a list"),
        (lambda: Guards(metrics=[COMPLAINT]), "need a label_delay"),
        (lambda: Guards(label_delay=-1), "label_delay"),
    ],
)
def test_bad_metrics_are_refused(make, words):
    with pytest.raises(ConfigError, match=words):
        make()


@pytest.mark.parametrize(
    "bad",
    [
        *({"accuracy": value} for value in (math.nan, math.inf, -0.1, 1.5, "1", [1])),
        *({"tokens": value} for value in (math.inf, -1, 10**400)),
        *({name: 1} for name in ("duration", "errors", "a.b", 3)),
    ],
)
def test_a_bad_value_is_refused_with_the_rest_of_its_label(rig, bad):
    rollout = start(rig, ACCURACY, TOKENS, Metric("recall", margin=0.1))
    with pytest.raises(InvalidInputError):
        rig.router.feedback("m", {"recall": 1, **bad}, receipt=rig.router.infer("m", 0).receipt)
    assert [effect.labels for effect in rollout.report().effects.values()] == [0, 0, 0]


@pytest.mark.parametrize(
    "name",
    ["abs_error", "RMSE", "log-losses", "outputTokens", "hallucination_score", "fpr"],
)
def test_a_name_that_reads_as_a_cost_needs_its_direction(name):
    with pytest.raises(ConfigError, match="better='lower'"):
        Metric(name, relative_margin=0.1)
    meant = Metric(name, better="higher", relative_margin=0.1)
    assert from_plain(Metric, to_plain(meant)) == meant
    assert type(Metric("terror", margin=0.1).better) is str


def test_a_name_that_says_nothing_of_its_direction_is_warned_of(caplog):
    Metric("top5Accuracy", margin=0.1), Metric("f1", margin=0.1)
    from_plain(Metric, to_plain(Metric("flagged", better="higher", margin=0.1)))
    assert not caplog.messages
    assert Metric("flagged", margin=0.1).better == "higher"
    assert Metric("not_helpful", margin=0.1).better == "higher"
    assert caplog.text.count("counts higher values as better") == 2


@pytest.mark.parametrize("name", ["risk_score", "negative_rating", "gave_up", "timeToClick"])
def test_one_word_of_a_gain_does_not_vouch_for_a_whole_name(name, caplog):
    for gain in ("f1_score", "recall_at_10", "click_rate", "thumbs_up"):
        Metric(gain, margin=0.1)
    assert not caplog.messages
    Metric(name, margin=0.1)
    assert "counts higher values as better" in caplog.text


@pytest.mark.parametrize("name", ["duration", "time_to_first_chunk"])
def test_a_built_in_time_is_refused_with_no_advice_to_confirm_higher(name, caplog):
    with pytest.raises(ConfigError, match="is a time"):
        Metric(name, relative_margin=0.1)
    assert not caplog.messages
