"""Sends a checkpoint's files, packed or as they are, and makes the edits that list it."""

import contextlib
import itertools
import posixpath
import secrets
from collections.abc import Collection, Mapping, Sequence
from importlib import resources
from pathlib import Path

from ckptsync.errors import Error, NeedsPerson
from ckptsync.formats import Torn
from ckptsync.model import lines, packs
from ckptsync.model.entry import Entry
from ckptsync.model.ledger import MAX_LISTED, UNPACK_SCRIPT, Ledger, Segment
from ckptsync.model.manifest import PACK, Base, FileRole, Manifest, Payload, Save, bases_of, carried, digest, totals
from ckptsync.model.record import Damaged
from ckptsync.packing.layout import Layout, layouts
from ckptsync.run import download, provenance
from ckptsync.run.run import Run, Task
from ckptsync.source.candidate import Files
from ckptsync.source.discover import names
from ckptsync.source.discover.found import FileStat
from ckptsync.source.spool import Spool
from ckptsync.store.backend import Arrived, WritableBackend
from ckptsync.store.failures import Missing, Vanished
from ckptsync.store.journal import Change, Claim
from ckptsync.store.transfers import Control, ToPack
from ckptsync.util import text

_WORTH_TAKING_OVER = 1_000_000


class Sender:
    """Belongs to one checkpoint. With no `spool`, each of its packs stands alone."""

    folder: str | None = None
    """Where the backend `needs_paths`: the one that its files are sent to. It is chosen anew unless it is set."""

    def __init__(self, run: Run, save: Save, files: Files, spool: Spool | None = None) -> None:
        self._run, self._save, self._files, self._spool = run, save, files, spool
        self._claims: list[Claim] = []

    def send(
        self, names: Collection[str], control: Control, arrived: Arrived, *, pack: bool, afresh: bool = False
    ) -> dict[str, Payload]:
        """`afresh` relies on nothing that the store is thought to have, be it a chunk or a base."""
        files: dict[str, Path | ToPack] = {name: self._files.folder / name for name in names}
        offered = self._offered() if pack and names and not afresh else {}
        bases: dict[str, Base] = {}

        def with_base(name: str, payload: Payload) -> Payload:
            return payload.replace(base=bases[name]) if name in bases else payload

        try:
            if pack and names and self._can_stream(is_a_repair=afresh):
                to_pack = self._recipes(names, [layout for _, layout in offered.values()])
                bases |= {name: offered[file.base][0] for name, file in to_pack.items() if file.base}
                files |= to_pack
            claim = self._claim(files, is_a_repair=afresh)
            sent = self._taken_over(claim, [name for name, file in files.items() if isinstance(file, Path)])
            sent |= self._run.backend.upload(
                {name: file for name, file in files.items() if name not in sent},
                claim.folder,
                control,
                lambda name, payload: arrived(name, with_base(name, payload)),
                afresh=afresh,
            )
        except (Error, OSError, Torn) as error:
            if self._spool and not all(self._spool.bases.path_of(base.file) for base, _ in offered.values()):
                raise Vanished("A base left this disk while differences from it were sent; try again.") from error
            if isinstance(error, Torn):
                raise Error(f"A file of {self._save.name} {error}; try again.") from error
            raise
        return {name: with_base(name, payload) for name, payload in sent.items()}

    def keep_bases(self, payloads: Mapping[str, Payload], *, may_link: bool) -> None:
        """Once the checkpoint is judged: keeps those of its files that are bases now, and drops those that are not."""
        if not self._spool:
            return
        spool, ledger, name = self._spool, self._run.ledger, self._save.name
        wanted, awaited = set(), {part.name for part in ledger.parts.values() if ledger.rules.pack}
        try:
            for giver in packs.givers(ledger) if ledger.rules.pack else ():
                wanted |= {base.file.sha256 for base in packs.bases_in(self._run.store.manifest(giver))}
        except Error:
            return
        spool.bases.keep_only(wanted, awaited)
        alone = (n for n, p in payloads.items() if p.pack and not p.base and (p.sha256 in wanted or name in awaited))
        unkept = self._layouts([file for file in alone if not spool.bases.path_of(payloads[file])])
        new = {file: layout for file, layout in unkept.items() if layout.can_be_a_base}
        for file, layout in new.items():
            is_linked = may_link and spool.bases.link(layout, payloads[file].sha256, name)
            if not is_linked and spool.has_room_beside_bases(layout.size, self._save.bytes):
                spool.bases.copy(layout, payloads[file].sha256, name)
        spool.drop_bases_in_the_way(0, self._save.bytes)
        if not all(spool.bases.path_of(payloads[file]) for file in new):
            self._run.log.warning("kept no base", checkpoint=name, cause="the spool has no room; see --spool-max")

    def _claim(self, files: Mapping[str, Path | ToPack], *, is_a_repair: bool) -> Claim:
        """No upload writes over a listed file, since the trainer may change what it is reading."""
        run, stats = self._run, self._files.stats
        if not run.backend.needs_paths:
            return Claim("")
        sizes = {name + PACK * isinstance(file, ToPack): stats[name].size for name, file in files.items()}
        if is_a_repair:
            self._claims.append(run.journal.claim(staging_folder(), sizes))
        else:
            self.folder = self.folder or free_folder(run, run.ledger, self._save, secrets.token_hex(4))
            self._claims.append(run.journal.claim(self.folder, sizes, self._save.stat_hashes[0]))
        return self._claims[-1]

    def _taken_over(self, claim: Claim, names: Collection[str]) -> dict[str, Payload]:
        """The large files that an upload which was cut short had finished. The read-back proves them like any other."""
        backend, stats = self._run.backend, self._files.stats
        taken: dict[str, Payload] = {}
        if not isinstance(backend, WritableBackend):
            return taken
        paths = {f"{folder}/{n}": n for folder in claim.earlier for n in names if stats[n].size > _WORTH_TAKING_OVER}
        for path, stored in backend.stat(paths).items():
            if (name := paths[path]) not in taken and stored.bytes == stats[name].size:
                payload, target = self._files.hashed([name])[name], f"{claim.folder}/{name}"
                with contextlib.suppress(Missing):
                    taken[name] = (
                        payload.replace(placed=stored.placed) if path == target else backend.copy(path, payload, target)
                    )
        return taken

    def _offered(self) -> dict[Path, tuple[Base, Layout]]:
        """The bases that both this disk and the store have, unless it is time for new ones."""
        ledger, save, store = self._run.ledger, self._save, self._run.store
        giver = min(
            packs.givers(ledger),
            key=lambda entry: (entry.line != save.line, entry.names_hash != save.names_hash),
            default=None,
        )
        if not (self._spool and giver) or packs.needs_new_bases(giver, ledger):
            return {}
        here = []
        with contextlib.suppress(Damaged):
            bases = packs.bases_in(store.manifest(giver))
            here = [(base, layout) for base in bases if (layout := self._spool.bases.layout_of(base.file))]
        lacking = store.lacking({path: stored for base, _ in here for path, stored in base.objects.items()})
        return {layout.path: (base, layout) for base, layout in here if lacking.isdisjoint(base.objects)}

    def _recipes(self, names: Collection[str], bases: Collection[Layout]) -> dict[str, ToPack]:
        # It imports numpy, which a daemon that does not pack can do without.
        from ckptsync.packing.recipe import choose

        recipes = {name: (layout, choose(layout, bases)) for name, layout in self._layouts(names).items()}
        return {
            name: ToPack(layout.path, recipe.stretches, recipe.base.path if recipe.base else None)
            for name, (layout, recipe) in recipes.items()
        }

    def _layouts(self, names: Collection[str]) -> dict[str, Layout]:
        return layouts(self._files.folder, names, self._files.stats) if names else {}

    def _can_stream(self, *, is_a_repair: bool) -> bool:
        if not (has_xet := self._run.backend.transfers.can_stream()):
            if is_a_repair:
                raise NeedsPerson(f"{self._save.name} is packed, so its repair needs Xet; unset HF_HUB_DISABLE_XET.")
            self._run.log.warning("not packed", checkpoint=self._save.name, cause="--pack needs Xet, which is off")
        return has_xet


def find_twin(ledger: Ledger, save: Save, identity: str) -> Entry | None:
    """The listed checkpoint with this digest. Equal bytes at two steps are two checkpoints."""
    twins = (e for e in ledger.checkpoints.values() if e.digest == identity and save.step in (e.step, None))
    return next(iter(lines.newest_first(entry for entry in twins if not entry.removed_at)), None)


def new_manifest(
    run: Run,
    ledger: Ledger,
    save: Save,
    payloads: Mapping[str, Payload],
    roles: Mapping[str, FileRole],
    folder: str | None = None,
) -> Manifest:
    """Builds the manifest, by default for a folder that was never used."""
    identity = digest(payloads)
    folder = folder or free_folder(run, ledger, save, identity)
    files, roles = dict(sorted(payloads.items())), {path: roles[path] for path in sorted(payloads) if path in roles}
    return Manifest(**save.save_fields() | totals(files), folder=folder, digest=identity, payloads=files, roles=roles)


def listing(
    run: Run, ledger: Ledger, manifest: Manifest, contents: Mapping[str, Payload | bytes], starts: Sequence[Segment]
) -> Change:
    """The change that stores the files and the manifest. A new checkpoint is pending; a listed one keeps its status."""
    encoded, replaced = manifest.encode(), dict[str, Payload | None]()
    entry = Entry.of(manifest, run.backend.id_of(encoded))
    if listed := ledger.still_listed(entry):
        entry = listed.stored_as(manifest, entry.manifest_id)
        # A file that is packed again may come out as other bytes, or no longer need its base.
        try:
            before, after = run.store.manifest(listed).objects if listed.packed_bytes else {}, manifest.objects
            replaced = {path: stored for path, stored in before.items() if stored != after.get(path)}
        except Damaged:
            replaced = run.store.possible_bases(listed)
    elif (incomplete := ledger.checkpoints.get(manifest.replaces or "")) and incomplete.mark == "bad":
        entry = entry.replace(mark="bad", marked_at=incomplete.marked_at)
    ledger = provenance.with_history(run, ledger.with_entries(entry), manifest, starts)
    put = placed(entry.place, manifest.payloads, contents) | {entry.manifest_path: encoded}
    if entry.packed_bytes:
        put[UNPACK_SCRIPT] = resources.files("ckptsync.packing").joinpath("unpack.py").read_bytes()
    return Change(f"Add {entry.folder[:80]}", ledger, put, replaced)


def placed(
    folder: str, payloads: Mapping[str, Payload], contents: Mapping[str, Payload | bytes]
) -> dict[str, Payload | bytes]:
    """Returns the contents by their stored paths."""
    return {posixpath.join(folder, payloads[name].stored_name(name)): content for name, content in contents.items()}


def ensure_bases_stay(run: Run, ledger: Ledger, payloads: Mapping[str, Payload]) -> None:
    """Raises `Vanished` if a base was given up while these were sent. They must then be packed again."""
    if (bases := bases_of(payloads)) and run.store.not_in_use(ledger, bases):
        raise Vanished(f"A base in {run.dest} was removed while differences from it were sent; try again.")


def repair_file(run: Run, task: Task, entry: Entry, name: str, file: Path) -> Entry | None:
    """Sends one file of a stored checkpoint again, if `file` is that file. Returns the entry as it is then."""
    manifest = run.store.manifest(entry)
    if not download.matches(file, wanted := manifest.payloads[name]):
        return None
    run.log.warning("sending a bad copy again", checkpoint=entry.name, file=name)
    sender = Sender(run, entry, Files(file.parent, {file.name: FileStat.of(file.stat())}))
    payload = sender.send([file.name], Control(task.cancel), lambda *_: None, pack=bool(wanted.pack), afresh=True)[
        file.name
    ]
    # The file is not pinned, so the trainer may have saved over it meanwhile.
    if payload.sha256 != wanted.sha256:
        return None
    payloads = manifest.payloads | {name: payload}
    manifest, contents = manifest.replace(payloads=payloads, **totals(payloads)), {name: carried(file, payload)}
    # Nothing shows whether it has landed, and putting the same bytes twice does no harm.
    ledger = run.update(lambda now: listing(run, now, manifest, contents, ()) if now.still_listed(entry) else None)
    return ledger.still_listed(entry)


def staging_folder() -> str:
    """A new one for uploads that a change will copy to their paths."""
    return f".ckptsync/incoming/{secrets.token_hex(8)}"


def free_folder(run: Run, ledger: Ledger, save: Save, identity: str) -> str:
    """One that was never used. Unless it is sure to be ours alone, its name ends with the start of `identity`."""
    if len(ledger.listed()) >= MAX_LISTED:
        limit = text.count(MAX_LISTED, "checkpoint")
        raise NeedsPerson(f"{run.dest} has reached the limit of {limit}; prune it, or go on under another prefix.")
    base = _plain_name(save)
    return base if base not in _taken(ledger) and run.journal.is_free(base) else numbered_folder(ledger, save, identity)


def numbered_folder(ledger: Ledger, save: Save, identity: str, but_not: Collection[str] = ()) -> str:
    taken = _taken(ledger).union(but_not)
    numbered = (f"{_plain_name(save)}-{identity[:8]}{f'-{n}' if n > 1 else ''}" for n in itertools.count(1))
    return next(folder for folder in numbered if folder not in taken)


def _plain_name(save: Save) -> str:
    return names.stem(save.name.rpartition("/")[2]).lstrip(".").encode()[:200].decode(errors="ignore") or "checkpoint"


def _taken(ledger: Ledger) -> set[str]:
    taken = {*ledger.checkpoints, "README.md", *(path.partition("/")[0] for path in ledger.attached)}
    taken.update(entry.place.partition("/")[0] for entry in ledger.checkpoints.values())
    return taken.union(folder for entry in ledger.listed() for folder in entry.bases or ())
