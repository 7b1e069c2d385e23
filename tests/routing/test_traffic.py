import enum
from collections import Counter

import numpy as np
import pytest

from inferroute import Latest, Router, Rule
from inferroute.errors import ConfigError, NotFoundError
from inferroute.events import RoutingChanged
from inferroute.routing._traffic import Traffic, Trial
from inferroute.testing import FakeBackend


@pytest.fixture(params=["unstarted", "started"])
def three(three, request):
    if request.param == "started":
        three.start()
    return three


def weights(router, endpoint="m"):
    return router.endpoint(endpoint).weights


def test_adding_a_version_moves_no_traffic(three):
    assert weights(three) == {"1": 100}
    with pytest.raises(ConfigError, match="pass version="):
        three.add("m", FakeBackend())


def test_a_split_follows_its_weights_on_any_scale(three):
    three.split("m", {"1": 0.6, "2": 0.3, "3": 0.1})
    seen = Counter(three.infer("m", 0).value for _ in range(10_000))
    assert [seen[version] / 10_000 for version in "123"] == pytest.approx([0.6, 0.3, 0.1], abs=0.02)
    assert three.infer("m", 0).reason == "split"


def test_a_seed_makes_splits_repeatable():
    def draw(seed):
        router = Router(seed=seed)
        router.add("m", str, version="1")
        router.add("m", str, version="2")
        router.split("m", {"1": 1, "2": 1})
        return [router.resolve("m").version for _ in range(100)]

    assert draw(1) == draw(1) != draw(2)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({}, "at least one"),
        ([("1", 1)], "at least one"),
        ({"1": 0, "2": 0}, "all zero"),
        ({"1": -1, "2": 2}, "weight of '1'"),
        ({"1": float("nan")}, "finite"),
        ({"1": float("inf")}, "finite"),
        ({"1": 10**400}, "too large"),
        ({"1": 1e308, "2": 1e308}, "too large"),
        ({"1": None, "2": 1}, "weight of '1'"),
        ({"1": "95", "2": 5}, "weight of '1'"),
        ({"1": True}, "weight of '1'"),
        ({1: 95}, "write '1'"),
        ({"1": 50, "22": 50}, "did you mean '2'"),
        ({"1": 50, "9": 0}, "no version '9'"),
        ({"1": 50, "stable": 50}, "twice"),
        ({"1": 50, "other@1": 50}, "does not exist"),
        ({"1": 50, "mm@1": 50}, "did you mean 'm'"),
        ({"1": 50, "a@b@c": 50}, "may not hold"),
    ],
)
def test_a_bad_split_is_refused_and_changes_nothing(three, bad, message):
    three.split("m", {"1": 3, "2": 1})
    with pytest.raises(ConfigError, match=message):
        three.split("m", bad)
    assert weights(three) == {"1": 75, "2": 25}


@pytest.mark.parametrize("bad", [(), (0, 0), (-1, 2), (float("nan"),), ("10",)])
def test_bad_latest_weights_are_refused(bad):
    with pytest.raises(ConfigError):
        Latest(*bad)


@pytest.mark.parametrize(
    "name", ["", "a@b", "a*", " a", "a\n", "a\x1b[0m", "x" * 257, 3, None, b"a"]
)
def test_odd_names_are_refused(three, name):
    with pytest.raises(ConfigError):
        three.add(name, FakeBackend())
    with pytest.raises(ConfigError):
        three.add("m", FakeBackend(), version=name)
    with pytest.raises(ConfigError):
        three.alias("m", name, "1")
    assert list(three.endpoints()) == ["m"]
    assert list(three.endpoint("m").versions) == ["1", "2", "3"]


def test_an_enum_member_is_its_text(router):
    name = enum.StrEnum("Name", ["fraud"]).fraud
    router.add(name, str)
    assert type(router.infer(name, 0).endpoint) is str


@pytest.mark.parametrize(
    "options",
    [
        {"backend": 3},
        {"backend": FakeBackend},
        {"method": "predikt"},
        {"timeout": 0},
        {"batching": 64},
        {"preprocess": 3},
        {"inline": "yes"},
        {"max_concurrency": 0},
        {"max_queue": -1},
        {"warmup": "sample"},
        {"fallback": "9"},
        {"fallback": "4"},
        {"fallback": "stable"},
        {"version": "latest"},
    ],
)
def test_a_bad_version_is_refused(three, options):
    with pytest.raises(ConfigError):
        three.add("m", **{"backend": str, "version": "4", **options})
    assert "4" not in three.endpoint("m").versions


def test_latest_follows_natural_order_as_versions_arrive(three):
    three.split("m", Latest(10, 90))
    assert weights(three) == {"3": 10, "2": 90}
    three.add("m", str, version="10")
    three.add("m", str, version="9")
    assert weights(three) == {"10": 10, "9": 90}
    assert three.resolve("m", version="latest").version == "10"


def test_latest_with_one_version_gives_it_everything(router):
    router.add("m", str)
    router.split("m", Latest(10, 90))
    assert weights(router) == {"1": 100}


def test_under_latest_an_old_stable_version_can_go(three):
    three.split("m", Latest(10, 90))
    with pytest.raises(ConfigError, match="Latest"):
        three.remove("m", "2")
    three.remove("m", "1")
    assert three.endpoint("m").stable == "2"


def test_arms_on_other_endpoints(three):
    three.split("front", {"m@2": 1})
    result = three.infer("front", 0)
    assert (result.endpoint, result.version, result.value) == ("m", "2", "2")
    assert three.stats("front").requests == three.stats("front", "m@2").requests == 1
    assert three.stats("m").requests == three.stats("m", "2").requests == 1
    three.add("m", lambda _: "new", version="2")
    assert three.infer("front", 0).value == "new"
    for version in ("2", None):
        with pytest.raises(ConfigError, match="on endpoint 'front'"):
            three.remove("m", version)
    three.remove("front")
    three.remove("m")
    assert three.endpoints() == {}


def test_a_failed_split_creates_no_endpoint(three):
    with pytest.raises(NotFoundError):
        three.split("front", {"m@9": 1})
    with pytest.raises(NotFoundError, match="no endpoint"):
        three.split("front", {"1": 1})
    assert list(three.endpoints()) == ["m"]


def test_rules_come_before_the_split_and_after_a_pin(three):
    three.split("m", {"1": 1})
    three.rules(
        "m",
        [
            Rule(when={"tenant": ["acme", 42], "region": "eu"}, to="2"),
            Rule(when={"beta": True}, to={"2": 1, "3": 1}),
        ],
    )

    def route(version=None, key=None, **attributes):
        found = three.resolve("m", version=version, key=key, attributes=attributes)
        return found.version, found.reason

    assert route(tenant="acme", region="eu", beta=True) == ("2", "rule")
    assert route(tenant="42", region="eu") == route(tenant=42, region="eu") == ("2", "rule")
    assert route(tenant="acme") == route(tenant=["other"], region="eu") == ("1", "split")
    assert route(tenant=["acme"], region="eu") == ("2", "rule")
    assert {route(key=key, beta="true") for key in range(50)} == {("2", "rule"), ("3", "rule")}
    assert route(version="3", tenant="acme", region="eu") == ("3", "pinned")
    three.rules("m", [])
    assert route(beta=True) == ("1", "split")


@pytest.mark.parametrize("when", [{}, {"a": []}, {"a": None}, {"a": 1.5}, {1: "a"}, "tenant"])
def test_a_bad_rule_is_refused(when):
    with pytest.raises(ConfigError):
        Rule(when=when, to="1")


def test_aliases(three):
    three.alias("m", "blue", "2")
    assert three.infer("m", 0, version="blue").version == "2"
    assert three.infer("m", 0, version="stable").version == "1"
    for name in ("stable", "latest", "3"):
        with pytest.raises(ConfigError):
            three.alias("m", name, "2")
    with pytest.raises(ConfigError, match="alias"):
        three.add("m", str, version="blue")
    with pytest.raises(ConfigError, match="alias 'blue'"):
        three.remove("m", "2")
    three.alias("m", "blue", None)
    three.remove("m", "2")


def test_remove_is_refused_while_traffic_can_reach_the_version(three):
    three.split("m", {"1": 0, "2": 1, "3": 0})
    for version, why in (("1", "stable"), ("2", "split")):
        with pytest.raises(ConfigError, match=why):
            three.remove("m", version)
    three.remove("m", "3")
    assert weights(three) == {"2": 100}


def test_rollback_ends_a_split_and_repeating_it_changes_nothing(three):
    three.promote("m", "2")
    three.split("m", {"2": 9, "3": 1})
    for _ in range(2):
        three.rollback("m")
        assert weights(three) == {"2": 100}
    three.rollback("m", to="1")
    assert weights(three) == {"1": 100}
    assert [each.rejected for each in three.endpoint("m").versions.values()] == [False, True, True]


def test_rollback_undoes_the_last_promotion_only(three, caplog):
    for version in "233":
        three.promote("m", version)
    for repeated in (False, True):
        three.rollback("m")
        assert ("nothing to roll back" in caplog.text) is repeated
        assert three.endpoint("m").stable == "2"


def test_rollback_to_a_removed_version_says_so(three):
    three.promote("m", "2")
    three.remove("m", "1")
    with pytest.raises(ConfigError, match="has been removed"):
        three.rollback("m")


@pytest.fixture
def rejected(three):
    three.alias("m", "next", "3")
    three.rules("m", [Rule(when={"beta": True}, to="3")])
    three.promote("m", "3")
    three.rollback("m")
    return three


def test_a_rejected_version_is_skipped_with_a_warning(rejected, caplog):
    caplog.clear()
    rejected.split("m", {"1": 50, "2": 25, "3": 25})
    assert weights(rejected) == {"1": 75, "2": 25}
    assert "retry=True" in caplog.text
    assert "promote" in caplog.text
    caplog.clear()
    rejected.rules("m", [])
    rejected.alias("m", "next", None)
    caplog.clear()
    rejected.split("m", Latest(100))
    assert weights(rejected) == {"2": 100}
    assert "retry=True" in caplog.text


def test_only_its_own_name_reaches_a_rejected_version(rejected):
    rejected.add("m", lambda _: "3", version="3")
    assert rejected.infer("m", 0, attributes={"beta": True}).value == "1"
    assert rejected.infer("m", 0, version="next").value == "1"
    assert rejected.infer("m", 0, version="latest").value == "2"
    assert rejected.infer("m", 0, version="3").value == "3"


@pytest.mark.parametrize(
    "lift",
    [
        lambda router: router.split("m", {"3": 1}, retry=True),
        lambda router: router.split("m", Latest(1), retry=True),
        lambda router: router.promote("m", "3"),
    ],
)
def test_a_rejection_can_be_lifted(rejected, lift):
    lift(rejected)
    assert weights(rejected) == {"3": 100}


def test_only_true_lifts_a_rejection(rejected):
    with pytest.raises(ConfigError, match="retry must be True or False"):
        rejected.split("m", {"3": 1}, retry="no")
    with pytest.raises(ConfigError, match="retry must be True or False"):
        rejected.rules("m", [Rule(when={"a": 1}, to="3")], retry="no")
    assert rejected.endpoint("m").versions["3"].rejected


def test_a_rejected_version_can_be_removed_and_comes_back_rejected(rejected):
    rejected.remove("m", "3")
    info = rejected.endpoint("m")
    assert (info.aliases, info.rules) == ({}, ())
    rejected.add("m", str, version="3")
    assert rejected.endpoint("m").versions["3"].rejected


def test_output_spaces_are_never_mixed(router):
    router.add("embed", str, version="1", space="minilm")
    router.add("embed", str, version="2", space="mpnet")
    router.add("other", str, space="mpnet")
    for change in (
        lambda: router.split("embed", {"1": 9, "2": 1}),
        lambda: router.split("embed", Latest(1, 9)),
        lambda: router.split("embed", {"1": 9, "other@1": 1}),
        lambda: router.rules("embed", [Rule(when={"a": 1}, to={"1": 1, "2": 1})]),
        lambda: router.add("embed", str, version="3", space="mpnet", fallback="1"),
    ):
        with pytest.raises(ConfigError, match="output spaces"):
            change()
    router.promote("embed", "2")
    router.split("embed", {"2": 1, "other@1": 1})
    with pytest.raises(ConfigError, match="output spaces"):
        router.add("other", str, version="1", space="e5")


def test_changes_are_published_once(three, inferroute_events):
    inferroute_events.clear()
    for _ in range(2):
        three.split("m", {"1": 95, "2": 5})
    three.rollback("m")
    seen = [
        (each.action, each.stable, each.weights) for each in inferroute_events.of(RoutingChanged)
    ]
    assert seen == [("split", "1", {"1": 95, "2": 5}), ("rollback", "1", {"1": 100})]


def test_a_change_is_published_for_each_endpoint_whose_weights_it_moves(three, inferroute_events):
    three.split("m", {"1": 95, "2": 5})
    three.split("front", {"m@1": 1, "m@2": 1})
    three.split("unmoved", {"m@1": 1})
    three.start()
    inferroute_events.clear()
    three.rollback("m")
    seen = [(each.endpoint, each.weights) for each in inferroute_events.of(RoutingChanged)]
    assert seen == [("m", {"1": 100}), ("front", {"m@1": 100})]


def test_traffic_round_trips_with_fields_it_does_not_know():
    traffic = Traffic(
        stable="1",
        split=Latest(1, 9),
        rules=(Rule(when={"a": [1, 2]}, to="2"),),
        aliases={"blue": "1"},
        rejected=("3", "other@1"),
        trial=Trial(candidate="2", percent=5, details={"step": 1}, extras={"new": 1}),
        extras={"newer": [1]},
    )
    assert Traffic.from_dict(traffic.to_dict()) == traffic
    with pytest.raises(ConfigError, match="damaged"):
        Traffic.from_dict({"rules": [{}]})


@pytest.mark.parametrize("several", [list, tuple, set, frozenset, np.array])
def test_an_attribute_with_several_values_matches_if_any_does(three, several):
    three.rules("m", [Rule(when={"groups": ["beta", 7, "None"]}, to="2")])
    cases = [["eu", "beta"], [3, 7], ["eu"], ["b", "e"], [], [None]]
    versions = [three.resolve("m", attributes={"groups": several(each)}).version for each in cases]
    assert versions == ["2", "2", "1", "1", "1", "1"]


def test_a_single_value_is_never_taken_apart(three):
    flags = enum.Flag("Flags", "A B")
    three.rules("m", [Rule(when={"x": [1, "b", 98]}, to="2")])
    values = ["ab", b"ab", {"b": 1}, flags.A | flags.B, b"b", np.array(1)]
    assert [three.resolve("m", attributes={"x": each}).version for each in values] == [*"111122"]
