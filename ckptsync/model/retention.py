"""Which checkpoints to keep, and why. Nothing here touches storage, and a rule can only protect.

A newer checkpoint counts against an older one only if it continues its line, was checked as thoroughly, shows no sign
of trouble, and can be restored. The last is known from the ledger too, where a damaged checkpoint is pending again.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from ckptsync.model import lines
from ckptsync.model.entry import Entry, Rules, Unsent
from ckptsync.model.manifest import Save
from ckptsync.model.trouble import Trouble
from ckptsync.model.verdict import PROBE_LOSS

FALLBACK = "fallback"
LASTING = frozenset({"milestone", "marked keep", "all are kept"})
"""The reasons for which any number of checkpoints may be kept."""


@dataclass(frozen=True)
class Decision:
    """Whether one checkpoint stays, and why."""

    entry: Entry
    keep: bool
    reasons: tuple[str, ...]
    slim: bool = False
    """It stays, but its optimizer state goes."""

    @property
    def changes_nothing(self) -> bool:
        return self.keep and not self.slim


@dataclass(frozen=True)
class _Rule:
    """Protects the first `count` checkpoints of each `kind`, by `rank` and then from the newest."""

    reason: str
    count: float = 1
    applies: Callable[[Entry], bool] = lambda _: True
    rank: Callable[[Entry], float] = lambda _: 0
    kind: Callable[[Entry], Hashable] = lambda _: None
    most_suspects: int | None = None
    """How many may stay beside the good ones, of those that it would protect if they were good."""

    def protects(self, entries: Sequence[Entry]) -> Iterator[Entry]:
        taken: Counter[Hashable] = Counter()
        for entry in sorted(filter(self.applies, entries), key=self.rank):
            if taken[self.kind(entry)] < self.count:
                # A pending checkpoint holds a place without taking it from anyone: it may yet be rejected.
                taken[self.kind(entry)] += entry.status != "pending"
                yield entry


def _rules(rules: Rules, *, has_ended: bool = False) -> Iterator[_Rule]:
    if _keeps_all(rules):
        yield _Rule("all are kept", float("inf"))
    elif isinstance(rules.keep, int) and not has_ended:
        yield _Rule(f"last {rules.keep}", rules.keep, most_suspects=1)
    yield _Rule("milestone", applies=lambda e: is_milestone(e, rules), kind=lambda e: e.step)
    if rules.keep_best:
        yield _Rule(
            f"best {rules.keep_best} by {rules.metric}",
            rules.keep_best,
            applies=lambda e: badness(e, rules) is not None,
            rank=lambda e: badness(e, rules) or 0,
            kind=lambda e: _measured_on(e, rules),
        )
    if rules.keep_best and rules.metric == PROBE_LOSS:
        yield _Rule("not measured yet", float("inf"), applies=lambda e: not (e.checked_at or PROBE_LOSS in e.metrics))


def _always(entries: Sequence[Entry]) -> Iterator[_Rule]:
    """What is kept whatever the run's rules say."""
    run_has_optimizer = any(entry.has_optimizer for entry in entries)
    yield _Rule("newest good")
    yield _Rule("newest verified", applies=lambda e: e.status == "verified")
    yield _Rule("newest scanned", applies=lambda e: _may_be_scanned(e) and e.scanned != "some")
    yield _Rule("newest partly scanned", applies=_may_be_scanned)
    yield _Rule("highest step", applies=lambda e: e.step is not None, rank=lambda e: -(e.step or 0))
    yield _Rule("newest to resume from", applies=lambda e: _may_be_resumable(e, run_has_optimizer))


def plan(entries: Iterable[Entry], rules: Rules) -> list[Decision]:
    """A decision for each checkpoint, newest first."""
    by_line = lines.by_line(entries)
    entries, ended = [entry for line in by_line.values() for entry in line], lines.ended(by_line)
    replaced, groups = _replaced(entries), defaultdict(list)
    for entry in entries:
        groups[lines.group_of(entry, rules)].append(entry)
    reasons: dict[str, list[str]] = defaultdict(list)
    for name, group in groups.items():
        for entry, reason in _reasons(group, rules, replaced, has_ended=name in ended):
            reasons[entry.folder].append(reason)
    for entry, reason in _other_names([e for e in entries if not e.bad and e.folder not in replaced], reasons):
        reasons[entry.folder] = reasons[entry.folder] or [reason]
    slim = {e.folder for group in groups.values() for e in _to_slim([e for e in group if reasons[e.folder]], rules)}
    return [
        Decision(e, bool(why := reasons[e.folder]), tuple(why or [_why_not(e, replaced, ended)]), e.folder in slim)
        for e in entries
    ]


def _to_slim(kept: Sequence[Entry], rules: Rules) -> Iterator[Entry]:
    """Of those that stay in one line. Optimizer state goes on the same evidence as a whole checkpoint would."""
    resumable = [entry for entry in kept if entry.good and entry.resumable and not entry.is_alias]
    if not rules.keep_optimizer or len(resumable) < rules.keep_optimizer:
        return
    newest = resumable[: rules.keep_optimizer]
    holders = {entry.folder for rule in _always(resumable) for entry in rule.protects(resumable)}
    for line in lines.by_line(kept).values():
        for fallback, _ in fallbacks(line):
            # A job goes back to the last one that it can resume from.
            earlier = (entry for entry in resumable if entry.line == fallback.line and entry.order <= fallback.order)
            holders.update(entry.folder for entry in (fallback, *itertools.islice(earlier, 1)))
    for entry in kept[kept.index(newest[-1]) + 1 :]:
        can_be_slimmed = entry.optimizer_bytes or (
            isinstance(entry, Unsent) and entry.has_optimizer and entry.files > 1
        )
        if can_be_slimmed and entry.good and not entry.mark and entry.folder not in holders:
            yield entry


def leaves_all_as_it_is(entries: Sequence[Entry], rules: Rules) -> bool:
    if rules.keep_optimizer and any(entry.optimizer_bytes for entry in entries):
        return all(decision.changes_nothing for decision in plan(entries, rules))
    return len(kept(entries, rules)) == len(entries)


def _replaced(entries: Sequence[Entry]) -> dict[str, str]:
    """By folder, those that are the same save as a good checkpoint which has more to it."""
    replaced = {e.replaces: "replaced by a copy with more files" for e in entries if e.good and e.replaces}
    # Two writers may list one save at once. Only the folder decides, so that they cannot remove each other's.
    firsts: dict[tuple[object, ...], Entry] = {}
    for entry in sorted((e for e in entries if e.digest), key=lambda e: e.folder):
        first = firsts.setdefault((entry.line, entry.order.generation, entry.name, entry.step, entry.digest), entry)
        if first is not entry and first.good and first.status in (entry.status, "verified"):
            replaced[entry.folder] = f"the same save as {first.folder}"
    named = sorted((e for e in entries if e.also_named and e.good and e.weights_id), key=lambda e: len(e.also_named))
    twins = {(name, e.weights_id, e.sources): e for e in named for name in e.also_named}
    for entry in entries if twins else ():
        twin = twins.get((entry.name, entry.weights_id or "", entry.sources))
        if twin and set(entry.also_named) < set(twin.also_named) and twin.resumable >= entry.resumable:
            replaced[entry.folder] = f"the same save as {twin.name}"
    return replaced


def _reasons(
    entries: Sequence[Entry], rules: Rules, replaced: Collection[str], *, has_ended: bool
) -> Iterator[tuple[Entry, str]]:
    """For one line, newest first."""
    counted = [entry for entry in entries if not (entry.bad or entry.is_alias or entry.folder in replaced)]
    kept = set()
    for rule in _rules(rules, has_ended=has_ended):
        for entry in _protected(rule, counted):
            kept.add(entry.folder)
            yield entry, _reason(rule, entry, "if found good")
    # What has grown may not have been checked as thoroughly as it was before.
    grown = {entry.replaces for entry in entries}
    candidates = [e for e in entries if not (e.bad or e.is_alias) and (e.folder in grown or e.folder not in replaced)]
    for rule in _always(entries):
        for entry in _protected(rule, candidates):
            if entry.folder not in kept:
                kept.add(entry.folder)
                yield entry, _reason(rule, entry, "if good")
    for line in lines.by_line(entries).values():
        for entry, trouble in fallbacks(line):
            if not (trouble.is_quiet and entry.folder in kept):
                yield entry, f"{FALLBACK}, from before {trouble.name}: {trouble.reason}"
    yield from _evidence(entries, rules)


def troubles_of(line: Sequence[Entry]) -> tuple[Trouble, ...]:
    """The open troubles of a line, whose listed checkpoints are given newest first."""
    compared = (e for e in line if not e.is_alias and not e.bad and (e.is_trusted or e.suspect) and e.checked_at)
    return next((entry.troubles for entry in compared), ())


def fallbacks(line: Sequence[Entry]) -> Iterator[tuple[Entry, Trouble]]:
    """For each open trouble, the last good checkpoint before it, and any later one that may yet be found good."""
    for trouble in troubles_of(line):
        # A checkpoint that has grown, or was joined from parts, has another time than the one that was compared.
        is_there = any(e.order == trouble.before for e in line) and not any(e.replaces for e in line)
        before = (e for e in line if (e.order <= trouble.before if is_there else e.order[:2] <= trouble.before[:2]))
        candidates = [entry for entry in before if not (entry.bad or entry.suspect or entry.is_alias)]
        yield from ((entry, trouble) for entry in _Rule(FALLBACK).protects(candidates))


def _other_names(entries: Sequence[Entry], kept: Mapping[str, Sequence[str]]) -> Iterator[tuple[Entry, str]]:
    """A save stays or goes under all its names, but the last good `best.pt` or final model always stays."""
    twins = {(e.line, e.step): e for e in entries if kept.get(e.folder) and not e.is_alias}
    taken: set[tuple[str, object]] = set()
    for entry in sorted(entries, key=lambda entry: entry.saved_at, reverse=True):
        if entry.is_alias and (twin := twins.get((entry.line, entry.step))):
            yield entry, f"the same save as {twin.name}"
        for name in (*entry.also_named, *[entry.series] * entry.is_alias):
            if taken.isdisjoint([(name, entry.line), (name, entry.sources)]):
                yield entry, f"newest {'final model' if name == '.' else name}"
            taken.update([(name, entry.line)] * entry.good)
        # The name may since have got a line of its own.
        taken.update([(entry.series, entry.sources)] * (entry.good and not entry.is_alias))


def _protected(rule: _Rule, entries: Sequence[Entry]) -> Iterable[Entry]:
    """A suspect takes no good one's place. It may be the real thing, so it stays too if the rule would keep it."""
    others = [entry for entry in entries if not entry.suspect]
    suspects = [entry for entry in rule.protects(entries) if entry.suspect] if len(others) < len(entries) else []
    return [*suspects[: rule.most_suspects], *rule.protects(others)]


def _reason(rule: _Rule, entry: Entry, condition: str) -> str:
    return rule.reason if entry.good else f"{rule.reason}, {'if accepted' if entry.suspect else condition}"


def kept(entries: Iterable[Entry], rules: Rules) -> set[str]:
    """The folders of those that stay."""
    entries = list(entries)
    if keeps_each(entries, rules):
        return {entry.folder for entry in entries}
    return {decision.entry.folder for decision in plan(entries, rules) if decision.keep}


def keeps_each(entries: Iterable[Entry], rules: Rules) -> bool:
    """Whether all stay whatever their checks find, which a long run need not work out one by one."""
    return _keeps_all(rules) and not any(entry.replaces or entry.also_named for entry in entries)


def stays_for_good(entry: Entry, rules: Rules) -> bool:
    """Whether no number of later saves would remove it."""
    return _keeps_all(rules) or entry.mark == "keep" or is_milestone(entry, rules)


def _keeps_all(rules: Rules) -> bool:
    return rules.keep == "all" or not (rules.keep or rules.keep_every or rules.keep_best or rules.keep_steps)


def presumed_good(entries: Iterable[Entry]) -> list[Entry]:
    """Returns them as they would be if the checks that are not finished found nothing wrong."""
    entries = list(entries)
    run_has_optimizer = any(entry.has_optimizer for entry in entries)
    return [
        e.replace(status="intact", resumable=_may_be_resumable(e, run_has_optimizer)) if e.status == "pending" else e
        for e in entries
    ]


def _may_be_scanned(entry: Entry) -> bool:
    return entry.was_scanned or (entry.scanned is None and not entry.checked_at)


def _may_be_resumable(entry: Entry, run_has_optimizer: bool) -> bool:
    awaits_its_first_scan = entry.status == "pending" and not (entry.checked_at or isinstance(entry, Unsent))
    return entry.resumable or (awaits_its_first_scan and looks_resumable(entry, run_has_optimizer))


def looks_resumable(save: Save, run_has_optimizer: bool) -> bool:
    """Only a scan shows whether a lone file holds an optimizer, so it is taken to be like the others of its run."""
    return save.has_optimizer or (run_has_optimizer and save.files == 1)


def _evidence(entries: Sequence[Entry], rules: Rules) -> Iterator[tuple[Entry, str]]:
    """What is kept whatever the checks said, since a check can be wrong."""
    everything = _keeps_all(rules)
    newest_judged = next((entry for entry in entries if entry.good or entry.status == "rejected"), None)
    steps_seen = set()
    for entry in entries:
        if entry.mark == "keep":
            yield entry, "marked keep"
        elif (entry.bad or entry.is_alias) and everything:
            yield entry, "all are kept"
        elif entry.mark == "bad":
            # Condemning the only checkpoints that there are must not leave the run with nothing.
            if not any(other.good for other in entries):
                yield entry, "marked bad, but nothing is good"
        elif entry.bad and is_milestone(entry, rules) and entry.step not in steps_seen:
            steps_seen.add(entry.step)
            yield entry, "rejected milestone"
        elif entry.bad and entry is newest_judged:
            yield entry, "newest rejected"


def _why_not(entry: Entry, replaced: Mapping[str, str], ended: Collection[str]) -> str:
    if entry.bad:
        return "marked bad" if entry.mark == "bad" else "rejected"
    return replaced.get(entry.folder) or ("its line has ended" if entry.line in ended else "no rule keeps it")


def is_milestone(save: Save, rules: Rules) -> bool:
    if save.step is None:
        return False
    return save.step in (rules.keep_steps or ()) or bool(rules.keep_every and save.step % rules.keep_every == 0)


def badness(save: Save, rules: Rules) -> float | None:
    """The run's metric, turned so that lower is better. `None` if it is missing or not finite."""
    value = save.metrics.get(rules.metric or "")
    return -value if value is not None and rules.mode == "max" else value


def _measured_on(save: Save, rules: Rules) -> str | None:
    """Values of `probe_loss` can be compared only if they are for the same tokens."""
    return save.probe.tokens_hash if rules.metric == PROBE_LOSS and isinstance(save, Entry) and save.probe else None


def ranked(entries: Iterable[Entry], rules: Rules) -> list[Entry]:
    """Those whose metric can be compared with the newest's, best first."""
    scored = [entry for entry in lines.newest_first(entries) if badness(entry, rules) is not None]
    alike = (entry for entry in scored if _measured_on(entry, rules) == _measured_on(scored[0], rules))
    return sorted(alike, key=lambda entry: badness(entry, rules) or 0)


def diverged(save: Save, others: Iterable[Entry], rules: Rules) -> str | None:
    """Why the guard rejects this checkpoint, if it does."""
    if not rules.guard or not rules.metric or rules.metric not in save.metrics:
        return None
    value = save.metrics[rules.metric]
    if value is None:
        return f"its {rules.metric} is not a finite number"
    # Only earlier steps count: an early checkpoint is not ruined because training went on to improve.
    before = (e for e in others if e.good and e.order < save.order and e.order.step <= save.order.step)
    alike = (e for e in before if _measured_on(e, rules) == _measured_on(save, rules))
    earlier = ranked((e for e in alike if e.line == save.line), rules)
    if not earlier:
        return None
    reference = earlier[0].metrics[rules.metric] or 0
    allowed = abs(reference) * (1 - 1 / rules.guard if rules.mode == "max" else rules.guard - 1)
    if (reference - value if rules.mode == "max" else value - reference) <= allowed:
        return None
    return f"its {rules.metric} of {value:g} is over {rules.guard:g} times worse than {earlier[0].name}'s {reference:g}"
