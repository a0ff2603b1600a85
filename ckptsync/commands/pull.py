"""`pull`: puts one checkpoint's files in a folder of their own. `compare` checks such a folder."""

from collections.abc import Collection, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

from ckptsync.errors import BadCheckpoint, UsageError
from ckptsync.model.entry import Entry
from ckptsync.model.manifest import Manifest, Payload
from ckptsync.multinode import parts
from ckptsync.report import rows
from ckptsync.restore import selection
from ckptsync.restore.placement import files_in, move_in
from ckptsync.restore.selection import Choice
from ckptsync.restore.staging import staging_for
from ckptsync.results import Pulled
from ckptsync.run import Run, Task, download, provenance
from ckptsync.source import takeovers


def pull(run: Run, task: Task, folder: Path, choice: Choice, include: Sequence[str] = ()) -> Pulled:
    selection.check_is_apart(run, folder)

    def use(entry: Entry, notes: list[str]) -> Pulled:
        payloads = _only(manifest := run.store.manifest(entry), run, include)
        entry = deliver(run, task, choice, entry, payloads, folder)
        return _tally(run, entry, payloads, folder, notes, manifest.payloads.keys() - payloads.keys())

    return choice.use_first_good(run, task, use)


def _only(manifest: Manifest, run: Run, include: Sequence[str]) -> dict[str, Payload]:
    """A pattern may match a file's name, its path, or a folder above it."""

    def matches(path: str, pattern: str) -> bool:
        forms = (path, PurePosixPath(path).name, *map(str, PurePosixPath(path).parents[:-1]))
        return any(fnmatchcase(form, pattern.removeprefix("./").rstrip("/")) for form in forms)

    payloads = parts.files_for(manifest, run.settings.node)
    wanted = payloads.keys() - (manifest.files_with("optimizer") if run.settings.weights_only else ())
    if unmatched := [pattern for pattern in include if not any(matches(path, pattern) for path in payloads)]:
        some = ", ".join(sorted(payloads)[:20])
        raise UsageError(f"--include {unmatched[0]!r} matches no file of {manifest.name}; choose among {some}.")
    if include:
        # With --weights-only, the patterns add to the model's files.
        included = {path for path in payloads if any(matches(path, pattern) for pattern in include)}
        wanted = wanted | included if run.settings.weights_only else included
    return {path: payload for path, payload in payloads.items() if path in wanted}


def deliver(run: Run, task: Task, choice: Choice, entry: Entry, payloads: Mapping[str, Payload], folder: Path) -> Entry:
    """Makes these of its files appear in `folder`, which may hold no others. Returns the entry, checked if need be."""
    everything = run.store.manifest(entry).payloads
    others = {name: payload for name, payload in everything.items() if name not in payloads}
    with staging_for(folder, str(run.settings.node or "") if others else "") as staging:
        # Nodes may pull their parts into one shared folder, and a full pull may follow one of some files.
        present = files_in(folder)
        if not all(name in everything and download.matches(folder / name, everything[name]) for name in present):
            raise UsageError(f"{folder} is not empty; choose an empty folder.")
        if in_the_way := next((name for name in payloads if (folder / name).is_dir()), None):
            raise UsageError(f"{folder / in_the_way} is a folder where a file must go; choose an empty folder.")
        entry = choice.checked(run, task, entry, staging)
        if missing := {name: payload for name, payload in payloads.items() if name not in present}:
            download.fetch(run, task, entry, missing, staging)
            move_in(staging, folder, missing)
        folder.mkdir(exist_ok=True)
    provenance.note_pull(run, entry, folder)
    # Who takes only the weights or the configs is starting another run.
    if run.settings.node or not others:
        takeovers.note(folder.resolve(), entry.digest)
    run.log.info("pulled", checkpoint=entry.name, folder=str(folder))
    return entry


def compare(run: Run, folder: Path, name: str | None) -> Pulled:
    """Checks a local folder against the stored manifest, fetching nothing else."""
    run.refresh()
    entries = selection.named(run, name)
    entry = next((entry for entry in entries if entry.good), entries[0])
    if not folder.is_dir():
        raise UsageError(f"{folder} is not a folder; give the one that holds the checkpoint's files.")
    payloads, present = run.store.manifest(entry).payloads, files_in(folder)
    problems = [f"{name} is missing" for name in payloads if name not in present]
    problems += [f"{n} differs" for n in payloads if n in present and not download.matches(folder / n, payloads[n])]
    extra = [f"{name} is not in the manifest" for name in sorted(present - payloads.keys())]
    result = _tally(run, entry, payloads, folder, problems + extra)
    if problems:
        raise BadCheckpoint(f"{folder} is not a copy of {entry.name} ({problems[0]}); pull it again.").with_result(
            result
        )
    return result


def _tally(
    run: Run,
    entry: Entry,
    payloads: Mapping[str, Payload],
    folder: Path,
    notes: list[str],
    others: Collection[str] = (),
) -> Pulled:
    """Counts what is in the folder. `others` has those of its files that were not asked for."""
    sizes = [(folder / name).stat().st_size for name in files_in(folder).difference(others) if (folder / name).exists()]
    return Pulled(
        checkpoint=rows.checkpoint(run.dest, entry, run.rules),
        folder=str(folder),
        expected_files=len(payloads),
        found_files=len(sizes),
        expected_bytes=sum(payload.bytes for payload in payloads.values()),
        found_bytes=sum(sizes),
        notes=notes,
    )
