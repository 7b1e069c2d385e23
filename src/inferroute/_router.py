"""``Router``: the facade that wires the packages together."""

from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from os import PathLike
from typing import TYPE_CHECKING, Any, Self, SupportsFloat, Unpack

from inferroute import _lazy as lazy
from inferroute._features import Features
from inferroute._keywords import (
    AddArguments,
    RouterOptions,
    SplitArguments,
    deferred_signature_of,
    signature_of,
)
from inferroute._runtime._clock import SYSTEM_CLOCK, Clock
from inferroute._runtime._process import log
from inferroute._values._docstrings import explain_as
from inferroute._values._names import check_name, check_number
from inferroute._values._options import pop_options
from inferroute.backends._spec import VersionSpec
from inferroute.backends._waiting import off_loop
from inferroute.control._control import Control
from inferroute.control.sharing._allow import Allow
from inferroute.control.state._history import Revision
from inferroute.control.stores._store import Store
from inferroute.errors import ConfigError
from inferroute.events._bus import EventBus, default_bus
from inferroute.events._records import Key, Route
from inferroute.events._stats import Stats
from inferroute.events.metrics import PrometheusExporter
from inferroute.events.metrics._http_server import HttpServerMetrics
from inferroute.events.tracing._spans import TracerSource
from inferroute.observing._metrics import Metrics
from inferroute.observing._tracing import Tracing
from inferroute.routing import _changes, _listing
from inferroute.routing._dispatch import Dispatcher
from inferroute.routing._lifecycle import CLOSE_SECONDS, close_timeout
from inferroute.routing._listing import EndpointInfo
from inferroute.routing._loads import LOAD_SECONDS
from inferroute.routing._request import choose
from inferroute.routing._specs import Latest, Rule, Weights, names_only_others
from inferroute.routing._table import Table
from inferroute.routing._traffic import Scope, Traffic

if TYPE_CHECKING:
    from opentelemetry.metrics import MeterProvider
    from opentelemetry.trace import TracerProvider


class Router(Dispatcher):
    """Chooses which version of a model answers each request, calls it and records the outcome.

    A router holds named endpoints, each with one or more versions. Every method is safe from any
    thread. Making a router starts nothing: models load at ``start`` or at the first request.

    A change either takes full effect for the next request, or raises and changes nothing. With a
    store, a call that changes traffic blocks until the store has it, for five seconds at most. From
    a coroutine, make such calls with ``asyncio.to_thread``. After ``close``, requests and changes
    raise ``ClosedError``.

    Args:
        name: The router's name in events and metrics. Routers that have the same name and store
            share their routing.
        events: The bus on which to publish events. By default it is ``default_bus()``.
        store: Where workers share routing and rollouts: a ``Store``, or a URL such as
            ``"sqlite:///routes.db"`` or ``"redis://host"``. Without one, they last as long as this
            process.
        seed: Makes the choices for requests without a key repeatable.
        clock: A ``FakeClock``, for tests. By default the router uses real time.
        tracer_provider: The OpenTelemetry provider for spans. By default it is the global one.
        meter_provider: The OpenTelemetry provider for metrics. By default it is the global one.
        stage_spans: Whether each stage of a request, such as the queue or the model, gets a span of
            its own.
        allow: The code, files and hosts that the store may tell this process to use. By default it
            may name none.
        load_timeout: The seconds for which ``start``, or a watched file, waits for versions other
            than stable to load.

    Raises:
        ConfigError: A setting has the wrong type or is out of its range.
    """

    def __init__(
        self,
        *,
        name: str = "default",
        events: EventBus | None = None,
        store: Store | str | None = None,
        seed: int | None = None,
        clock: Clock | None = None,
        tracer_provider: "TracerProvider | None" = None,
        meter_provider: "MeterProvider | None" = None,
        stage_spans: bool = False,
        allow: Allow | None = None,
        load_timeout: float = LOAD_SECONDS,
    ) -> None:
        if events is not None and not isinstance(events, EventBus):
            raise ConfigError(f"events must be an EventBus, not {type(events).__name__}")
        if clock is not None and not isinstance(clock, Clock):
            raise ConfigError(f"clock must be a FakeClock, or left out, not {type(clock).__name__}")
        if seed is not None and not isinstance(seed, Integral):
            raise ConfigError(f"seed must be a whole number, not {seed!r}")
        seed = None if seed is None else int(seed)
        bus = default_bus() if events is None else events
        limit = check_number("load_timeout", load_timeout)
        super().__init__(check_name("router", name), clock or SYSTEM_CLOCK, bus, seed, limit)
        table = self._table
        self._control = Control(table, store=store, allow=allow)
        self._metrics = Metrics(table, meter_provider)
        self._tracing = Tracing(table, tracer_provider, stage_spans=stage_spans)
        self._features = Features(table, self._control, self._metrics, self._tracing)
        self._config = self._features.config
        self._feedback: lazy.Feedback | None = None

    @property
    def _rollouts(self) -> "lazy.Rollouts":
        return self._features.rollouts

    @classmethod
    def from_file(
        cls, path: str | PathLike[str], *, watch: bool = False, **options: Unpack[RouterOptions]
    ) -> Self:
        """Make a router that has the endpoints of a config file.

        The file is checked now, and its models load when the router starts.

        Args:
            path: A TOML, JSON or YAML file.
            watch: Whether to apply later edits of the file. After a bad edit, the last good
                configuration goes on serving.
            **options: The arguments of ``Router``, such as ``store``.

        Returns:
            The new router, which has not started.

        Raises:
            ConfigError: The file cannot be read or is not valid. The message says where.
        """
        router = cls(**options)
        router._config.open(path, watch=watch)
        return router

    def apply(self, mapping: Mapping[str, Any]) -> None:
        """Declare endpoints from a mapping, in place of those from the last such call.

        Once the router has started, this blocks while the versions that changed load.

        Args:
            mapping: The same keys and values as in a config file.

        Raises:
            ConfigError: The mapping is not valid. Nothing was changed.
            LoadError: A model failed to load. Nothing was changed.
        """
        self._config.applier.apply_mapping(mapping)

    @property
    def name(self) -> str:
        """The router's name, which its events carry and under which a store keeps its routing."""
        return self._table.name

    @property
    def events(self) -> EventBus:
        """The bus that this router publishes on. The router flushes it, and never closes it."""
        return self._table.bus

    # Versions

    @signature_of(AddArguments)
    def add(
        self, endpoint: str, backend: Any, *, version: str | None = None, **options: Any
    ) -> None:
        """Add a version to an endpoint, or replace the version that has that name.

        An endpoint's first version becomes stable. A later one gets no traffic until you give it
        some, with ``rollout``, ``split`` or ``promote``.

        Before the router starts, nothing is loaded. Afterwards this blocks while the model loads. A
        replaced model finishes its requests first. The router closes a ``Backend`` when nothing
        uses it any more, and never closes any other kind of object.

        Args:
            endpoint: The name that callers give to ``infer``. A new name makes a new endpoint.
            backend: The model, which is called as ``backend(payload, **params)``. It is a function
                or generator function, plain or async, an object with a ``predict`` method, or a
                ``Backend``.
            version: The version's name. It may be left out only for a new endpoint, and is then
                ``"1"``.

        Raises:
            ConfigError: A name or an option is not valid, or the backend cannot be called.
            LoadError: The model failed to load or warm up. The version that it was to replace goes
                on serving.
        """
        self._table.check_open()
        spec = VersionSpec(backend=backend, **options)
        version = None if version is None else check_name("version", version)
        self._control.add(check_name("endpoint", endpoint), version, spec)

    def remove(
        self, endpoint: str, version: str | None = None, *, reason: str | None = None
    ) -> None:
        """Remove a version or a whole endpoint. Its models close when their last requests end.

        Args:
            endpoint: The endpoint's name.
            version: The version to remove. Leave it out to remove the endpoint.
            reason: Why you did this, in up to 1,000 characters. It is kept in the history.

        Raises:
            NotFoundError: There is no such endpoint or version.
            ConfigError: Traffic is still configured to reach it. Move that traffic first.
            StoreError: The store did not answer within five seconds.
        """
        self._control.remove(endpoint, version, reason)

    @deferred_signature_of(lambda: lazy.FollowArguments, checked=False)
    def follow(self, endpoint: str, rule: "lazy.Follow", **settings: Any) -> None:
        """Take an endpoint's versions from a folder or an MLflow registry, now and as they come.

        Calling it again replaces the rule. Before the router starts, nothing is loaded. Afterwards
        this blocks while the models load. The options from ``method`` on are those of ``add``, and
        apply to every model.

        Args:
            endpoint: The name that callers give to ``infer``. A new name makes a new endpoint.
            rule: Where to look for models, and what a new one does to the traffic.
            on_demand: A cache that loads each model at its first request, and closes idle ones. By
                default all are loaded at once.
            **settings: Any other keyword is refused.

        Raises:
            ConfigError: The rule or an option is not valid.
            NotFoundError: The router has started, and the folder or the registered model does not
                exist.
            LoadError: The router has started, and the registry cannot be read.
        """
        self._features.following.get().follow(endpoint, rule, settings)

    def unfollow(self, endpoint: str) -> None:
        """Stop following a registry, and remove the versions that came from it.

        Args:
            endpoint: The endpoint that was given to ``follow``.

        Raises:
            NotFoundError: The endpoint follows no registry.
            ConfigError: Its rule comes from a config file or the store. Remove it there.
        """
        self._features.following.get().unfollow(endpoint)

    def refresh(self, endpoint: str) -> None:
        """Look for new models now, without waiting for the next poll.

        This starts the router if need be, and blocks while any new models load.

        Args:
            endpoint: An endpoint that follows a registry.

        Raises:
            NotFoundError: The endpoint follows no registry, or that registry does not exist.
            LoadError: The registry cannot be read.
        """
        self._table.check_open()
        self._lifecycle.start()
        self._features.following.get().refresh(endpoint)

    # Traffic. With a store, these wait up to 5 s for it and raise StoreError if it is down.
    # Only `rollback` takes effect here regardless, and reaches the store later. A command's
    # `reason` goes into the history.

    @signature_of(SplitArguments)
    def split(
        self, endpoint: str, weights: Weights | Latest, *, reason: str | None = None, **options: Any
    ) -> None:
        """Share an endpoint's traffic among versions by fixed weights.

        Nothing judges the versions; ``rollout`` does that. Requests with the same ``key`` get the
        same version. A version that was rolled back is skipped, and its share goes to stable.

        Args:
            endpoint: The endpoint's name. It may be new if all the weights are for other endpoints'
                versions.
            weights: A weight for each version, on any scale, such as ``{"1": 95, "2": 5}``.
                ``"other@2"`` names a version of another endpoint. ``Latest`` gives weights by age
                instead.
            reason: Why you did this, in up to 1,000 characters. It is kept in the history.
            retry: Whether to give traffic to these versions even if they were rolled back.

        Raises:
            NotFoundError: There is no such endpoint or version.
            ConfigError: The weights are not valid, a rollout is under way, or the versions declare
                different output spaces.
            StoreError: The store did not answer within five seconds.
        """
        self._control.command(
            endpoint,
            "split",
            lambda traffic, scope: _changes.split(traffic, scope, weights, **options),
            create=names_only_others(weights),
            reason=reason,
        )

    def rules(
        self,
        endpoint: str,
        rules: Sequence[Rule],
        *,
        retry: bool = False,
        reason: str | None = None,
    ) -> None:
        """Replace the rules that route an endpoint's requests by their attributes.

        The first rule that matches a request decides, ahead of any split or rollout.

        Args:
            endpoint: The endpoint's name.
            rules: The rules, in order. An empty list removes them all.
            retry: Whether to give traffic to these versions even if they were rolled back.
            reason: Why you did this, in up to 1,000 characters. It is kept in the history.

        Raises:
            NotFoundError: There is no such endpoint or version.
            ConfigError: ``rules`` is not a list of ``Rule`` objects.
            StoreError: The store did not answer within five seconds.
        """
        self._control.command(
            endpoint,
            "rules",
            lambda traffic, scope: _changes.set_rules(traffic, scope, rules, retry=retry),
            reason=reason,
        )

    def alias(
        self, endpoint: str, name: str, version: str | None, *, reason: str | None = None
    ) -> None:
        """Give a version a second name, which callers can pass as ``version``.

        Args:
            endpoint: The endpoint's name.
            name: The alias. ``"stable"`` and ``"latest"`` are built in, and cannot be set.
            version: The version that it stands for, or ``None`` to remove the alias.
            reason: Why you did this, in up to 1,000 characters. It is kept in the history.

        Raises:
            NotFoundError: There is no such endpoint, version or alias.
            ConfigError: The name is built in, or is the name of a version.
            StoreError: The store did not answer within five seconds.
        """
        self._control.command(
            endpoint,
            "alias",
            lambda traffic, scope: _changes.alias(traffic, scope, name, version),
            reason=reason,
        )

    def promote(self, endpoint: str, version: str, *, reason: str | None = None) -> None:
        """Make a version stable now, without waiting for evidence.

        It gets all the traffic that no rule takes, and any split or rollout ends. ``rollback``
        undoes this.

        Args:
            endpoint: The endpoint's name.
            version: The version to promote. It may be one that was rolled back.
            reason: Why you did this, in up to 1,000 characters. It is kept in the history.

        Raises:
            NotFoundError: There is no such endpoint or version.
            StoreError: The store did not answer within five seconds.
        """
        self._control.command(
            endpoint,
            "promote",
            lambda traffic, scope: _changes.promote(traffic, scope, version),
            reason=reason,
        )

    def rollback(self, endpoint: str, *, to: str | None = None, reason: str | None = None) -> None:
        """End a split or rollout in favour of stable or, if there is none, undo the last promotion.

        The versions that lose their traffic are marked as rejected, so that start-up code which
        runs again cannot bring them back. After any rollback, including a rollout's own, going
        further back takes ``to``, so repeating the call only logs a warning. If the store is down,
        the rollback takes effect in this process at once, and reaches the store later.

        Args:
            endpoint: The endpoint's name.
            to: The version to make stable instead, however old it is.
            reason: Why you did this, in up to 1,000 characters. It is kept in the history.

        Raises:
            NotFoundError: There is no such endpoint, or the version to return to has been removed.
            ConfigError: The endpoint has no version of its own to return to.
        """
        changed = to is not None

        def change(traffic: Traffic, scope: Scope) -> Traffic:
            nonlocal changed
            after = _changes.rollback(traffic, scope, to)
            changed |= after != traffic
            return after

        self._control.command(endpoint, "rollback", change, reason=reason)
        if not changed:
            log.warning("%r has nothing to roll back; to go further, name a version", endpoint)

    def history(self, endpoint: str | None = None) -> list[Revision]:
        """List who changed the routing, what they changed and when.

        With a store this blocks, for five seconds at most.

        Args:
            endpoint: List only the changes to this endpoint. By default all are listed.

        Returns:
            Those of the last 100 revisions that match, newest first.

        Raises:
            StoreError: The store did not answer within five seconds.
        """
        return self._control.history(endpoint)

    def revert(self, revision: int, *, reason: str | None = None) -> None:
        """Return to the routing as it was just after an earlier change.

        This makes a new revision, and also restores which versions were rejected.

        Args:
            revision: The ``revision`` number of an entry in ``history``.
            reason: Why you did this, in up to 1,000 characters. It is kept in the history.

        Raises:
            NotFoundError: That revision is not in the history.
            ConfigError: No worker still has a version that was stable then.
            StoreError: The store did not answer within five seconds.
        """
        self._control.revert(revision, reason)

    # Rollouts

    @deferred_signature_of(lambda: lazy.RolloutArguments)
    def rollout(
        self,
        endpoint: str,
        candidate: str,
        *,
        retry: bool = False,
        guards: "lazy.Guards | None" = None,
        reason: str | None = None,
        **options: Any,
    ) -> "lazy.Rollout":
        """Give a candidate a growing share of the traffic, and promote it or roll it back.

        The candidate is compared with the stable version on errors and latency, and on each of
        ``guards.metrics``, for which you send labels with ``feedback``. It is promoted only on
        proof that it is no worse. This call returns without waiting for the verdict.

        Calling it again for the same candidate returns the same rollout, running or ended, so every
        worker can call it as it starts. Without a store, each process judges alone and forgets the
        verdict when it restarts.

        Args:
            endpoint: The endpoint's name.
            candidate: The version to try. Add it first.
            retry: Whether to start again with a candidate that was rolled back.
            reason: Why you did this, in up to 1,000 characters. It is kept in the history.

        Returns:
            The rollout, from which you can get a report, and which you can pause, approve or abort.

        Raises:
            NotFoundError: There is no such endpoint or version.
            ConfigError: A setting is not valid, or the two versions declare different output
                spaces.
            StoreError: The store did not answer within five seconds.
        """
        functions = lazy.ShadowFunctions(**pop_options(lazy.ShadowFunctions, options))
        guards = lazy.Guards() if guards is None else guards
        plan = lazy.RolloutPlan(candidate=candidate, guards=guards, **options)
        return self._rollouts.rollout(endpoint, plan, functions, retry=retry, reason=reason)

    def rollouts(self) -> "dict[str, lazy.Rollout]":
        """List each endpoint's latest rollout, running or ended, without starting any.

        That includes those which a config file, a registry or the command began. On a router that
        has not started, this blocks while it reads the store.

        Returns:
            The rollouts, by the name of their endpoint.

        Raises:
            StoreError: The router has not started, and the store cannot be read.
        """
        return self._rollouts.listed()

    def feedback(
        self,
        endpoint: str,
        score: SupportsFloat | Mapping[str, SupportsFloat | None] | None,
        *,
        receipt: str | None = None,
        version: str | None = None,
        request_id: str | None = None,
        key: Key | None = None,
        shadow: SupportsFloat | Mapping[str, SupportsFloat | None] | None = None,
    ) -> None:
        """Say how good one answer was, so that a rollout can judge the version that gave it.

        Any process that shares the store may call this, at any later time. It never waits for the
        store. A label that cannot be counted, such as a repeat, shows in the report's
        ``uncounted``.

        Args:
            endpoint: The endpoint that was asked.
            score: A value for each metric by name, such as ``{"recall": 1}``, where ``None`` means
                that the metric does not apply to this answer. A bare number from 0 to 1 is a value
                of the metric ``"score"``.
            receipt: The answer's ``receipt``. Give either this or ``version``.
            version: The version that answered, if you kept no receipt.
            request_id: With ``version``, the answer's ``request_id``, if you have it.
            key: With ``version``, the request's key, if it had one.
            shadow: With the receipt of a ``Pair``, the score of the shadow's answer. ``score`` is
                then that of the live answer.

        Raises:
            InvalidInputError: A value is not a number or is out of its metric's range, the receipt
                is damaged, or not exactly one of ``receipt`` and ``version`` was given.
            NotFoundError: There is no such endpoint or version.
        """
        if (feedback := self._feedback) is None:
            feedback = self._feedback = self._rollouts.feedback
        feedback.add(endpoint, score, receipt, version, request_id, key, shadow)

    def feedback_batch(self, endpoint: str, labels: Any, *, id: str) -> "lazy.FeedbackResult":
        """Send many labels at once, and block until they are stored.

        The batch is judged as a whole, so the order of its rows does not matter. A bad row is
        dropped and counted in the result.

        Args:
            endpoint: The endpoint that was asked.
            labels: A pandas or Polars frame, or an iterable of mappings. Each row has a ``receipt``
                and a field for each metric, in which a null or NaN means that the metric does not
                apply. The row for a ``Pair`` also has fields named ``shadow.METRIC``.
            id: A name for this batch, such as its date. A batch whose name has been stored is not
                counted again, so a job can safely be run twice.

        Returns:
            How many rows were accepted, and how many were dropped for each cause.

        Raises:
            InvalidInputError: ``labels`` is not made of such rows.
            StoreError: The batch may not have been stored. Send it again with the same ``id``.
        """
        return self._rollouts.feedback.add_batch(endpoint, labels, id)

    @deferred_signature_of(lambda: lazy.ShadowArguments)
    def shadow(
        self, endpoint: str, version: str, *, reason: str | None = None, **options: Any
    ) -> "lazy.Shadow":
        """Send copies of an endpoint's requests to a version, and compare its answers.

        The copies run after the live requests, and no caller waits for them or sees their answers.
        They really run, so do not shadow a model that has side effects.

        Args:
            endpoint: The endpoint's name.
            version: The version that gets the copies.
            reason: Why you did this, in up to 1,000 characters. It is kept in the history.

        Returns:
            The shadow, from which you can get a report, and which you can stop.

        Raises:
            NotFoundError: There is no such endpoint or version.
            ConfigError: A setting has the wrong type or is out of its range.
            StoreError: The store did not answer within five seconds.
        """
        functions = lazy.ShadowFunctions(**pop_options(lazy.ShadowFunctions, options))
        return self._rollouts.shadows.shadow(
            endpoint, version, lazy.ShadowSettings(**options), functions, reason
        )

    def shadows(self, endpoint: str) -> "dict[str, lazy.Shadow]":
        """List an endpoint's shadows, including those from a config file or the command.

        Args:
            endpoint: The endpoint's name.

        Returns:
            The shadows, by the name of their version.

        Raises:
            NotFoundError: There is no such endpoint.
        """
        return self._rollouts.shadows.listed(endpoint)

    # Observation

    @property
    def monitoring(self) -> "lazy.Monitoring":
        """Where you declare values to watch in inputs and outputs, and read what was seen."""
        return self._features.monitoring

    def prometheus(self, directory: str | PathLike[str] | None = None) -> PrometheusExporter:
        """Count metrics for Prometheus from now on.

        Args:
            directory: A folder through which workers that share a port add up their totals. By
                default it is ``$INFERROUTE_METRICS_DIR``, or else ``$PROMETHEUS_MULTIPROC_DIR``.
                With none, the totals are this process's own.

        Returns:
            The exporter that renders the metrics page. Every call returns the same one.

        Raises:
            ConfigError: The folder cannot be used.
        """
        return self._metrics.prometheus(directory)

    def record(
        self,
        to: "str | PathLike[str] | lazy.Recorder",
        target: str = "*",
        *,
        sample: float | None = None,
        include: Iterable[str] = ("input", "output"),
        redact: Iterable[str] = (),
    ) -> "lazy.Recorder":
        """Append requests to a file, for ``replay``, until the recorder or the router is closed.

        Args:
            to: The file's path, or a ``Recorder``. The router closes a recorder that it made from a
                path, and only flushes one that it was given.
            target: What to record: an endpoint, ``"endpoint@version"``, or either with ``*`` for
                any text.
            sample: The share of requests to record, from 0 to 1. By default it is the recorder's,
                which for a path is all of them.
            include: What to keep of each request: any of ``input``, ``output``, ``params``,
                ``attributes``, ``key`` and ``reported``, or a field such as ``"input.amount"``.
            redact: Fields to replace with ``"[redacted]"``, such as ``"input.card"``. A request
                that lacks one is not recorded, unless the name ends in ``?``.

        Returns:
            The recorder. Close it, or use it in a ``with`` block, to stop.

        Raises:
            ConfigError: The file cannot be written or is not a recording, or a setting is not
                valid.
            NotFoundError: The target names an endpoint that does not exist.
        """
        return self._features.recording.get().record(to, target, sample, include, redact)

    # Inspection

    @explain_as(Dispatcher.infer)
    def resolve(
        self,
        endpoint: str,
        *,
        version: str | None = None,
        key: Key | None = None,
        attributes: Mapping[str, Any] | None = None,
        continues: str | None = None,
    ) -> Route:
        """Choose a version as ``infer`` would, without calling it.

        On a router that has a store or follows a registry, this starts the router, and so may block
        while models load.

        Returns:
            The version, and the reason for choosing it.

        Raises:
            NotFoundError: There is no such endpoint or version.
            InvalidInputError: The key or the attributes have the wrong type.
        """
        following = self._features.following.built
        if self._control.shared or (following is not None and following.follows(endpoint)):
            self._lifecycle.start()
        arm, _ = choose(self._plan(endpoint), version, key, attributes, continues, self._random)
        return arm.route

    def stats(self, endpoint: str, version: str | None = None) -> Stats:
        """Count the requests that this process has served, and give their latency.

        The figures go on when a version is replaced under the same name.

        Args:
            endpoint: The endpoint's name.
            version: One version. By default the figures cover all of the endpoint's.

        Returns:
            The figures since the process started.

        Raises:
            NotFoundError: There is no such endpoint or version.
        """
        return _listing.stats(self._table, endpoint, version)

    def endpoint(self, name: str) -> EndpointInfo:
        """Describe one endpoint.

        Args:
            name: The endpoint's name.

        Returns:
            A snapshot of its versions, weights, rules and readiness.

        Raises:
            NotFoundError: There is no such endpoint.
        """
        return _listing.describe(self._table, name)

    def endpoints(self) -> dict[str, EndpointInfo]:
        """Return a snapshot of every endpoint's versions, weights and readiness, by name."""
        return _listing.describe_all(self._table)

    def ready(self) -> bool:
        """Return whether the router has started, is not closed, and can answer on every endpoint.

        This never blocks, so it suits a readiness probe.
        """
        return _listing.ready(self._table)

    # Lifecycle

    def start(self) -> None:
        """Load the models in this process, and block until they are ready.

        The first request does this too. It waits for stable versions without limit, and for the
        others for ``load_timeout`` seconds; those serve once they have loaded. It also starts a
        closed router again, with the routing that it had, which a request never does.

        Raises:
            LoadError: A stable version failed to load.
        """
        self._lifecycle.reopen()
        self._lifecycle.start()

    async def astart(self) -> None:
        """Load the models as ``start`` does, without blocking the event loop.

        Raises:
            LoadError: A stable version failed to load.
        """
        if self._table.closed:
            await off_loop(self._lifecycle.reopen)
        await self._lifecycle.astart()

    def flush(self, timeout: float = 5.0) -> bool:
        """Block until stats, shadows, verdicts, the store and event sinks are up to date.

        Args:
            timeout: The most seconds to wait.

        Returns:
            ``True`` if that finished in time.
        """
        return self._lifecycle.flush(check_number("timeout", timeout, allow_zero=True))

    async def aflush(self, timeout: float = 5.0) -> bool:
        """Wait as ``flush`` does, without blocking the event loop.

        Args:
            timeout: The most seconds to wait.

        Returns:
            ``True`` if that finished in time.
        """
        return await off_loop(self.flush, timeout)

    def close(self, timeout: float = CLOSE_SECONDS) -> None:
        """Refuse new requests, wait for the accepted ones, close the models and flush.

        Args:
            timeout: The most seconds to block. A version that is still working by then closes when
                its work ends.
        """
        self._lifecycle.close(check_number("timeout", timeout, allow_zero=True))

    @explain_as(close)
    async def aclose(self, timeout: float = CLOSE_SECONDS) -> None:
        """Close as ``close`` does, without blocking the event loop.

        Cancelling this call does not stop the router from closing.
        """
        self._lifecycle.note_loop()
        await off_loop(self.close, timeout)

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object, /) -> None:
        self.close(close_timeout(error))

    async def __aenter__(self) -> Self:
        await self.astart()
        return self

    async def __aexit__(
        self, kind: object, error: BaseException | None, traceback: object, /
    ) -> None:
        await self.aclose(close_timeout(error))


async def start_if_open(router: Router, timeout: float | None = None) -> None:
    """``astart`` for a request or a probe, which must leave a closed router closed."""
    router._table.check_open()
    await router._lifecycle.astart(timeout)


def version_spec(router: Router, endpoint: str, version: str | None) -> VersionSpec | None:
    """The options of a version, or of stable. It takes no lock, so adapters ask on each request."""
    found = router._table.endpoints.get(endpoint)
    return None if found is None else found.versions.get(version or found.traffic.stable or "")


def has_stream_only_version(router: Router, endpoint: str) -> bool:
    """Whether a request to the endpoint could reach a backend that ``infer`` cannot call."""
    if (plan := router._table.plans.get(endpoint)) is None:
        return False
    arms = (*plan.pinned.values(), *plan.fallbacks.values(), *plan.drawn())
    return any(arm.pipeline.only_streams for arm in arms)


def may_be_batched(router: Router, endpoint: str) -> bool:
    """Whether a request that pins no version could reach a loaded one that batches."""
    if (plan := router._table.plans.get(endpoint)) is None:
        return False
    drawn = plan.drawn()
    fallbacks = [arm for each in drawn if (arm := plan.fallbacks.get(each.fallback or ""))]
    return any(arm.pipeline.batcher is not None for arm in drawn + fallbacks)


def http_telemetry(router: Router) -> tuple[Table, TracerSource, HttpServerMetrics]:
    """What an adapter needs in order to report its requests beside the router's."""
    return router._table, router._tracing.tracers, router._metrics.http
