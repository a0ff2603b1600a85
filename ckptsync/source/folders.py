"""Walks a source, and decides of each folder whether it is one save or holds several."""

import contextlib
import functools
import os
import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from ckptsync.source import belongings, fields, layouts, names, series, times
from ckptsync.source.found import File, Found
from ckptsync.source.gathering import Gatherer, Scope
from ckptsync.source.kinds import Kind, Kinds
from ckptsync.source.listing import Folder
from ckptsync.source.loose_files import Seen, Sorting
from ckptsync.source.series import NOWHERE, Place

Below = dict[str, list[Found]]
"""What was found in each subfolder."""


class Walk:
    """Its methods return what may be checkpoints. State and data that have no weights with them go to `strays`."""

    def __init__(self, gatherer: Gatherer, kinds: Kinds) -> None:
        self._gatherer, self._kinds = gatherer, kinds
        self.strays: list[Found] = []

    def source(self, root: Folder, *, is_snapshot: bool) -> list[Found]:
        """`is_snapshot` means that it is a repo's files in a Hub cache."""
        if is_snapshot:
            return [self._gatherer.folder(root, NOWHERE, Scope.EVERYTHING)]
        return self._folder(root, series.place_of(root.path.name))

    def inside(self, folder: Folder, place: Place) -> list[Found]:
        """What the folder holds if it is not one save as a whole."""
        places = series.places(folder.folders, folder.written_at)
        first_stray = len(self.strays)
        below = {name: self._subfolder(subfolder, places[name]) for name, subfolder in folder.folders.items()}
        is_enclosed = bool(layouts.matching(layouts.ENCLOSES, folder.near_files()))
        seen = self._seen(folder)
        sorting = Sorting(seen, enclosed=is_enclosed)
        saves: list[Found] = []
        for bundle in sorting.bundles:
            if not folder.files[bundle.names[0]].is_symlink():
                found = self._gatherer.files(folder, bundle.names, bundle.place)
                (saves if bundle.is_a_save else self.strays).append(found)
        saves = _with_folders_of_their_step(saves, below, folder)
        rest = [*sorting.rest, *(name for name in folder.files if name not in seen and not names.is_weights(name))]
        own = self._gatherer.files(folder, sorting.weights_in_rest) if sorting.weights_in_rest else None
        parts = _parts(own, below, folder, is_enclosed=is_enclosed)
        others = [*saves, *(found for name, founds in below.items() if name not in parts for found in founds)]
        if not (own or parts or is_enclosed or (".metadata" in rest and not others)):
            self._add_strays(folder, rest, seen)
            return others
        # An optimizer's file that a later save has written is not the final model's.
        if own and any(found.saved_at > own.saved_at for found in others):
            later = [name for name in rest if name in seen and seen[name].content.kind is Kind.OPTIMIZER]
            self._add_strays(folder, later, seen)
            rest = [name for name in rest if name not in later]
        self._add_strays(folder, [name for name in rest if name in seen and seen[name].content.kind is Kind.DATA], seen)
        return [
            *others,
            self._final_model(folder, place, rest, below, parts, others, first_stray if is_enclosed else None),
        ]

    def _folder(self, folder: Folder, place: Place) -> list[Found]:
        name = folder.path.name
        is_numbered = bool(place.number and place.number.is_deliberate)
        is_one_model = names.is_plain(name) and layouts.matching(layouts.ONE_MODEL, folder.files)
        if not (is_one_model or layouts.matching(layouts.ARRAY_STORE, folder.files)):
            first_stray = len(self.strays)
            inner = self.inside(folder, place)
            if "=" in name and not folder.folders and folder.files and all("=" in file for file in folder.files):
                # Lightning made the folder from a metric with a slash in it: `epoch=1-val/loss=0.5.ckpt`.
                for found in inner:
                    found.place = found.place if found.number else found.place._replace(number=place.number)
                return inner
            saves = [found for found in inner if found.has_weights]
            if not _is_named_as_a_save(folder, place, saves) or _is_a_run(folder, place, saves):
                return inner
            del self.strays[first_stray:]
        found = self._gatherer.folder(folder, place, Scope.EVERYTHING if is_numbered else Scope.ALL_BUT_LOGS)
        found.is_a_run = not (is_numbered or fields.parse(name).is_only_a_label)
        found.counts_saves = bool(place.number or place.tag)
        return [found]

    def _subfolder(self, folder: Folder, place: Place) -> list[Found]:
        name = folder.path.name
        if not (name.startswith(".") or names.is_temporary(name)):
            return self._folder(folder, place)
        # Trainer's default output folder was long called `tmp_trainer`. A save that is staged has its number.
        could_be_run = re.fullmatch(r"(tmp|temp)[-_]\D+", name)
        return [found for found in self._folder(folder, place) if found.is_numbered] if could_be_run else []

    def _seen(self, folder: Folder) -> dict[str, Seen]:
        """The folder's files but for temporary ones, or none if it has no tensors."""
        contents = {name: self._kinds.of(entry.path) for name, entry in folder.files.items()}
        seen = {}
        for name in contents if any(content.kind > Kind.OTHER for content in contents.values()) else ():
            with contextlib.suppress(OSError):
                if not names.is_temporary(name):
                    seen[name] = Seen(File.of(os.stat(folder.files[name])), contents[name])  # noqa: PTH116
        return seen

    def _add_strays(self, folder: Folder, files: Collection[str], seen: Mapping[str, Seen]) -> None:
        kinds = {name: seen[name].content.kind for name in files if name in seen}
        data = [name for name, kind in kinds.items() if kind is Kind.DATA]
        state = [name for name, kind in kinds.items() if kind > Kind.DATA or belongings.records_progress(name)]
        self.strays += [self._gatherer.files(folder, group) for group in (data, state) if group]

    def _final_model(
        self,
        folder: Folder,
        place: Place,
        files: Sequence[str],
        below: Below,
        parts: Collection[str],
        others: Sequence[Found],
        first_stray: int | None,
    ) -> Found:
        """The model that lies in the folder itself. With `first_stray`, all its subfolders of state are the model's."""
        is_enclosed, is_loose = first_stray is not None, any(f.has_weights or f.is_numbered for f in others)
        empty = [name for name, founds in below.items() if not founds and not name.startswith(".")]
        annexes = [name for name in empty if is_enclosed or re.fullmatch(layouts.ANNEXES, name)]
        # The name of a run's folder says nothing of its final model's step.
        final = self._gatherer.gather(
            folder, files, annexes, NOWHERE if is_loose else place, Scope.THE_MODEL, loose=is_loose
        )
        final = functools.reduce(Found.joined, (found for name in parts for found in below[name]), final)
        taken = {final.path(name) for name in final.all_files} if first_stray is not None else set()
        self.strays[first_stray or 0 :] = [
            stray for stray in self.strays[first_stray or 0 :] if not taken.issuperset(map(stray.path, stray.all_files))
        ]
        if not is_loose:
            with_state = {stray.base for stray in self.strays if stray.has_optimizer}
            rest = [name for name in below if name not in (*annexes, *parts) and folder.path / name not in with_state]
            self._gatherer.leave_out_unrelated(final, rest)
        final.is_a_run = is_loose or not fields.parse(folder.path.name).is_only_a_label or _has_logs(folder)
        final.counts_saves = bool(final.number) and not _has_logs(folder)
        return final


def _is_named_as_a_save(folder: Folder, place: Place, saves: Sequence[Found]) -> bool:
    name = fields.parse(folder.path.name)
    if (place.number and place.number.is_deliberate) or folder.path.name.endswith(".ckpt"):
        return True
    if name.is_only_a_label and not name.is_dated:
        return bool(saves)
    # Runs are numbered and dated too, but they have logs, and few of them count as high as steps do.
    counts_saves = names.says_model(folder.path.name) or (place.has_siblings and (name.is_dated or _is_high(place)))
    return bool(saves and (place.number or name.is_dated) and counts_saves and not _has_logs(folder))


def _is_a_run(folder: Folder, place: Place, saves: Sequence[Found]) -> bool:
    """`checkpoint-5/global_step5` and `step_5/0.pt` are one checkpoint each, and `42/checkpoint-5` is a run."""
    name, own = folder.path.name, place.number.value if place.number else None
    steps = [f for f in saves if f.number and f.base / f.basename != folder.path / name and f.number.value != own]
    steps = [found for found in steps if not (found.base == folder.path and not found.loose)]
    numbers = {found.number.value for found in steps if found.number}
    is_worded = any(re.search("step|iter|epoch", found.basename) for found in steps)
    if steps and not is_worded and min(numbers) <= 1 and series.are_ranks({n - min(numbers) for n in numbers}):
        is_one_burst = times.in_one_burst(file for found in steps for file in found.files.values())
        steps = [] if is_one_burst and not any(names.is_plain(found.basename) for found in steps) else steps
    if names.is_plain(name) or (fields.parse(name).is_only_a_label and not fields.parse(name).is_dated):
        # DeepSpeed and Megatron put a numbered folder of their own inside a checkpoint.
        steps = [found for found in steps if not re.fullmatch(r"(global_step|iter_)\d+", found.basename)]
        if names.is_plain(name):
            worded = [f for f in steps if f.is_numbered and not names.stem(f.basename).isdigit()]
            return len(worded) > 1 or any(names.is_plain(names.stem(found.basename)) for found in worded)
        return bool(steps)
    is_sure = bool(place.number and place.number.is_deliberate) and not name.isdigit()
    has_labels = any(
        found.place.label or fields.parse(found.basename).is_dated
        for found in saves
        if found.base != folder.path or found.basename in folder.files
    )
    return bool(steps) or (has_labels and not is_sure)


def _with_folders_of_their_step(saves: Sequence[Found], below: Below, folder: Folder) -> list[Found]:
    """Joins `lora-000003.safetensors` with `lora-000003-state/`, and `actor_100/` with `critic_100/`.

    What is taken is removed from `below`. `checkpoint-100/` is a checkpoint by itself, whatever is beside it.
    """
    by_key = defaultdict(list)
    for name, found in _whole_folders(below, folder).items():
        if found.number and not (names.is_plain(name) or name.isdigit()):
            by_key[found.place.key].append(found)
    joined = {found.place.key: found for found in saves if found.number}
    for key, founds in by_key.items():
        if key not in joined and not _are_different_networks(founds):
            continue
        first = joined.get(key) or Found(founds[0].name, folder.path, {}, True, founds[0].place)
        joined[key] = functools.reduce(Found.joined, founds, first)
        for found in founds:
            del below[found.basename]
    return [*(found for found in saves if not found.number), *joined.values()]


def _parts(own: Found | None, below: Below, folder: Folder, *, is_enclosed: bool) -> list[str]:
    """The subfolders that make one model with the folder's own weights, or with one another."""

    def is_a_save(found: Found) -> bool:
        return found.is_numbered or _is_high(found.place) or bool(found.place.label or found.place.tag)

    unnumbered = [name for name, founds in below.items() if founds and not any(map(is_a_save, founds))]
    unnumbered = [name for name in unnumbered if not names.is_log_folder(name)]
    if is_enclosed:
        return unnumbered
    founds = {name: found for name, found in _whole_folders(below, folder).items() if name in unnumbered}
    together = [*filter(None, [own]), *founds.values()]
    weights = (found.files[name] for found in together for name in found.at_least(Kind.PRESUMED))
    are_runs = any(_has_logs(folder.folders[name]) for name in founds)
    if _are_different_networks(together) and times.in_one_burst(weights, times.SHORT_PAUSE) and not are_runs:
        return list(founds)
    return [name for name in founds if own and name == f"{names.stem(own.basename)}-state"]


def _whole_folders(below: Below, folder: Folder) -> dict[str, Found]:
    """The subfolders that are one save each."""
    alone = {name: founds[0] for name, founds in below.items() if len(founds) == 1}
    return {name: f for name, f in alone.items() if not f.loose and f.has_weights and f.base.parent == folder.path}


def _are_different_networks(founds: Sequence[Found]) -> bool:
    return len({found.tensor_names for found in founds}) == len(founds) > 1


def _is_high(place: Place) -> bool:
    return bool(place.number and place.number.value >= 10)


def _has_logs(folder: Folder) -> bool:
    return any(names.is_log(path.rpartition("/")[2]) for path in folder.near_files())
