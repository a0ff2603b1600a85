"""Walks a source, and decides of each folder whether it is one save or holds several."""

import contextlib
import functools
import os
import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from ckptsync.formats import dcp
from ckptsync.model import naming
from ckptsync.source import times, trainers
from ckptsync.source.discover import model_files, names, series
from ckptsync.source.discover.found import FileStat, Found
from ckptsync.source.discover.gathering import Gatherer, Scope
from ckptsync.source.discover.kinds import Kind, Kinds
from ckptsync.source.discover.listing import Folder
from ckptsync.source.discover.loose_files import Seen, Sorting
from ckptsync.source.discover.series import NOWHERE, Place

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
        below = {name: self._subfolder(subfolder, places[name]) for name, subfolder in folder.folders.items()}
        seen = self._seen(folder)
        sorting = Sorting(seen, enclosed=_is_enclosed(folder))
        saves = _with_folders_of_their_step(self._saves_among_files(folder, sorting), below, folder)
        saves += _across_roles(below, folder)
        own = self._gatherer.files(folder, sorting.weights_in_rest) if sorting.weights_in_rest else None
        parts = _parts(own, below, folder)
        others = [*saves, *(found for name, founds in below.items() if name not in parts for found in founds)]
        rest = [*sorting.rest, *(name for name in folder.files if name not in seen and not names.is_weights(name))]
        kinds = {name: seen[name].content.kind for name in sorting.rest}
        if not (own or parts or _is_enclosed(folder) or (any(map(dcp.METADATA.fullmatch, rest)) and not others)):
            # `optim_100/` is of step 100, but the number of a run's folder says nothing of the state in it.
            self._add_strays(folder, kinds, NOWHERE if others or not place.number else place)
            return others
        # An optimizer's file that a later save has written is not the final model's.
        is_outdated = own and any(found.saved_at > own.saved_at for found in others)
        later = {name: kind for name, kind in kinds.items() if is_outdated and kind is Kind.OPTIMIZER}
        self._add_strays(folder, later | {name: kind for name, kind in kinds.items() if kind is Kind.DATA}, NOWHERE)
        files = [name for name in rest if name not in later]
        return [*others, self._final_model(folder, place, files, below, parts, others)]

    def _saves_among_files(self, folder: Folder, sorting: Sorting) -> list[Found]:
        saves: list[Found] = []
        for bundle in sorting.bundles:
            # A link with no number is another name for a save, which `one_save.py` will see.
            is_a_name = len(bundle.names) == 1 and bundle.is_a_save and not bundle.place.number
            if is_a_name or not folder.files[bundle.names[0]].is_symlink():
                found = self._gatherer.files(folder, bundle.names, bundle.place)
                (saves if bundle.is_a_save else self.strays).append(found)
        return saves

    def _folder(self, folder: Folder, place: Place) -> list[Found]:
        name = folder.path.name
        is_numbered = bool(place.number and place.number.is_deliberate)
        is_one_model = names.is_plain(name) and trainers.matching(trainers.ONE_MODEL, folder.files)
        if not (is_one_model or trainers.matching(trainers.ARRAY_STORE, folder.files)):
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
        found.is_a_run = not (is_numbered or naming.parse(name).is_only_a_label)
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
                    seen[name] = Seen(FileStat.of(os.stat(folder.files[name])), contents[name])  # noqa: PTH116
        return seen

    def _add_strays(self, folder: Folder, kinds: Mapping[str, Kind], place: Place) -> None:
        data = [name for name, kind in kinds.items() if kind is Kind.DATA]
        state = [name for name, kind in kinds.items() if kind > Kind.DATA or model_files.records_progress(name)]
        self.strays += [self._gatherer.files(folder, group, place) for group in (data, state) if group]

    def _final_model(
        self,
        folder: Folder,
        place: Place,
        files: Sequence[str],
        below: Below,
        parts: Collection[str],
        others: Sequence[Found],
    ) -> Found:
        """The model that lies in the folder itself, with the subfolders that are its `parts`, beside `others`."""
        is_enclosed, is_loose = _is_enclosed(folder), any(found.has_weights or found.is_numbered for found in others)
        without_saves = [name for name, founds in below.items() if not founds and not name.startswith(".")]
        annexes = [name for name in without_saves if is_enclosed or re.fullmatch(trainers.ANNEXES, name)]
        # The name of a run's folder says nothing of its final model's step.
        place = NOWHERE if is_loose or _has_logs(folder) else place
        final = self._gatherer.gather(folder, files, annexes, place, Scope.THE_MODEL, loose=is_loose)
        final = functools.reduce(Found.joined, (found for name in parts for found in below[name]), final)
        if is_enclosed:
            taken = {final.path(name) for name in final.all_files}
            self.strays[:] = [stray for stray in self.strays if not taken.issuperset(map(stray.path, stray.all_files))]
        if not is_loose:
            with_state = {stray.base for stray in self.strays if stray.has_optimizer}
            rest = [name for name in below if name not in (*annexes, *parts) and folder.path / name not in with_state]
            self._gatherer.leave_out_unrelated(final, rest)
        final.is_a_run = is_loose or not naming.parse(folder.path.name).is_only_a_label or _has_logs(folder)
        final.counts_saves = bool(final.number)
        return final


def _is_enclosed(folder: Folder) -> bool:
    """Whether a trainer's own file shows it to be one save, subfolders and all."""
    return bool(trainers.matching(trainers.ENCLOSES, folder.near_files()))


def _is_named_as_a_save(folder: Folder, place: Place, saves: Sequence[Found]) -> bool:
    name = naming.parse(folder.path.name)
    if folder.path.name.endswith(".ckpt"):
        return True
    if place.number and place.number.is_deliberate:
        # `sft-3epochs/` with a log in it is a run that is named after its length.
        is_sure = names.is_plain(folder.path.name) or folder.path.name.isdigit() or names.says_model(folder.path.name)
        return is_sure or not any(map(names.is_log, folder.files)) or (place.has_siblings and _is_high(place))
    if name.is_only_a_label and not name.is_dated:
        return bool(saves)
    # Runs are numbered and dated too, but they have logs, and few of them count as high as steps do.
    counts_saves = names.says_model(folder.path.name) or (place.has_siblings and (name.is_dated or _is_high(place)))
    return bool(saves and (place.number or name.is_dated) and counts_saves and not _has_logs(folder))


def _is_a_run(folder: Folder, place: Place, saves: Sequence[Found]) -> bool:
    """`checkpoint-5/global_step5` and `step_5/0.pt` are one checkpoint each, and `42/checkpoint-5` is a run."""
    name = folder.path.name
    inner = [found for found in saves if (found.base, found.basename) != (folder.path, name)]
    steps = [found for found in inner if _has_a_step_of_its_own(found, name, place)]
    steps = [] if _are_ranks(steps) else steps
    is_label = naming.parse(name).is_only_a_label and not naming.parse(name).is_dated
    if is_label and any(naming.parse(found.basename).is_dated for found in inner):
        return True
    if names.is_plain(name) or is_label:
        steps = [found for found in steps if not re.fullmatch(trainers.INNER_FOLDER, found.basename)]
        worded = [found for found in steps if found.is_numbered and not names.stem(found.basename).isdigit()]
        return bool(steps) if is_label else len(worded) > 1 or any(_is_plain(found) for found in worded)
    is_surely_a_save = bool(place.number and place.number.is_deliberate) and not name.isdigit()
    has_labels = any(found.place.label or naming.parse(found.basename).is_dated for found in inner)
    return bool(steps) or (has_labels and not is_surely_a_save)


def _has_a_step_of_its_own(found: Found, parent: str, place: Place) -> bool:
    if not (found.number and place.number and found.number.value == place.number.value):
        return bool(found.number)
    # The run `max_steps7/` ends with `step_7/`.
    is_own_folder = not (found.loose or re.fullmatch(trainers.INNER_FOLDER, found.basename))
    return is_own_folder and _is_plain(found) and not names.is_plain(parent)


def _are_ranks(founds: Sequence[Found]) -> bool:
    """Whether they count from 0 or 1 with no word for a step, and were written together."""
    numbers = {found.number.value for found in founds if found.number}
    if not numbers or any(re.search("step|iter|epoch", f.basename) or names.is_plain(f.basename) for f in founds):
        return False
    return series.are_ranks(numbers) and times.in_one_burst(file for found in founds for file in found.files.values())


def _is_plain(found: Found) -> bool:
    return names.is_plain(names.stem(found.basename))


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


def _across_roles(below: Below, folder: Folder) -> list[Found]:
    """Joins `actor/step_5` with `critic/step_5`, and removes them from `below`. Under other names they are two runs."""
    roles = [name for name, founds in below.items() if re.fullmatch(trainers.ROLES, name) and founds]
    if len(roles) < 2 or not all(found.number for name in roles for found in below[name]):
        return []
    joined: dict[object, Found] = {}
    for found in (found for name in roles for found in below.pop(name)):
        first = joined.get(found.place.key) or Found(found.name, folder.path, {}, True, found.place)
        joined[found.place.key] = first.joined(found)
    return list(joined.values())


def _parts(own: Found | None, below: Below, folder: Folder) -> list[str]:
    """The subfolders that make one model with the folder's own weights, or with one another."""

    def is_a_save(found: Found) -> bool:
        return found.is_numbered or _is_high(found.place) or bool(found.place.label or found.place.tag)

    unnumbered = [name for name, founds in below.items() if founds and not any(map(is_a_save, founds))]
    unnumbered = [name for name in unnumbered if not names.is_log_folder(name)]
    if _is_enclosed(folder):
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
