"""Situations for the pure functions, with no disk, Hub or clock. A checkpoint's stat hash is its name, such as `c3`."""

import dataclasses
from pathlib import Path

from ckptsync.engine.identity import Identities
from ckptsync.engine.jobs import Maintenance
from ckptsync.engine.lifecycle import LocalCheckpoint, Pin, State
from ckptsync.engine.situation import Situation
from ckptsync.model.entry import Entry, Rules
from ckptsync.model.ledger import Ledger
from ckptsync.model.manifest import Order, Save
from ckptsync.source.candidate import Candidate, Files
from ckptsync.source.discover.found import FileStat, Found
from ckptsync.source.discover.series import Number, Place
from ckptsync.source.scanner import Snapshot

OPTIONS = "the settings of this process"


def local(step, state=State.READY, *, loss=1.0, pin=Pin.NONE, ready_at=0):
    """A checkpoint that was saved at the time `step`."""
    files = Files(
        Path(f"/out/c{step}"), {"model.safetensors": FileStat(100, 0, 0), "optimizer.pt": FileStat(200, 0, 0)}
    )
    save = Save(
        name=f"c{step}",
        step=step,
        series="c#",
        sources=["here"],
        bytes=300,
        files=2,
        has_optimizer=True,
        saved_at=step,
        found_at=step + 0.5,
        stat_hashes=[f"c{step}"],
        order=Order(0, 0, step),
        sample_hash=f"s{step}",
        metrics={"loss": loss},
    )
    roles = {"model.safetensors": "weights", "optimizer.pt": "optimizer"}
    return LocalCheckpoint(
        state, Candidate(save, files, roles, Number(step, True, True), False), files, pin, step, ready_at
    )


def stored(step, status="intact", *, loss=1.0, **fields):
    """The entry that `local(step)` gets on the Hub."""
    save = local(step, loss=loss).save.replace(order=Order(0, step, step), line="c#@1")
    entry = Entry(**save.save_fields(), folder=f"hub-c{step}", digest=f"{step:064x}", status=status)
    checked = {"checked_at": step, "checked_with": OPTIONS, "resumable": True} if status != "pending" else {}
    return entry.replace(**checked | fields)


def situation(on_disk, on_hub=(), *, rules=None, rotated=(), ledger=None, **fields):
    """`rotated` has the steps that only the spool still holds."""
    rules = Rules(metric="loss", mode="min", **rules or {})
    ledger = (ledger or Ledger()).replace(rules=rules).with_entries(*on_hub)
    found = {
        one.stat_hash: Found(
            one.name, one.files.folder, dict(one.files.stats), False, Place(one.candidate.number), family="c#"
        )
        for one in on_disk
        if one.save.step not in rotated
    }
    made = Situation(
        snapshot=Snapshot(Path("/out"), found=found, sources=("here",)),
        ledger=ledger,
        local={one.stat_hash: one for one in on_disk},
        matches=Identities().matches(ledger),
        check_options=OPTIONS,
    )
    return dataclasses.replace(made, **fields)


def steps(jobs):
    return [job.entry.step for job in jobs]


def described(jobs):
    return [job.name if isinstance(job, Maintenance) else f"{type(job).__name__} {job.entry.step}" for job in jobs]
