"""What becomes of the traffic when another declaration comes into force. No I/O.

Three things outlast that change. The record lists the versions that were promoted, and a
declaration that names no stable version takes the newest of those that it has. It lists the
rollouts that are paused or have a verdict, for any declaration with the same candidate. And each
declaration keeps the traffic that it last had, and goes on from there if its workers come back.
"""

from collections.abc import Callable, Collection

from attrs import evolve

from inferroute._runtime._process import log
from inferroute._values._names import natural_key
from inferroute.control.state import _rollout_rules as rules
from inferroute.control.state._manifest import ManifestEntry
from inferroute.control.state._plans import with_plan
from inferroute.control.state._record import Declaration, Record
from inferroute.routing._changes import reject
from inferroute.routing._traffic import BY_RULE, FOLLOW, PAUSED, PROMOTED, RUNNING, Traffic

Has = Callable[[str | None], bool]

_PROMOTIONS = 16
_ROLLOUTS = 4


def find(record: Record, id: str | None) -> Declaration | None:
    return next((each for each in record.declarations if each.id == id), None)


def versions_of(record: Record, entries: Collection[ManifestEntry]) -> Has:
    """Whether those workers, or the store, have a version. A registry may have any."""
    if record.follow is not None or any(entry.following for entry in entries):
        return lambda version: version is not None
    names = {*record.stored, *(held.name for entry in entries for held in entry.versions)}
    return names.__contains__


def remember(record: Record) -> Record:
    """Note what commands have made of the declaration in force.

    Each command does this, since the next declaration may be put in force by release 0.1.
    """
    if (declaration := find(record, record.declared)) is None:
        return record
    stable, trial = record.traffic.stable, record.traffic.trial
    if stable != (declaration.last or declaration.traffic).stable:
        record = evolve(_promoting(record, stable), absent=None)
    if trial is not None:
        others = [each for each in record.rollouts if each.candidate != trial.candidate]
        superseded = trial.state == PROMOTED and trial.candidate != stable
        kept = others if trial.state == RUNNING or superseded else [*others, trial]
        record = evolve(record, rollouts=tuple(kept[-_ROLLOUTS:]))
    return _with_last(record)


def _promoting(record: Record, version: str | None) -> Record:
    if version is None:
        return record
    others = (each for each in record.promoted if each != version)
    promoted = (*others, version)[-_PROMOTIONS:]
    return _without_promotions(evolve(record, promoted=promoted), but=version)


def _without_promotions(record: Record, but: str | None) -> Record:
    kept = (each for each in record.rollouts if each.state != PROMOTED or each.candidate == but)
    return evolve(record, rollouts=tuple(kept))


def _with_last(record: Record) -> Record:
    trial = record.traffic.trial and rules.outline(record.traffic.trial)
    last = evolve(record.traffic, trial=trial, rejected=(), extras={})
    declarations = (
        evolve(each, last=last) if each.id == record.declared else each
        for each in record.declarations
    )
    return evolve(record, declarations=tuple(declarations))


def put_in_force(
    record: Record, declaration: Declaration, has: Has | None = None, *, returning: bool = False
) -> Record:
    """End the outgoing declaration's commands, but keep their rejections.

    ``has`` tells the versions of ``declaration``. ``returning`` marks a reverted deploy.
    """
    record, has = remember(record), has or set(record.versions()).__contains__
    if not returning:
        record = _supersede(record, declaration, has)
    current, declared, last = record.traffic, declaration.traffic, declaration.last
    rejected = reject(current, declared.rejected).rejected
    traffic = evolve(
        last or declared, rejected=rejected, extras={**current.extras, **declared.extras}
    )
    stable = _best_stable(record, declaration, has, rejected, traffic.stable)
    traffic = _with_rollout(record, declaration, evolve(traffic, stable=stable), has)
    # Followed versions are found only after the start, so they may not be known yet.
    available = current.stable in record.versions() or FOLLOW in current.extras
    outgoing = find(record, record.declared)
    resumed = stable is not None and outgoing is not None and outgoing.traffic.stable is not None
    no_choice = declared.stable is None and available and not resumed
    if no_choice or (traffic.stable in rejected and current.stable is not None):
        traffic = evolve(traffic, stable=current.stable, previous=current.previous)
        if returning and not no_choice and _can_undo_deploy(record):
            traffic = evolve(traffic, stable=current.previous, previous=None)
    elif traffic.stable == current.stable:
        traffic = evolve(traffic, previous=current.previous or traffic.previous)
    elif current.stable is not None and not returning:
        # If it has been in force before, a rollback goes where it would have gone then.
        again = last is not None and traffic.stable == last.stable and last.previous is not None
        earlier = traffic.previous if again else None
        traffic = after_deploy(traffic, declaration, current.stable, earlier)
    if traffic.previous in (traffic.stable, *rejected):
        traffic = evolve(traffic, previous=None)
    record = evolve(record, traffic=_rebase(traffic), declared=declaration.id, absent=None)
    record = evolve(record, removed=(), gone=False)
    listed = find(record, declaration.id)
    as_declared = traffic.stable == declared.stable and not (listed and listed.last)
    return record if as_declared else _with_last(record)


def after_deploy(
    traffic: Traffic, declaration: Declaration, replaced: str, earlier: str | None = None
) -> Traffic:
    """A deploy that changes stable is a promotion, which a rollback can undo. But one that goes
    back is itself a rollback, and a command that repeats it must not go forward again."""
    if _is_older(traffic.stable, replaced):
        return evolve(traffic, previous=declaration.traffic.previous)
    return evolve(traffic, previous=earlier or replaced)


def as_declared(record: Record, declaration: Declaration) -> Record:
    """Put a declaration in force with no regard for earlier promotions."""
    record = evolve(remember(record), promoted=(), rollouts=())
    return put_in_force(record, evolve(declaration, last=None))


def _supersede(record: Record, declaration: Declaration, has: Has) -> Record:
    """End the promotions that a newer declaration ends."""
    declared, outgoing = declaration.traffic, find(record, record.declared)
    if declaration.names_stable is not False:
        # The list of versions stays, for the case that this deploy is reverted.
        trial = (declaration.last or declared).trial
        return _without_promotions(record, but=trial.candidate if trial else declared.stable)
    if declaration.last is not None:
        return record
    # A version that the deploy before this one named counts as promoted, unless that was reverted.
    before = [each.id for each in record.declarations if each.id != declaration.id][-1:]
    if outgoing is not None and [outgoing.id] == before and outgoing.names_stable:
        record = _promoting(record, record.traffic.stable)
    return evolve(record, promoted=tuple(filter(has, record.promoted)))


def _best_stable(
    record: Record, declaration: Declaration, has: Has, rejected: Collection[str], last: str | None
) -> str | None:
    declared, wanted = declaration.traffic.stable, [last]
    if declaration.names_stable is False and declared is not None:
        wanted += record.promoted
    return next((each for each in reversed(wanted) if has(each) and each not in rejected), declared)


def _with_rollout(record: Record, declaration: Declaration, traffic: Traffic, has: Has) -> Traffic:
    """Have the rollout that ``traffic`` asks for go on from where that candidate's last stood."""
    current, wanted = record.traffic, traffic.trial
    if wanted is None and traffic.split is None and (trial := current.trial) is not None:
        # A follow rule would start this rollout again, without its pause.
        wanted = trial if trial.state == PAUSED and trial.extras.get(BY_RULE) else None
    declared = declaration.traffic.trial
    if wanted is None or not (has(wanted.candidate) or wanted is declared):
        return evolve(traffic, trial=None)
    candidate = wanted.candidate
    kept = {each.candidate: each for each in (*record.rollouts, current.trial) if each}
    earlier = kept.get(candidate)
    if earlier is not None and earlier is not current.trial:
        rejected = candidate in traffic.rejected
        if earlier.state == PROMOTED and not rejected:
            previous = traffic.previous if traffic.stable == candidate else traffic.stable
            current = evolve(current, stable=candidate, previous=previous)
        elif earlier.state != PAUSED and not rejected:
            earlier = None
    if earlier is not None and wanted is not declared:
        wanted = rules.afresh(wanted)
    traffic = evolve(traffic, trial=wanted)
    if declaration.last is not None:
        traffic = with_plan(traffic, declaration, declaration)
    return rules.rejoin(_rebase(traffic), evolve(current, trial=earlier))


def _can_undo_deploy(record: Record) -> bool:
    """Whether the declaration in force chose stable, and what it replaced is still there."""
    current = record.traffic
    chosen = {each.traffic.stable for each in record.declarations if each.id == record.declared}
    usable = set(record.versions()).difference(current.rejected)
    return current.stable in chosen and current.previous in usable


def follow_versions(record: Record, entries: Collection[ManifestEntry]) -> Record:
    """Set a promoted version aside while no worker has it, as after a deploy that only drops it."""
    traffic, declaration = record.traffic, find(record, record.declared)
    if declaration is None or record.gone or not entries:
        return record
    if record.absent is None and traffic.stable == declaration.traffic.stable:
        return record
    has, noted = versions_of(record, entries), remember(record)
    absent = noted.absent or traffic.stable
    if has(absent) and absent not in traffic.rejected:
        stable = absent
    elif has(traffic.stable):
        return record
    else:
        stable = _best_stable(noted, declaration, has, traffic.rejected, None)
    if stable == traffic.stable or not has(stable) or stable in traffic.rejected:
        return record
    previous = traffic.stable if has(traffic.stable) else None
    traffic = _rebase(evolve(traffic, stable=stable, previous=previous))
    return _with_last(evolve(noted, traffic=traffic, absent=None if stable == absent else absent))


def warn_of_demotion(name: str, before: Record, after: Record) -> None:
    old, new = before.traffic.stable, after.traffic.stable
    if (
        old is not None
        and new is not None
        and (before.declared != after.declared or after.promoted[-1:] != (new,))
        and old in before.promoted
        and old not in after.traffic.rejected
        and natural_key(new) < natural_key(old)
    ):
        log.warning(
            "version %r of endpoint %r was promoted, but the declaration now in force lacks it or "
            "names another, so %r is stable",
            *(old, name, new),
        )


def _is_older(version: str | None, than: str | None) -> bool:
    """Only numbers tell that. "blue" is no older than "green"."""
    first, second = (natural_key(name or "")[0] for name in (version, than))
    return min(len(first), len(second)) > 1 and first[0] == second[0] and first < second


def _rebase(traffic: Traffic) -> Traffic:
    return traffic if traffic.trial is None else rules.rebase(traffic)
