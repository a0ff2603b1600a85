"""Uploads a checkpoint's files, packed or as they are, and keeps those that later ones can be packed against."""

import contextlib
from collections.abc import Callable, Collection, Mapping
from pathlib import Path

from ckptsync.errors import Error, NeedsPerson
from ckptsync.formats import Torn
from ckptsync.hub import Control, ToPack, Vanished
from ckptsync.model import packs
from ckptsync.model.manifest import Base, Payload, Save
from ckptsync.model.record import Damaged
from ckptsync.packing.layout import Layout, layouts
from ckptsync.run.run import Run
from ckptsync.source.candidate import Files
from ckptsync.source.spool import Spool

Arrived = Callable[[str, Payload], None]


class Sender:
    """Belongs to one checkpoint. With no `spool`, each of its packs stands alone."""

    def __init__(self, run: Run, save: Save, files: Files, spool: Spool | None = None) -> None:
        self._run, self._save, self._files, self._spool = run, save, files, spool

    def send(
        self, names: Collection[str], control: Control, arrived: Arrived, *, pack: bool, afresh: bool = False
    ) -> dict[str, Payload]:
        """`afresh` relies on nothing that the Hub is thought to have, be it a chunk or a base."""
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
            sent = self._run.store.upload(files, control, lambda name, p: arrived(name, with_base(name, p)), afresh)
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

    def _offered(self) -> dict[Path, tuple[Base, Layout]]:
        """The bases that both this disk and the Hub have, unless it is time for new ones."""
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
        if not (has_xet := self._run.store.transfers.has_xet("write")):
            if is_a_repair:
                raise NeedsPerson(f"{self._save.name} is packed, so its repair needs Xet; unset HF_HUB_DISABLE_XET.")
            self._run.log.warning("not packed", checkpoint=self._save.name, cause="--pack needs Xet, which is off")
        return has_xet
