"""The run's page on the Hub: a table, a plot, and the lines that load it."""

import glob
import html
import json
import re
import shlex
from collections.abc import Sequence
from urllib.parse import quote

from ckptsync.model.destination import Destination
from ckptsync.model.entry import Entry
from ckptsync.model.ledger import UNPACK_SCRIPT, Ledger
from ckptsync.model.manifest import Loader
from ckptsync.model.verdict import PROBE_LOSS
from ckptsync.report import troubles
from ckptsync.util import text

_PLOT = ".ckptsync/plot.svg"
_METADATA = ("---", "tags:", "- ckptsync", "- checkpoints", "---", "")
_ROWS, _POINTS, _HEIGHT = 50, 25, 256


def render(dest: Destination, ledger: Ledger) -> dict[str, bytes]:
    listed = ledger.listed()
    metric = shown_metric(ledger)
    plot = _plot(ledger, list(dict.fromkeys(filter(None, [metric, PROBE_LOSS]))))
    lines = [*_METADATA, f"# {as_text(dest.path('')[:-1] or dest.id)}", ""]
    lines += ["Training checkpoints, copied here and checked by ckptsync.", ""]
    if plot and metric:
        lines += [f"![{as_text(metric)} by step](./{_PLOT})", ""]
    lines += _table(listed[:_ROWS], metric)
    for *_, trouble in troubles.of_ledger(str(dest), ledger):
        lines += ["", f"In trouble {as_text(troubles.in_words(trouble))}."]
    for folder, note in troubles.fallback_notes(str(dest), ledger).items():
        lines += ["", f"{as_text(folder)} is kept as a {as_text(note.replace('`', ''))}."]
    if len(listed) > _ROWS:
        lines += ["", f"`ckptsync list` shows the {len(listed) - _ROWS:,} older ones too."]
    lines += [
        "",
        "A `verified` checkpoint was read back, has sound weights and ran a forward pass. "
        "An `intact` one lacks the forward pass, and its note says if it was not scanned either. "
        "A `suspect` one does not follow from the last good one, and is passed over below.",
        "",
        "## Load or resume",
        "",
    ]
    lines += _ways_to_load(dest, ledger)
    return {"README.md": "\n".join([*lines, ""]).encode()} | ({_PLOT: plot.encode()} if plot else {})


def _ways_to_load(dest: Destination, ledger: Ledger) -> list[str]:
    """Only those that work for this run's files. The blocks are indented, since a name could close a fenced one."""
    newest, verified, place = ledger.newest_good(), ledger.for_the_branch(), shlex.quote(str(dest))
    blocks = [("Fetch the newest good checkpoint, checked against its manifest:", f"ckptsync pull {place} checkpoint")]
    if verified:
        line = f"hf download {dest.id} --revision {dest.branch}"
        if verified.loader:
            line = "\n    ".join(snippet(verified.loader, dest.id, dest.branch))
        blocks.insert(0, ("The newest verified checkpoint is at the root of its own branch:", line))
    if newest and "trainer" in newest.libraries:
        resumed = f'ckptsync.resume({json.dumps(str(dest))}, "out")'
        line = f"import ckptsync\n    trainer.train(resume_from_checkpoint={resumed})"
        blocks.append(("Or resume from it:", line))
    else:
        blocks.append(("Or put it where the trainer will resume from it:", f"ckptsync resume {place} out"))
    if packed := next((entry for entry in ledger.listed() if entry.packed_bytes and not entry.bad), None):
        packed = newest if newest and newest.packed_bytes else packed
        script, folder = (shlex.quote(f"run/{dest.path(path)}") for path in (UNPACK_SCRIPT, packed.folder))
        only = f" --include {shlex.quote(glob.escape(dest.path('')) + '*')}" if dest.prefix else ""
        words = "Files that end in `.pack` are compressed without loss. Without ckptsync, restore a checkpoint so:"
        steps = ["pip install numpy zstandard", f"hf download {dest.id}{only} --local-dir run"]
        blocks.append((words, "\n    ".join([*steps, f"python {script} {folder} checkpoint"])))
    return [line for words, code in blocks for line in (words, "", f"    {code}", "")][:-1]


def snippet(loader: Loader, place: str, revision: str | None = None) -> list[str]:
    """The lines of Python that load a model."""
    arguments = [json.dumps(place, ensure_ascii=False), *[f"revision={json.dumps(revision)}"] * bool(revision)]
    arguments += ["trust_remote_code=True"] * loader.runs_its_code
    return [
        f"from {loader.library} import {loader.name}",
        f"model = {loader.name}.from_pretrained({', '.join(arguments)})",
    ]


def of_root(repo: str, prefixes: Sequence[str]) -> bytes:
    """The page of a repo whose runs lie under prefixes."""
    lines = [*_METADATA, f"# {as_text(repo)}", "", "Training runs, copied here and checked by ckptsync.", ""]
    lines += [f"- [{as_text(prefix)}](./{quote(prefix)}/README.md)" for prefix in prefixes]
    for first in prefixes[:1]:
        lines += ["", "List the runs, or fetch the newest good checkpoint of one:", ""]
        lines += [f"    ckptsync runs {repo}", f"    ckptsync pull {shlex.quote(f'hf://{repo}/{first}')} checkpoint"]
    return "\n".join([*lines, ""]).encode()


def shown_metric(ledger: Ledger) -> str | None:
    stored = dict.fromkeys(name for entry in ledger.listed() for name in entry.metrics)
    likely = (
        name
        for word in ("eval_loss", "val_loss", "loss")
        for name in stored
        if word in name and text.looks_like_a_metric(name)
    )
    return ledger.rules.metric or next(likely, None)


def _table(entries: Sequence[Entry], metric: str | None) -> list[str]:
    is_packed = any(entry.packed_bytes for entry in entries)
    figures = [*[as_text(metric or "")] * bool(metric), "Size", *["Stored"] * is_packed]
    rows = [["Checkpoint", "Step", "Status", *figures, "Note"], ["---", "--:", "---", *["--:"] * len(figures), "---"]]
    rows += [_row(entry, metric, is_packed) for entry in entries]
    return [f"| {' | '.join(cells)} |" for cells in rows]


def _row(entry: Entry, metric: str | None, is_packed: bool) -> list[str]:
    value = entry.metrics.get(metric or "", "")
    return [
        as_text(entry.folder if entry.lies_in is None else entry.name),
        "" if entry.step is None else f"{entry.step:,}",
        entry.status + (f", marked {entry.mark}" if entry.mark else "") + ", slimmed" * bool(entry.slimmed_files),
        *["NaN" if value is None else f"{value:.4g}" if isinstance(value, float) else ""] * bool(metric),
        text.size(entry.bytes),
        *[text.size(entry.stored_bytes)] * is_packed,
        # The remedy is for whoever runs ckptsync, and `list` has it.
        as_text((entry.reason or "").partition("; ")[0]),
    ]


def as_text(name: str) -> str:
    """Entities for all that Markdown or HTML would act on."""
    return re.sub(r"[\\`*\[\]<>|&#!~$:@]|(?<!\w)_|_(?!\w)", lambda match: f"&#{ord(match[0])};", text.printable(name))


def _plot(ledger: Ledger, metrics: Sequence[str]) -> str | None:
    """One panel below the other, for each metric that has two points."""
    panels = list(filter(None, (_panel(ledger, metric) for metric in metrics)))
    height = _HEIGHT * len(panels)
    head = f'<svg xmlns="http://www.w3.org/2000/svg" width="640" height="{height}" viewBox="0 0 640 {height}"'
    placed = (f'<g transform="translate(0 {_HEIGHT * number})">\n{panel}\n</g>' for number, panel in enumerate(panels))
    lines = [f'{head} font-family="sans-serif" font-size="12" fill="#374151">', *placed, "</svg>", ""]
    return "\n".join(lines) if panels else None


def _panel(ledger: Ledger, metric: str) -> str | None:
    entries = sorted(ledger.checkpoints.values(), key=lambda entry: entry.order)
    points = [
        (e.step, value, e) for e in entries if e.step is not None and (value := e.metrics.get(metric)) is not None
    ]
    if len(points) < 2:
        return None
    # The plot is part of every commit, so it must not grow with the run.
    chosen = {*range(0, len(points), -(-len(points) // _POINTS)), *range(len(points) - 5, len(points))}
    points = [point for number, point in enumerate(points) if number in chosen]
    (first, last), (low, high) = [(min(axis), max(axis)) for axis in ([p[0] for p in points], [p[1] for p in points])]

    def x(step: float) -> float:
        return round(70 + 540 * (step - first) / (last - first or 1), 1)

    def y(value: float) -> float:
        return round(210 - 160 * (value - low) / (high - low or 1), 1)

    def label(left: float, top: float, words: str, anchor: str = "start") -> str:
        return f'<text x="{left}" y="{top}" text-anchor="{anchor}">{html.escape(text.printable(words))}</text>'

    styles = {"kept": 'r="5" fill="#2563eb"', "removed": 'r="3" fill="#9ca3af"', "not good": 'r="4" fill="#dc2626"'}
    shapes = ['<rect width="640" height="256" rx="6" fill="white"/>', label(70, 26, f"{metric[-45:]} by step")]
    for value in {low, (low + high) / 2, high}:
        shapes += [f'<path d="M70 {y(value)}H610" stroke="#e5e7eb"/>', label(60, y(value) + 4, f"{value:.4g}", "end")]
    shapes += [label(x(step), 238, f"{step:,}", "middle") for step in {first, (first + last) // 2, last}]
    for stretch in sorted({(entry.line, entry.order.generation) for *_, entry in points}):
        line = " ".join(f"{x(step)},{y(value)}" for step, value, e in points if (e.line, e.order.generation) == stretch)
        shapes.append(f'<polyline points="{line}" fill="none" stroke="#9ca3af"/>')
    for step, value, entry in points:
        kind = "not good" if entry.bad or entry.suspect else "removed" if entry.removed_at else "kept"
        shapes.append(f'<circle cx="{x(step)}" cy="{y(value)}" {styles[kind]}/>')
    for left, (kind, style) in zip((400, 460, 548), styles.items(), strict=True):
        shapes += [f'<circle cx="{left}" cy="22" {style}/>', label(left + 10, 26, kind)]
    return "\n".join(shapes)
