"""What an engine remembers of its source's lines, beyond what one snapshot and one ledger show."""

from collections.abc import Mapping

from ckptsync.engine.plan import Plan
from ckptsync.engine.situation import Phase, Situation
from ckptsync.model.entry import Entry
from ckptsync.model.ledger import Ledger
from ckptsync.model.manifest import Save
from ckptsync.run.run import Run
from ckptsync.source import takeovers
from ckptsync.source.describing import series_in_source

_MOST_NAMED = 20


class Memory:
    """Only the engine's thread uses it."""

    def __init__(self, run: Run, *, daemon: bool) -> None:
        self._run, self._daemon = run, daemon
        self.lines: set[str] = set()
        """The stored lines that the source has had saves of. The trainer may since have deleted them."""
        self.held: Mapping[str, str | None] = {}
        """As in `placing.Claims`."""
        self._as_read = self._ledger = Ledger()
        self._deleted: dict[str, Entry] = {}
        self._passed_over: set[str] = set()

    def with_deleted(self, ledger: Ledger) -> Ledger:
        """`delete` leaves no record of a run. A daemon keeps its tombstones, so as not to send it all again."""
        if ledger is self._as_read:
            return self._ledger
        if self._daemon and self._run.backend.exists and not ledger.listed() and self._as_read.listed():
            self._run.log.warning("deleted", cause="the run is no longer stored, and only later saves will be sent")
            gone = self._as_read.checkpoints.items()
            self._deleted |= {folder: entry.as_tombstone(None).replace(deleted=True) for folder, entry in gone}
        unused = [e for folder, e in self._deleted.items() if ledger.checkpoints.get(folder, e).removed_at]
        self._as_read, self._ledger = ledger, ledger.with_entries(*unused) if unused else ledger
        return self._ledger

    def take_note_of(self, situation: Situation) -> None:
        """Finds which stored checkpoints the source holds. Those that it did not write, it has taken over."""
        snapshot, held = situation.snapshot, takeovers.held_by(situation.snapshot.sources)
        taken: dict[str, str | None] = {}
        for key, match in situation.matches.items():
            found, entry = snapshot.found.get(key), match.entry
            if found or key in situation.local:
                self.lines.add(entry.line)
            is_some_of_it = found and len(found.files) < entry.files and not self._run.settings.node
            if found and not is_some_of_it and set(entry.sources).isdisjoint(snapshot.sources):
                taken[entry.digest] = series_in_source(found, snapshot, entry.step, entry.metrics.get("epoch"))
        if not taken.items() <= self.held.items() and situation.phase is not Phase.DRY_RUN:
            takeovers.remember(snapshot.sources, taken)
        self.held = held | taken

    def still_telling(self, departed: tuple[Save, ...], situation: Situation) -> tuple[Save, ...]:
        """Those of the saves that were lost unsent which came after all that this source has stored."""
        sources, stored = situation.snapshot.sources, situation.ledger.checkpoints.values() if departed else ()
        latest = {e.series: e.file_time for e in sorted(stored, key=lambda e: e.file_time) if e.sources == sources}
        # One that is still there under its name was only saved over, or had not been finished.
        names = {found.name for found in situation.snapshot.found.values()} if departed else ()
        unsent = (save for save in departed if save.stat_hashes[0] not in situation.matches and save.name not in names)
        return tuple(save for save in unsent if save.file_time > latest.get(save.series, 0))

    def log_what_is_passed_over(self, situation: Situation, plan: Plan) -> None:
        """Names, once, each save that will not be sent unless newer ones turn out bad."""
        wanted = {job.key for job in plan.jobs}.union(plan.delivered, situation.matches)
        unwanted = {entry.folder: entry.name for entry in plan.unsent if entry.folder not in wanted}
        unwanted |= {save.stat_hashes[0]: save.name for save in situation.departed}
        names = [name for key, name in unwanted.items() if key not in self._passed_over]
        self._passed_over, why = set(unwanted), "newer saves take its place"
        for name in names[:_MOST_NAMED]:
            self._run.log.info("passed over", checkpoint=name, reason=why)
        if rest := names[_MOST_NAMED:]:
            self._run.log.info("passed over", checkpoint=", ".join(rest), reason=why)
