"""One run's record on the Hub, as this process sees and changes it."""

import dataclasses
import re
import threading
import time
from collections.abc import Callable
from typing import Any

from ckptsync import hub, state
from ckptsync.config import Settings
from ckptsync.errors import BadCheckpoint, NoCheckpoint, UsageError
from ckptsync.hub import Change
from ckptsync.ledger import Entry, Ledger, Rules
from ckptsync.log import log
from ckptsync.manifest import blob_payload
from ckptsync.record import fingerprint, iso
from ckptsync.results import Checkpoint, Planned, Progress, Transfer
from ckptsync.retention import Decision
from ckptsync.sync import card

_LOWER_IS_BETTER = re.compile(r"loss|perplexity|(^|[\W_])(ppl|nll|ce|bpb|wer|cer|mse|mae|rmse|fid|error)$", re.I)


class Run:
    def __init__(self, settings: Settings, progress: Progress | None = None, *, sets_rules: bool = False) -> None:
        self.settings, self.dest = settings, settings.dest
        self.cancel = threading.Event()
        self.progress: Progress = progress or (lambda _: None)
        self.log = log.bind(run=str(self.dest))
        cache = state.home() / "xet" / f"{fingerprint([hub.endpoint(), self.dest.id])}.{state.host()}"
        self.store = hub.open_store(self.dest, cache, settings.transfer_memory, self.cancel)
        self.ledger = Ledger()
        self.removed: list[Entry] = []
        """What has left the listing since this list was last cleared."""
        # Flags are written once. If they were written with every change, a daemon would undo a person's later ones.
        self._sets_rules, self._flags_are_stored = sets_rules, False

    @property
    def rules(self) -> Rules:
        return self._with_flags(self.ledger).rules

    def refresh(self) -> Ledger:
        self.ledger = self.store.read()
        _check(self.rules)
        return self.ledger

    def listed(self) -> list[Entry]:
        """Newest first, and never empty."""
        if listed := self.refresh().listed():
            return listed
        if not self.store.exists:
            self.store.check_visible()
        raise NoCheckpoint(f"{self.dest} holds no checkpoint; send one with `ckptsync push`.")

    def named(self, name: str) -> list[Entry]:
        """By name, or else by folder or digest. Newest first."""
        listed, name = self.listed(), name.rstrip("/")
        for matches in (
            lambda e: name == e.name,
            lambda e: name in (e.folder, self.dest.path(e.folder)),
            lambda e: name == e.name.rpartition("/")[2] or (len(name) >= 8 and e.digest.startswith(name)),
        ):
            if found := list(filter(matches, listed)):
                return found
        raise BadCheckpoint(f"{self.dest} has no checkpoint named {name!r}; `ckptsync list` shows those that it has.")

    def update(self, edit: Callable[[Ledger], Change | None], *, tidy: bool = False) -> Ledger:
        def with_flags_and_card(stored: Ledger) -> Change | None:
            ledger = self._with_flags(stored)
            change = edit(ledger)
            if not change and ledger is not stored and stored.checkpoints:
                change = Change("Change the rules", ledger)
            return change and (change if self.dest.bucket else self._with_card(change))

        before = {entry.folder for entry in self.ledger.listed()}
        self.ledger = self.store.update(with_flags_and_card, tidy=tidy)
        self._flags_are_stored = self._flags_are_stored or bool(self.ledger.checkpoints)
        for entry in self.ledger.checkpoints.values():
            if entry.removed_at and entry.folder in before:
                self.removed.append(entry)
                self.log.info("removed", checkpoint=entry.name, history_kept=self.store.why_history_stays(self.rules))
        return self.ledger

    def meter(self, action: Any, name: str, total: int) -> Callable[[int], None]:
        self.progress(Transfer(action, name, 0, total))
        return lambda done: self.progress(Transfer(action, name, min(done, total), total))

    def checkpoint(self, entry: Entry) -> Checkpoint:
        return Checkpoint(
            name=entry.name,
            step=entry.step,
            status=entry.status,
            path=self.dest.path(entry.folder),
            bytes=entry.bytes,
            files=entry.files,
            digest=entry.digest,
            generation=entry.order.generation,
            reason=entry.reason,
            mark=entry.mark,
            resumable=entry.resumable and entry.good,
            metrics=entry.metrics,
            saved_at=iso(entry.saved_at),
        )

    def planned(self, decision: Decision) -> Planned:
        return Planned(**vars(self.checkpoint(decision.entry)), keep=decision.keep, reasons=list(decision.reasons))

    def _with_flags(self, ledger: Ledger) -> Ledger:
        if not self._sets_rules or (self._flags_are_stored and ledger.rules.changed_at):
            return ledger
        rules, labels = overlay(ledger.rules, self.settings), ledger.labels | self.settings.label
        if (rules, labels) == (ledger.rules, ledger.labels):
            return ledger
        return ledger.but(rules=rules.but(changed_at=time.time()), labels=labels)

    def _with_card(self, change: Change) -> Change:
        files = card.render(self.dest, change.ledger)
        there = self.store.stat(files)
        # Anyone else's file at either path, an edited card included, stays as it is.
        foreign = {
            p for p, stored in there.items() if not (ours := change.ledger.card.get(p)) or not stored.is_copy_of(ours)
        }
        if "README.md" in foreign or "README.md" in change.put:
            return change
        files = {path: data for path, data in files.items() if path not in foreign}
        ledger = change.ledger.but(card=change.ledger.card | {path: blob_payload(data) for path, data in files.items()})
        return dataclasses.replace(change, ledger=ledger, put={**change.put, **files})


def overlay(rules: Rules, settings: Settings) -> Rules:
    """Each flag changes its own rule and no other."""
    given = {key: value for key in Rules.model_fields if (value := getattr(settings, key, None)) is not None}
    lifted = {key: None for key, value in given.items() if value == "off" or (value == "all" and key != "keep")}
    if settings.metric and settings.metric != rules.metric and not settings.mode:
        given["mode"] = "min" if _LOWER_IS_BETTER.search(settings.metric) else None
    return rules.but(**given | lifted)


def _check(rules: Rules) -> None:
    for flag in ("keep_best", "guard"):
        if getattr(rules, flag) and not rules.metric:
            raise UsageError(f"--{flag.replace('_', '-')} needs a metric; add one, such as --metric eval_loss.")
        if getattr(rules, flag) and not rules.mode:
            raise UsageError(
                f"It is not clear whether {rules.metric} should rise or fall; add --mode max or --mode min."
            )
