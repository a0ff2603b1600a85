"""Tells which folders and files under a source are checkpoints. It reads names and sizes, and no contents."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from ckptsync.model.destination import storable
from ckptsync.source import aliases, layouts, names
from ckptsync.source.found import File, Found
from ckptsync.source.listing import Folder, Listing


class Discovery:
    """One look at a source."""

    def __init__(self, source: Path, exclude: Collection[str], attached: Collection[Path], weights_only: bool) -> None:
        self._root = source.resolve()
        self._listing = Listing(self._root, exclude, attached, weights_only)
        self.notes = self._listing.notes
        """What was passed over, and why."""

    def run(self) -> list[Found]:
        if self._root.is_file():
            name = self._root.name
            files = {name: File.of(self._root.stat())}
            founds = [Found(name, self._root.parent, files, True, names.number(names.stem(name)))]
        else:
            founds = self._classify(self._listing.read(self._root))
            _link_siblings(founds)
            founds = aliases.without_links(list(self._plausible(founds)))
        for found in founds:
            if not all(map(storable, found.name.replace("\\", "-").split("/"))):
                found.problem = "the Hub cannot store its name; rename it, or --exclude it"
        return founds

    def _classify(self, folder: Folder) -> list[Found]:
        gather, number = self._listing.gather, names.number(folder.path.name)
        numbered = number is not None and number.is_deliberate
        if names.is_plain(folder.path.name) and layouts.matching(layouts.ONE_MODEL, folder.files):
            return [gather(folder, folder.files, folder.folders, loose=False, numbered=True)]
        inside = [found for subfolder in folder.folders.values() for found in self._below(subfolder)]
        lone, rest = self._lone_files(folder)
        models = [found for found in inside + lone if found.has_weights]
        encloses = bool(layouts.matching(layouts.ENCLOSES, folder.near_files()))
        if (encloses or _is_named_as_one(folder, models)) and not _is_run(folder, models):
            return [gather(folder, folder.files, folder.folders, loose=False, numbered=numbered)]
        if not (encloses or any(map(names.is_weights, rest)) or ".metadata" in rest):
            data = list(filter(names.is_data, rest))
            return inside + lone + ([gather(folder, data, (), loose=True)] if data else [])
        holding = {found.base.relative_to(folder.path).parts[0] for found in inside if found.is_numbered}
        if not (models or holding):
            return [gather(folder, rest, folder.folders, loose=False)]
        # A final model, saved in the run folder itself, whose name says nothing of its step.
        parts = [n for n in folder.folders if n not in holding and (encloses or re.fullmatch(layouts.ANNEXES, n))]
        final = gather(folder, rest, parts, loose=True)
        final.number = None
        return [*(f for f in inside if f.base.relative_to(folder.path).parts[0] not in parts), *lone, final]

    def _below(self, folder: Folder) -> list[Found]:
        name = folder.path.name
        if not (name.startswith(".") or names.is_temporary(name)):
            return self._classify(folder)
        # Trainer's default output folder was long called `tmp_trainer`. A save that is staged has its number.
        could_be_run = re.fullmatch(r"(tmp|temp)[-_]\D+", name)
        return [found for found in self._classify(folder) if found.is_numbered] if could_be_run else []

    def _lone_files(self, folder: Folder) -> tuple[list[Found], list[str]]:
        """The checkpoints that are single files or same-numbered sets of files, and the folder's other files."""
        one_model = bool(layouts.matching(layouts.ONE_MODEL, folder.files))
        groups: dict[str | int, list[str]] = defaultdict(list)
        rest = []
        for name in folder.files:
            number = names.number(names.stem(name))
            # Beside a model, `optimizer_1.bin` is part of the same save and not the checkpoint of step 1.
            counts = number and (number.is_deliberate or not one_model or re.search(r"\d\d", name))
            if names.is_temporary(name):
                rest.append(name)
            elif names.is_self_contained(name) if counts else names.stands_alone(name) and not one_model:
                groups[name].append(name)
            elif number and counts:
                groups[number.value].append(name)
            else:
                rest.append(name)
        lone = []
        for group in groups.values():
            main = min(filter(names.is_weights, group), key=names.is_only_optimizer, default=None)
            if not main:
                rest += group
            elif not folder.files[main].is_symlink():
                found = self._listing.gather(folder, group, (), loose=True)
                found.name = self._listing.relative(folder.path / main)
                # `500/ckpt.pt` has its number in the folder's name, but that may also be a seed or a job's id.
                inherited = found.number._replace(is_step=False) if found.number and found.is_numbered else None
                found.number = names.number(names.stem(main)) or inherited
                lone.append(found)
        return lone, [name for name in rest if not (names.is_temporary(name) and names.is_weights(name))]

    def _plausible(self, founds: Sequence[Found]) -> Iterator[Found]:
        """Outputs are numbered by step too, and would hold up a push or displace a checkpoint."""
        aside = {found.name: self._side_folder(found) for found in founds}
        has_others = any(found.has_weights and not aside[found.name] for found in founds)
        for found in founds:
            weights = [path for path in found.excluded if names.is_model(path)]
            unwanted = [p for p in weights if self._listing.is_excluded(p, self._listing.relative(found.base / p))]
            if unwanted and not (found.has_weights if found.loose else found.files):
                continue
            if found.has_weights or found.problem:
                plausible = not (aside[found.name] and has_others)
            else:
                begun = found.sibling or found.temporary or not has_others
                plausible = bool(begun) and not (found.loose or aside[found.name])
            if plausible:
                yield found
            elif suspect := next(filter(names.could_be_weights, found.files), None):
                where = aside[found.name] or self._listing.relative(found.base / suspect)
                self.notes.add(f"{where} does not look like a model; if it is one, give it as the source")

    def _side_folder(self, found: Found) -> str | None:
        if found.has_weights and re.search("checkpoint|ckpt", found.name):
            return None
        segments = self._listing.relative(found.base).split("/")
        depth = next((depth for depth, name in enumerate(segments, 1) if names.is_side_folder(name)), 0)
        return "/".join(segments[:depth]) or None


def _is_named_as_one(folder: Folder, models: Sequence[Found]) -> bool:
    name, number = folder.path.name, names.number(folder.path.name)
    if name.isdigit() and models:
        # As likely a seed or a job's id, unless its files are plainly the pieces of one save.
        apart = any(f.is_one_file and not (f.number and not f.is_numbered and f.number.value < 10) for f in models)
        return bool(number) and not apart and any(map(names.is_weights, folder.near_files()))
    if "=" in name and not folder.folders and folder.files and all("=" in file for file in folder.files):
        # Lightning made the folder from a metric with a slash in it: `epoch=1-val/loss=0.5.ckpt`.
        return False
    labelled = re.fullmatch(r"last|latest|best|final", name) and any(map(names.is_weights, folder.files))
    return bool((number and number.is_deliberate) or labelled or name.endswith(".ckpt"))


def _is_run(folder: Folder, models: Sequence[Found]) -> bool:
    """`checkpoint-5/global_step5` and `step_5/0.pt` are one checkpoint each, and `42/checkpoint-5` is a run."""
    number, steps = names.number(folder.path.name), [found for found in models if found.is_numbered]
    if names.is_plain(folder.path.name) or "_CHECKPOINT_METADATA" in folder.files:
        steps = [found for found in steps if not re.fullmatch(r"(global_step|iter_)?\d+", names.stem(found.basename))]
    return any(not (found.loose and number and found.number and found.number.value == number.value) for found in steps)


def _link_siblings(founds: Sequence[Found]) -> None:
    series = defaultdict(list)
    for found in founds:
        if found.number:
            series[found.name.rpartition("/")[0], names.pattern(found.basename)].append(found)
    for members in series.values():
        members.sort(key=lambda found: found.number or ())
        sibling = next((found for found in members if found.has_weights), None)
        for found in members:
            found.sibling = None if found is sibling else sibling
            sibling = found if found.has_weights else sibling
