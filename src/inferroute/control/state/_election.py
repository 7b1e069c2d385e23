"""Which declaration is in force: the newest that a live worker holds, or that is pinned."""

from collections.abc import Collection, Mapping

from attrs import evolve

from inferroute.control.state._handover import (
    after_deploy,
    as_declared,
    find,
    follow_versions,
    put_in_force,
    versions_of,
)
from inferroute.control.state._manifest import ManifestEntry
from inferroute.control.state._plans import elect_plan, register_plan, with_plan
from inferroute.control.state._record import Declaration, KnownVersion, Record
from inferroute.routing._traffic import Endpoint, Traffic

# Declarations that nobody holds are remembered, so that one that returns is not taken for new:
# the last few whole and in order, and those before them by their ids alone.
_REMEMBERED = 16
_REMEMBERED_IDS = 256


def register(record: Record, declaration: Declaration, *, new: bool = False) -> Record:
    """List a declaration: as the newest if it was never seen before, or if it counts as ``new``."""
    listed = find(record, declaration.id)
    # Naming the version that used to be the default changes what is declared, though not its id.
    named = bool(listed and listed.names_stable is False and declaration.names_stable)
    if listed is not None and not (new or named):
        updated = register_plan(listed, declaration, new=False)
        if listed.names_stable is None:
            updated = evolve(updated, names_stable=declaration.names_stable)
        if updated is listed:
            return record
        declarations = (updated if each is listed else each for each in record.declarations)
        return evolve(record, declarations=tuple(declarations))
    others = [each for each in record.declarations if each is not listed]
    if declaration.id in record.earlier:
        record = evolve(record, earlier=tuple(id for id in record.earlier if id != declaration.id))
        if not new:
            return evolve(record, declarations=(declaration, *others))
    if listed is not None:
        in_force = listed.id == record.declared
        declaration = evolve(
            register_plan(listed, declaration, new=True),
            pinned=listed.pinned or declaration.pinned,
            names_stable=listed.names_stable or declaration.names_stable,
            # To declare it again is to start from what it says.
            last=listed.last if in_force else listed.last and declaration.traffic,
        )
        if in_force and named and record.traffic.stable != declaration.traffic.stable:
            record = put_in_force(record, evolve(declaration, last=None))
            declaration = evolve(declaration, last=(find(record, listed.id) or listed).last)
    if declaration.pinned:
        others = [evolve(each, pinned=False) for each in others]
    return evolve(record, declarations=(*others, declaration))


def elect(record: Record, entries: Collection[ManifestEntry]) -> Record:
    """Put in force the newest declaration that is still held. If none is, nothing changes."""
    record = _with_known_versions(record, entries)
    if not any(each.plans for each in record.declarations):
        return _elect_declaration(record, entries)
    before = find(record, record.declared)
    declarations = tuple(elect_plan(each, entries) for each in record.declarations)
    record = _elect_declaration(evolve(record, declarations=declarations), entries)
    after = find(record, record.declared)
    if before and after and before.id == after.id and before.traffic != after.traffic:
        return evolve(record, traffic=with_plan(record.traffic, before, after))
    return record


def _elect_declaration(record: Record, entries: Collection[ManifestEntry]) -> Record:
    held = {entry.declaration for entry in entries} - {None}
    order = [each.id for each in record.declarations]
    standing = [each for each in record.declarations if each.pinned or each.id in held]
    if standing and (winner := standing[-1]).id != record.declared:
        older = record.declared in order[order.index(winner.id) :]
        # A worker reports a declaration just before it registers it, so an unlisted one is newer.
        if not older or held.issubset(order):
            # An operator's declaration has whatever any worker has.
            holders = [each for each in entries if winner.pinned or each.declaration == winner.id]
            record = put_in_force(record, winner, versions_of(record, holders), returning=older)
    record = follow_versions(record, entries)
    needed = {record.declared, *order[-_REMEMBERED:], *(each.id for each in standing)}
    if needed.issuperset(order):
        return record
    return evolve(
        record,
        declarations=tuple(each for each in record.declarations if each.id in needed),
        earlier=(*record.earlier, *(id for id in order if id not in needed))[-_REMEMBERED_IDS:],
    )


def is_overridden(record: Record, declaration: Declaration) -> bool:
    """Whether ``declaration`` is in force, and commands have changed what it says."""

    def effect(each: Record) -> object:
        return evolve(each, traffic=evolve(each.traffic, trial=each.traffic.active_trial)).state()

    if record.declared != declaration.id or (listed := find(record, declaration.id)) is None:
        return False
    record = register(record, declaration)
    record = evolve(record, traffic=with_plan(record.traffic, listed, declaration))
    return effect(as_declared(record, declaration)) != effect(record)


def with_previous(record: Record, declaration: Declaration, version: str | None) -> Record:
    """Have a rollback of ``declaration``'s stable version return to ``version``."""
    traffic = record.traffic
    stands = record.declared == declaration.id and traffic.stable == declaration.traffic.stable
    if not stands or version is None or version in (traffic.stable, *traffic.rejected):
        return record
    return evolve(record, traffic=after_deploy(traffic, declaration, version))


def stable_only(traffic: Traffic, endpoint: Endpoint, endpoints: Mapping[str, Endpoint]) -> Traffic:
    """What is safe to serve without knowing what has been rolled back."""

    def stable_for(arm: str) -> str:
        owner = endpoints.get(arm.rpartition("@")[0])
        return f"{owner.name}@{owner.traffic.stable}" if owner and owner.traffic.stable else arm

    # Treating the other versions as rejected keeps "latest" and fallbacks away from them.
    unproven = [arm for arm, _ in endpoint.references() if stable_for(arm) != arm]
    if traffic.stable in endpoint.versions:
        unproven += [version for version in endpoint.versions if version != traffic.stable]
    safe = Traffic(stable=traffic.stable, rejected=(*traffic.rejected, *unproven))
    if traffic.stable is not None:
        return evolve(safe, aliases=dict.fromkeys(traffic.aliases, traffic.stable))
    if not isinstance(traffic.split, Mapping):
        return traffic
    weights: dict[str, float] = {}  # The endpoint only forwards to others.
    for arm, weight in traffic.split.items():
        weights[stable_for(arm)] = weights.get(stable_for(arm), 0.0) + weight
    return evolve(safe, split=weights)


def _with_known_versions(record: Record, entries: Collection[ManifestEntry]) -> Record:
    models: dict[str, set[str]] = {}
    spaces: dict[str, str] = {}
    for entry in entries:
        for held in entry.versions:
            models.setdefault(held.name, set()).add(held.model)
            if held.space is not None:
                spaces[held.name] = max(held.space, spaces.get(held.name, ""))
    known = {
        name: KnownVersion(
            models=tuple(sorted(each)),
            space=spaces.get(name),
            unknown=record.known[name].unknown if name in record.known else {},
        )
        for name, each in models.items()
    }
    # With no worker left, the last names stay, so that an operator can still roll back.
    return record if not entries or known == record.known else evolve(record, known=known)
