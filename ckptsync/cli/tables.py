"""Results as a person reads them."""

import itertools
import json
import time
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from datetime import datetime
from functools import singledispatch

from ckptsync.cli import columns, output
from ckptsync.model.verdict import PROBE_LOSS
from ckptsync.report import troubles
from ckptsync.results import (
    Adopted,
    Audited,
    Checked,
    Checkpoint,
    Copied,
    Deleted,
    Difference,
    Exported,
    PackEstimate,
    Planned,
    Pruned,
    Pulled,
    Pushed,
    Resumed,
    TensorChange,
    Trouble,
    Verified,
    Winnowed,
)
from ckptsync.source import describing
from ckptsync.util import text

_MOST_TENSORS = 10


def say(line: str) -> None:
    print(columns.labelled("", line))


def _notes(notes: Sequence[str]) -> None:
    for note in notes:
        say(f"Note: {note}.")


def _ago(moment: str | None) -> str:
    return text.duration(time.time() - datetime.fromisoformat(moment).timestamp()) if moment else "never"


@singledispatch
def show(result: object) -> None:
    raise TypeError(result)


@show.register(list)
def _checkpoints(checkpoints: Sequence[Checkpoint]) -> None:
    """A table for each line."""
    by_line = defaultdict(list)
    for checkpoint in checkpoints:
        by_line[checkpoint.group].append(checkpoint)
    repeated = {name for name, count in Counter(checkpoint.name for checkpoint in checkpoints).items() if count > 1}
    for number, (line, members) in enumerate(by_line.items()):
        if len(by_line) > 1:
            print("\n" * bool(number) + text.printable(f"Line {line}"))
        _table(members, repeated)
        _troubles(max((checkpoint.troubles for checkpoint in members), key=len))


def _troubles(found: Sequence[Trouble]) -> None:
    for trouble in found:
        say(f"In trouble {troubles.in_words(trouble)}.")
        if trouble.remedy:
            say(f"{trouble.remedy[0].upper()}{trouble.remedy[1:]}.")


def _table(checkpoints: Sequence[Checkpoint], repeated: Collection[str]) -> None:
    """A checkpoint whose name is `repeated` is shown by its folder."""
    # The run's own metric is stored first, and after it those whose names are like one.
    firsts = Counter(next(filter(text.looks_like_a_metric, c.metrics), None) for c in checkpoints)
    metric = next((name for name, _ in firsts.most_common() if name), None)
    metrics = [metric] if metric else []
    if metric != PROBE_LOSS and any(PROBE_LOSS in checkpoint.metrics for checkpoint in checkpoints):
        metrics.append(PROBE_LOSS)
    planned = all(isinstance(checkpoint, Planned) for checkpoint in checkpoints)
    is_packed = any(checkpoint.stored_bytes != checkpoint.bytes for checkpoint in checkpoints)
    numbers = [*metrics, "SIZE", *["STORED"] * is_packed, *["AGE"] * (not planned), *["CHECKED"] * output.shows_checks]
    reasons = Counter(c.reason for c in checkpoints if c.status == "intact" and c.reason and not planned)
    shared = next((reason for reason, count in reasons.most_common(1) if count > 1), None)
    rows = []
    for c in checkpoints:
        values = [c.metrics.get(name, "") for name in metrics]
        has_a_twin = c.name in repeated and c.path
        row = [c.path.rpartition("/")[2] if has_a_twin else c.name, "" if c.step is None else str(c.step), c.status]
        row += map(_figure, values)
        row += [text.size(c.bytes), *[text.size(c.stored_bytes)] * is_packed]
        if isinstance(c, Planned):
            row += [
                "slim" if c.slim else "keep" if c.keep else "remove",
                "; ".join(c.fallback if c.fallback and c.fallback.startswith(why) else why for why in c.reasons),
            ]
        else:
            reason = None if c.status == "intact" and c.reason == shared else c.reason
            row += [_ago(c.saved_at), *[_ago(c.checked_at)] * output.shows_checks]
            row += ["; ".join(filter(None, [c.mark and f"marked {c.mark}", "slimmed" * c.slimmed, c.fallback, reason]))]
        rows.append(row)
    columns.show(
        ["NAME", "STEP", "STATUS", *numbers, *(["PLAN", "WHY"] if planned else ["NOTE"])], rows, ["STEP", *numbers]
    )
    if shared:
        say(f"{'Intact and not verified' if len(reasons) == 1 else 'Most are only intact'}: {shared}.")


@show.register
def _pushed(pushed: Pushed) -> None:
    for series in pushed.series or ():
        say(f"Found {describing.in_words(series)}.")
    if rows := pushed.plan or pushed.checkpoints:
        _checkpoints(rows)
    for waiting in pushed.waiting:
        say(f"Waiting: {waiting.name}: {waiting.reason}.")
    _notes(pushed.notes)
    if estimate := pushed.pack_estimate:
        say(_in_words(estimate))
    if pushed.plan is not None:
        say(f"A dry run: {len(pushed.sent)} would be sent, and {len(pushed.removed)} removed if those are good.")
        return
    done = [f"sent {text.count(len(pushed.sent), 'checkpoint')}"] * bool(pushed.sent)
    gone = [
        f"{verb} {', '.join(names)}"
        for verb, names in (("removed", pushed.removed), ("slimmed", pushed.slimmed))
        if names
    ]
    words = ", and ".join([*done, *gone]) or "nothing to send"
    say(f"{words[0].upper()}{words[1:]}." + f" {_freed(pushed.bytes_reclaimed, pushed.history_kept)}" * bool(gone))


@show.register
def _pruned(pruned: Pruned) -> None:
    _checkpoints(pruned.checkpoints)
    _notes(pruned.notes)
    removed = f"{text.count(pruned.paths_removed, 'path')} ({text.size(pruned.bytes_removed)})"
    if pruned.dry_run:
        caveat = f" {_freed(0, pruned.history_kept)}" if pruned.history_kept else ""
        say(f"A dry run: {removed} would be removed.{caveat}")
    else:
        say(f"Removed {removed}. {_freed(pruned.bytes_reclaimed, pruned.history_kept)}")


@show.register
def _pulled(pulled: Pulled) -> None:
    _notes(pulled.notes)
    say(f"{pulled.checkpoint.name} ({pulled.checkpoint.status}) in {pulled.folder}")
    say(f"Expected {text.count(pulled.expected_files, 'file')}, {pulled.expected_bytes:,} bytes.")
    say(f"Found    {text.count(pulled.found_files, 'file')}, {pulled.found_bytes:,} bytes.")


@show.register
def _verified(verified: Verified) -> None:
    scan, forward = verified.verdict["scan"], verified.verdict["forward"]
    say(f"{verified.checkpoint.name} is {verified.checkpoint.status}.")
    say(f"  read-back  matched, {text.size(verified.verdict['read_back']['bytes'])}")
    say(f"  scan       {scan['outcome']}, {scan.get('reason') or text.count(scan['tensors'], 'tensor')}")
    if health := verified.verdict.get("health"):
        detail = health.get("reason") or (health.get("compared_with") and f"beside {health['compared_with']}")
        say(f"  health     {', '.join(filter(None, [health['outcome'], detail]))}")
    where = f"{forward.get('model')} on {forward.get('device_name') or forward.get('device')}"
    print(columns.labelled("  forward    ", f"{forward['outcome']}, {forward.get('reason') or where}"))
    if why := forward.get("why_not_the_gpu"):
        say(f"  gpu        not used, as {why}")
    if probe := forward.get("probe"):
        say(f"  probe      a loss of {probe['loss']:.3g}, where guessing gives {probe['chance']:.3g}")
    for parity in forward["parity"]:
        outcome = "matches" if parity["matches"] else "differs"
        say(f"  parity     {parity['name']} {outcome}, max_abs_diff {parity.get('max_abs_diff')}")


@show.register
def _resumed(resumed: Resumed) -> None:
    """Only the path, for `$(ckptsync resume …)`. The notes have been logged."""
    print(resumed.path)


@show.register
def _exported(exported: Exported) -> None:
    _notes(exported.notes)
    what = f"{text.count(len(exported.files), 'file')}, {text.size(exported.bytes)}"
    say(f"{exported.checkpoint.name} ({exported.checkpoint.status}) is in {exported.target}: {what}.")
    if exported.revision:
        say(f"{text.size(exported.bytes_sent)} of that had to be uploaded.")


@show.register
def _copied(copied: Copied) -> None:
    if copied.checkpoints:
        _checkpoints(copied.checkpoints)
    _notes(copied.notes)
    what = f"{text.count(len(copied.checkpoints), 'checkpoint')} ({text.size(copied.bytes_sent)})"
    there = f" It had {copied.already_there:,} already." * bool(copied.already_there)
    say(
        f"A dry run: {what} would go to {copied.target}.{there}"
        if copied.dry_run
        else f"Copied {what} to {copied.target}.{there}"
    )


@show.register
def _runs(found: output.Runs) -> None:
    if not found.runs:
        say("No run is there. If one should be, check the spelling, and that you may see it.")
        return
    metrics = {run.metric for run in found.runs if run.best is not None}
    titles = [*(metrics if len(metrics) == 1 else ["BEST"] * bool(metrics)), "AGE", "KEPT", "STORED"]
    rows = []
    for run in found.runs:
        good = run.newest_good
        best = "" if run.best is None else f"{run.metric} " * (len(metrics) > 1) + _figure(run.best)
        figures = [
            *[best] * bool(metrics),
            _ago(good.saved_at) if good else "",
            str(run.checkpoints),
            text.size(run.stored_bytes),
        ]
        standing = run.error or run.trouble or (good.status if good else "")
        rows.append([run.dest, good.name if good else "none", *figures, standing])
    columns.show(["RUN", "NEWEST GOOD", *map(str, titles), "STATUS"], rows, titles)
    legend = f" The {titles[0]} is that of each one's best checkpoint." if len(metrics) == 1 else ""
    say(f"{text.count(len(rows), 'run')}, {text.size(sum(run.stored_bytes for run in found.runs))}.{legend}")


@show.register
def _audited(audited: Audited) -> None:
    several = len({audit.dest for audit in audited.checked}) > 1
    rows = []
    for audit in audited.checked:
        found = "as stored; no forward pass" if audit.no_forward_pass else "as stored"
        rows.append([*[audit.dest] * several, audit.checkpoint.name, audit.checkpoint.status, audit.problem or found])
    columns.show([*["RUN"] * several, "NAME", "STATUS", "FOUND"], rows, ())
    for why in dict.fromkeys(filter(None, (audit.no_forward_pass for audit in audited.checked))):
        say(f"No forward pass: {why}.")
    left = f" The budget left {audited.left:,} for the next time." if audited.left else ""
    say(f"Checked {text.count(len(rows), 'checkpoint')}, {text.size(audited.bytes_read)}.{left}")


@show.register
def _deleted(deleted: Deleted) -> None:
    attached = f" and {text.count(len(deleted.attached), 'attached file')}" if deleted.attached else ""
    what = f"{deleted.dest}: {text.count(len(deleted.checkpoints), 'checkpoint')}{attached}"
    if deleted.dry_run and deleted.checkpoints:
        _checkpoints(deleted.checkpoints)
    _notes(deleted.notes)
    if deleted.dry_run:
        kept = f" {_freed(0, deleted.history_kept)}" if deleted.history_kept else ""
        say(f"To be deleted from {what}, {text.size(deleted.stored_bytes)}.{kept}")
    else:
        say(f"Deleted {what}. {_freed(deleted.bytes_reclaimed, deleted.history_kept)}")


@show.register
def _winnowed(winnowed: Winnowed) -> None:
    rows = [
        [
            run.dest,
            _figure("" if run.best is None else run.best),
            text.size(run.stored_bytes),
            "keep" if run.keep else "delete",
            run.reason or "",
        ]
        for run in winnowed.runs
    ]
    columns.show(["RUN", winnowed.metric, "STORED", "PLAN", "WHY"], rows, [winnowed.metric, "STORED"])
    _notes([*dict.fromkeys(note for one in winnowed.deleted for note in one.notes)])
    what, kept = text.count(len(winnowed.deleted), "run"), next((d.history_kept for d in winnowed.deleted), None)
    if winnowed.dry_run:
        size = text.size(sum(one.stored_bytes for one in winnowed.deleted))
        say(f"To be deleted: {what}, {size}." + f" {_freed(0, kept)}" * bool(kept))
    else:
        say(f"Deleted {what}. {_freed(sum(one.bytes_reclaimed for one in winnowed.deleted), kept)}")


@show.register
def _adopted(adopted: Adopted) -> None:
    if adopted.dry_run and adopted.found:
        rows = [[one.path, f"{one.files:,}", text.size(one.bytes), ""] for one in adopted.found]
        columns.show(["FOUND", "FILES", "SIZE", ""], rows, ["FILES", "SIZE"])
    if adopted.checkpoints:
        _checkpoints(adopted.checkpoints)
    _notes(adopted.notes)
    if not adopted.found:
        say("Nothing to adopt.")
    elif adopted.dry_run:
        say(f"To be read from {adopted.dest}: {text.size(sum(one.bytes for one in adopted.found))}.")
    else:
        say(f"Adopted {text.count(len(adopted.checkpoints), 'checkpoint')}.")


@show.register
def _checked(checked: Checked) -> None:
    by_line = {line: [*saves] for line, saves in itertools.groupby(checked.saves, lambda save: save.line)}
    for number, (line, saves) in enumerate(by_line.items()):
        if len(by_line) > 1:
            print("\n" * bool(number) + text.printable(f"Line {line}"))
        losses = [*dict.fromkeys(name for save in saves for name in save.losses)]
        rows = [
            [s.name, "" if s.step is None else str(s.step), s.status]
            + [_figure(s.losses.get(name, "")) for name in losses]
            + ["; ".join(s.signs[:2]) + f"; and {len(s.signs) - 2} more" * (len(s.signs) > 2)]
            for s in saves
        ]
        columns.show(["NAME", "STEP", "STATUS", *losses, "SIGNS"], rows, ["STEP", *losses])
    _notes(checked.notes)
    for trouble in checked.troubles:
        before = f"The last good save before that is {trouble.fallback}." if trouble.fallback else "No save is good."
        say(f"In trouble {troubles.in_words(trouble)}. {before}")
    if not checked.troubles and all(saves[-1].status in ("intact", "verified") for saves in by_line.values()):
        say(f"Checked {text.count(len(checked.saves), 'save')}. The newest is good, and no trouble is open.")


@show.register
def _difference(difference: Difference) -> None:
    median = "" if difference.correlation is None else f", with a median correlation of {difference.correlation:.3f}"
    say(f"From {difference.a} to {difference.b}, {text.count(len(difference.changed), 'tensor')} changed{median}.")
    rows = [
        [
            c.name,
            "" if c.correlation is None else f"{c.correlation:.3f}",
            _change(c.size, ".3g"),
            _change(c.zeros, ".0%"),
            _remark(c),
        ]
        for c in difference.changed[:_MOST_TENSORS]
    ]
    if rows:
        columns.show(["CHANGED MOST", "CORRELATION", "RMS", "ZEROS", "NOTE"], rows, ["CORRELATION", "RMS", "ZEROS"])
    for label, names in (("New", difference.new), ("Gone", difference.gone), ("Unchanged", difference.unchanged)):
        if names:
            say(f"{label}: {text.some_of(names, 3)}.")
    for key, values in difference.config.items():
        say(f"{key}: " + " → ".join("absent" if value is None else json.dumps(value)[:100] for value in values))
    _notes(difference.notes)


def _change(values: tuple[float, float], form: str) -> str:
    return " → ".join(dict.fromkeys(format(value, form) for value in values))


def _remark(change: TensorChange) -> str:
    if change.shapes[0] != change.shapes[1]:
        return f"shape {change.shapes[0]} → {change.shapes[1]}"
    return f"largest {_change(change.largest, '.3g')}" if change.largest[1] > 3 * change.largest[0] else ""


def _figure(value: float | str | None) -> str:
    return "NaN" if value is None else value if isinstance(value, str) else f"{value:.4g}"


def _in_words(estimate: PackEstimate) -> str:
    def share(size: int) -> str:
        return f"{text.size(size)} ({size / estimate.bytes:.0%})"

    later = estimate.against_earlier and f", or {share(estimate.against_earlier)} with {estimate.earlier} as its base"
    return f"By a sample, --pack would store {estimate.name} in about {share(estimate.alone)}{later or ''}."


def _freed(reclaimed: int, history_kept: str | None) -> str:
    if history_kept:
        return f"No storage is freed: history and objects stay, since {history_kept}."
    return f"Reclaimed {text.size(reclaimed)}."
