"""Follows a line from save to save, and answers two questions of each: what must stay, and may it be resumed from?

Any sign opens a trouble, which keeps the save before it. Only a sure sign makes a save suspect, and a suspect is
cleared when training goes on from it soundly.
"""

import operator
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

from ckptsync.model import losses, signs
from ckptsync.model.comparison import Comparison, Summarised
from ckptsync.model.entry import Entry
from ckptsync.model.signs.files import FILES
from ckptsync.model.signs.loss import has_a_usual_loss
from ckptsync.model.signs.weights import MOVING
from ckptsync.model.summary import Summary
from ckptsync.model.trouble import Level, Sign, Trouble, at_most_two, carried_on
from ckptsync.model.verdict import Health

Setting = Literal["hold", "warn", "off"]
COMPARISON = "comparison"
LOOKED_BACK = 30
_order = operator.attrgetter("order")


class Assessment(NamedTuple):
    """What became of one checkpoint's comparison."""

    health: Health
    summary: Summary
    """With the history that the next checkpoint is judged by, if this one is good."""
    signs: Sequence[Sign] = ()


def follow(
    good: Summarised | None,
    later: Iterable[Summarised],
    setting: Setting = "hold",
    *,
    known: Sequence[Entry] = (),
    suspect: Summarised | None = None,
) -> Iterator[Assessment]:
    """Assesses each of `later` in turn, beginning from the last good checkpoint and the latest suspect since.

    `known` has the line's other saves, with or without summaries, for their steps, files and losses.
    """
    seen = sorted(known, key=_order)
    for point in filter(None, (good, suspect)):
        _note(seen, point.entry)
    for point in later:
        entry, summary = point
        assessment = Assessment(Health(outcome="not compared"), summary)
        if good:
            assessment = _assess(_comparison(good, point, seen), suspect, setting)
        yield assessment
        health, summary, _ = assessment
        if entry.is_alias:
            continue
        if suspect and health.clears(suspect.entry):
            _note(seen, suspect.entry.replace(status="intact"))
        is_held = setting == "hold" and health.outcome == "ruined"
        _note(seen, entry := entry.replace(status="suspect" if is_held else "intact", troubles=health.troubles))
        if is_held:
            suspect = Summarised(entry, summary)
        elif summary.rows or not (good and good.summary.rows):
            good, suspect = Summarised(entry, summary), None


def without_a_comparison(found: Assessment, entry: Entry, unread: Entry) -> Assessment:
    """Adds to what was found that the last good checkpoint could not be read, and so must stay."""
    sign, health = Sign(f"it could not be compared with {unread.name}", Level.DOUBT, COMPARISON), found.health
    troubles = at_most_two([*unread.troubles, *health.troubles, *carried_on((), [sign], {}, entry, unread)])
    outcome = "ruined" if health.outcome == "ruined" else "unusual"
    health = health.replace(outcome=outcome, reason=health.reason or sign.words, troubles=troubles)
    return Assessment(health, found.summary, [*found.signs, sign])


def with_a_nodes(health: Health, of_a_node: Health) -> Health:
    """A node's own backlog may lie between the store's last good checkpoint and this one."""
    is_further = health.outcome != "ruined" or (of_a_node.last_good or ()) > (health.last_good or ())
    if of_a_node.outcome == "ruined" and is_further:
        earlier = [trouble for trouble in health.troubles if not trouble.is_fresh]
        return of_a_node.replace(troubles=at_most_two([*earlier, *of_a_node.troubles]))
    return health.replace(troubles=at_most_two([*health.troubles, *of_a_node.troubles]))


def _note(seen: list[Entry], entry: Entry) -> None:
    """Puts it in its place, instead of what was known of it before."""
    seen[bisect_left(seen, entry.order, key=_order) : bisect_right(seen, entry.order, key=_order)] = [entry]


def _comparison(good: Summarised, new: Summarised, seen: Sequence[Entry]) -> Comparison:
    entry, at = new.entry, bisect_left(seen, new.entry.order, key=_order)
    lately = seen[max(0, at - LOOKED_BACK) : at]
    before = next((e for e in reversed(lately) if e.suspect and e.order > good.entry.order), good.entry)
    steps = None if before.step is None or entry.step is None else abs(entry.step - before.step)
    earlier: list[Entry] = []
    for other in reversed(lately):
        # What a rollback has gone back past did not lead up to it.
        if not (other.bad or other.suspect) and other.order.step <= (earlier[-1] if earlier else entry).order.step:
            earlier.append(other)
    return Comparison(good, new, steps, before.suspect or entry.last_good is not None, earlier[::-1])


def _assess(c: Comparison, suspect: Summarised | None, setting: Setting) -> Assessment:
    good, entry = c.good.entry, c.new.entry
    inherited = [t for t in good.troubles if good.line == entry.line and (setting != "off" or COMPARISON in t.awaits)]
    figures = signs.figures(c) if inherited else {}
    found = [sign for sign in _signs(c, setting) if not any(t.is_undone_by(sign, figures) for t in inherited)]
    troubles = carried_on(inherited, found, figures, entry, good)
    level, summary = found[0].level if found else None, c.next_summary()
    if suspect and good.order < suspect.entry.order < entry.order:
        troubles = tuple(_dated_back(trouble, suspect.entry) for trouble in troubles)
        if level is Level.SUSPECT and (onward := _onward(c, found, suspect)):
            level, summary = Level.DOUBT, onward.next_summary()
            troubles = (*troubles[:-1], troubles[-1].replace(cleared=(*troubles[-1].cleared[-3:], suspect.entry.order)))
    health = Health(outcome="follows" if setting != "off" and c.is_same_model else "not compared")
    if level and level > Level.HINT:
        health = Health(outcome="unusual" if level is Level.DOUBT else "ruined", reason=found[0].words)
    return Assessment(health.replace(compared_with=good.name, last_good=good.order, troubles=troubles), summary, found)


def _signs(c: Comparison, setting: Setting) -> list[Sign]:
    if c.new.entry.is_trusted:
        return []
    found = signs.signs(c) if setting != "off" else []
    if c.is_same_model or not (c.new.summary.rows and c.good.summary.rows):
        return found
    if c.good.entry.line != c.new.entry.line:
        return []
    # Another model under the same names must not cost the first its last checkpoint.
    as_a_piece = [sign for sign in found if sign.figure == FILES]
    return [*as_a_piece, Sign(f"it is another model than {c.name}", Level.DOUBT, COMPARISON)]


def _dated_back(trouble: Trouble, suspect: Entry) -> Trouble:
    """Each suspect is compared with the same good one, and the trouble began with the first."""
    first = next((other for other in suspect.troubles if other.before == trouble.before and not other.is_quiet), None)
    return trouble.replace(name=first.name, step=first.step, reason=first.reason) if first else trouble


def _onward(c: Comparison, found: Sequence[Sign], suspect: Summarised) -> Comparison | None:
    """The new save beside the suspect before it, if that shows training to have gone on from the suspect soundly."""
    onward = Comparison(suspect, c.new, c.steps, earlier=[suspect.entry])
    before, after = suspect.entry, c.new.entry
    is_later = onward.is_next_save and onward.goes_on and (after.step is None or after.step != before.step)
    has_moved = not c.new.summary.rows or (onward.is_same_model and not onward.is_frozen)
    if not (is_later and has_moved):
        return None
    if any(s.level > Level.DOUBT or (s.level, s.figure) == (Level.DOUBT, MOVING) for s in signs.signs(onward)):
        return None
    # Two saves in a row with the same files are no pieces, whatever their loss.
    if all(sign.figure == FILES for sign in found if sign.level > Level.DOUBT):
        return onward
    # A log that lags gives both the same loss, which is from before the change.
    is_news = after.probe or any(
        after.metrics[name] != before.metrics.get(name) for name in losses.names_of(after.metrics)
    )
    return onward if is_news and has_a_usual_loss(c) else None
