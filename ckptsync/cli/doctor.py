"""`doctor`: tries each thing that a run needs, and says how to fix what fails."""

import functools
import os
import platform
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from importlib import metadata
from pathlib import Path
from typing import Any, Literal
from urllib.parse import urlsplit

from ckptsync import config
from ckptsync.checks.forward import trial
from ckptsync.cli import columns, output
from ckptsync.config import Settings, sweeps
from ckptsync.engine.engine import spool_home
from ckptsync.errors import Error, NeedsPerson, UsageError, explained
from ckptsync.run import Run, verdicts
from ckptsync.source import describing
from ckptsync.source.ready.completeness import CompletenessCheck, Incomplete
from ckptsync.source.scanner import first_scan
from ckptsync.store import hub
from ckptsync.store.hub.backend import HubBackend
from ckptsync.util import scratch, text

Level = Literal["ok", "warning", "failed"]
Findings = Iterator[tuple[str, Level, str]]
# It imports torch, and the runs of a sweep would all get the same answer.
_trial = functools.cache(trial)


@dataclass(frozen=True)
class Finding:
    run: str | None
    check: str
    level: Level
    message: str


def examine(file: Path | None, flags: dict[str, Any], *, live: bool) -> None:
    # Someone who is looking for a fault should not wait through a minute of retries.
    os.environ.setdefault("CKPTSYNC_PATIENCE", "30" if live else "2")
    if not file and "dest" not in flags and "source" in flags and (live or not Path(flags["source"]).exists()):
        flags["dest"] = flags.pop("source")
    if live and not (file or "dest" in flags):
        raise UsageError("--live needs a DEST, beside which it makes its scratch run; give one.")
    findings: list[Finding] = []
    codes = []

    def attempt(run: str | None, check: str, findings_of: Callable[[], Findings]) -> None:
        try:
            for finding in findings_of():
                findings.append(Finding(run, *finding))
        except (Error, OSError) as caught:
            codes.append((error := explained(caught)).exit_code)
            findings.extend(Finding(run, check, "failed", line) for line in str(error).split("\n"))

    runs: list[Settings] = []

    def load() -> Findings:
        if file or "dest" in flags:
            configured = config.load(file, flags).runs
            runs.extend(sweeps.expanded(configured))
            yield "config", "ok", text.count(len(runs), "run")
            for sweep in configured:
                if sweep.dest.is_sweep and not sweeps.expanded([sweep]):
                    yield "config", "warning", f"{sweep.source} matches no folder yet, so check the spelling"
        else:
            yield "config", "warning", "no run is named; give SOURCE and DEST, or --config FILE, to check one"

    attempt(None, "config", load)
    if not runs or any(run.dest.is_on_the_hub for run in runs):
        attempt(None, "token", _token)
    source = None if "dest" in flags else flags.get("source")
    # With a config file or DEST, a mistake in the flags has been reported above.
    others = {} if file or "dest" in flags else flags
    for run in runs or [config.settings(**others | {"dest": "none/none", "source": source})]:
        for check, findings_of in (("access", _access), ("source", _source), ("spool", _spool), ("gpu", _gpu)):
            if check == "gpu" or (runs if check == "access" else run.source):
                attempt(str(run.dest) if runs else None, check, lambda: findings_of(run))  # noqa: B023
    if live and runs and not codes:
        attempt(str(runs[0].dest), "live", lambda: _live(runs[0]))
    _print(findings)
    sys.exit(codes[0] if codes else 0)


def _print(findings: list[Finding]) -> None:
    if output.as_json:
        output.result({"checks": [asdict(finding) for finding in findings]})
        return
    run = None
    for finding in findings:
        if finding.run != run:
            print(text.printable(run := finding.run or ""))
        print(columns.labelled(f"{'  ' if run else ''}{finding.level:<8} {finding.check:<8} ", finding.message))


def _token() -> Findings:
    if not hub.current_token():
        raise NeedsPerson("There is no token; run `hf auth login`, or set HF_TOKEN.")
    expiry = hub.why_it_will_expire()
    yield "token", "warning" if expiry else "ok", expiry or "one is set"


def _access(settings: Settings) -> Findings:
    run = Run(settings, sets_rules=True)
    listed = run.refresh().listed()
    run.backend.check_writable()
    holds = f"it holds {text.count(len(listed), 'checkpoint')}" if run.backend.exists else "it will be created"
    yield "access", "ok", f"{'the token can write' if run.dest.is_on_the_hub else 'it can be written'}, and {holds}"
    if isinstance(run.backend, HubBackend) and run.backend.uses_xet():
        yield "xet", "ok", "transfers go over Xet" if run.backend.exists else "it is switched on"
    elif run.dest.is_on_the_hub:
        yield "xet", "warning", "transfers go over slower LFS; unset HF_HUB_DISABLE_XET, or use an endpoint with Xet"
    if run.backend.exists and (why := run.journal.why_history_stays(run.rules)):
        yield "squash", "warning", f"removing a checkpoint frees no storage, since {why}"


def _live(settings: Settings) -> Findings:
    from ckptsync.commands.doctor import rehearse

    dest = settings.dest
    clients = ("hf_xet", "huggingface_hub") if dest.is_on_the_hub else ("obstore",) if dest.kind == "s3" else ()
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in ("ckptsync", *clients))
    where = urlsplit(hub.endpoint()).hostname if dest.is_on_the_hub else dest
    yield "live", "ok", f"{where} with {versions}, Python {platform.python_version()}"
    yield from ((check, "ok", message) for check, message in rehearse(settings))


def _source(settings: Settings) -> Findings:
    assert settings.source
    if not settings.source.exists():
        yield "source", "warning", f"{settings.source} does not exist yet; `watch` waits for it, so check the spelling"
        return
    snapshot = first_scan(settings)
    founds = sorted(snapshot.found.values(), key=lambda found: found.saved_at)
    unreadable = [f.path(name) for f in founds for name in f.files if not os.access(f.path(name), os.R_OK)]
    if unreadable or not os.access(settings.source, os.R_OK):
        raise NeedsPerson(f"{[*unreadable, settings.source][0]} cannot be read; run ckptsync as the trainer's user.")
    yield "source", "ok", f"it is readable, and has {text.count(len(founds), 'checkpoint')}"
    yield from (("series", "ok", describing.in_words(series)) for series in describing.series_in(snapshot))
    left_out = {note for found in founds[-1:] for note in found.notes}
    yield from (("source", "warning", note) for note in sorted(snapshot.notes | left_out))
    for found in founds[-1:]:
        try:
            evidence = CompletenessCheck(settings.ready_when, leads=settings.leads)(found, part=bool(settings.node))
        except Incomplete as reason:
            yield "trainer", "warning", f"{found.name} would be held back, as {reason}"
            return
        if evidence.doubt:
            yield "trainer", "warning", f"{found.name} would be held back for a while, as {evidence.doubt}"
        elif evidence.marked:
            yield (
                "trainer",
                "ok",
                f"{' with '.join(dict.fromkeys(evidence.trainers)) or 'its markers'}: {found.name} is complete",
            )
        else:
            yield "trainer", "warning", "the layout is unknown, so a quiet time decides; --ready-when names a marker"


def _spool(settings: Settings) -> Findings:
    assert settings.source
    home = spool_home(settings)
    folder, source = map(scratch.nearest_existing, (home, settings.source))
    try:
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UsageError(f"{home} cannot be written ({error.strerror}); choose another with --spool.") from None
    free = text.size(shutil.disk_usage(folder).free)
    if folder.stat().st_dev == source.stat().st_dev and scratch.has_links_and_renames(folder)[0]:
        yield "spool", "ok", f"{home} pins by hard link, and has {free} free"
    else:
        yield "spool", "warning", f"{home} must copy each checkpoint; give --spool a folder on the source's file system"


def _gpu(settings: Settings) -> Findings:
    result = _trial(verdicts.options(settings))
    if result.outcome != "passed":
        yield "gpu", "ok" if settings.device == "none" else "warning", str(result.reason)
        return
    where = f"{result.device} ({result.device_name})" if result.device_name else "the cpu"
    ran = f"a tiny forward pass ran on {where}, with {text.size(result.peak_memory or 0)} at its peak"
    if result.device == "cpu" and settings.device != "cpu":
        yield "gpu", "warning", f"{result.why_not_the_gpu or 'none is visible (see nvidia-smi)'}, so {ran}"
    else:
        yield "gpu", "ok", ran
