"""Sorts the files that lie side by side in one folder into saves. It is pure."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from ckptsync.model import naming
from ckptsync.source import times
from ckptsync.source.discover import model_files, names, series
from ckptsync.source.discover.found import FileStat
from ckptsync.source.discover.kinds import Content, Kind
from ckptsync.source.discover.series import NOWHERE, Place
from ckptsync.util import text

_KERAS_SHARD = re.compile(r"_(\d{5})(?=\.weights\.h5$)")


class Seen(NamedTuple):
    """One file."""

    file: FileStat
    content: Content


class Bundle(NamedTuple):
    """Files that belong together, the likeliest to be the model first."""

    place: Place
    names: list[str]
    is_a_save: bool
    """False for state or data that has no weights with it here."""


class Sorting:
    """`bundles` has the files that a number, a date or a label ties together, and `rest` the others.

    `enclosed` means that a trainer's own file shows the folder to be one save.
    """

    def __init__(self, files: Mapping[str, Seen], *, enclosed: bool) -> None:
        self._files, self._enclosed = files, enclosed
        self._families = series.families(files)
        self._weights = self._likely_weights()
        by_key: dict[object, list[str]] = defaultdict(list)
        places = self._places()
        for name in sorted(files, key=self._likeness, reverse=True):
            by_key[places[name].key].append(name)
        self.rest = by_key.pop(NOWHERE.key, [])
        self.bundles = [bundle for group in by_key.values() for bundle in self._bundles(places[group[0]], group)]
        self.bundles += self._lone_files()
        taken = {name for bundle in self.bundles for name in bundle.names}
        self.rest = [name for name in files if name not in taken]
        self.weights_in_rest = [name for name in self.rest if name in self._weights]

    def _likely_weights(self) -> set[str]:
        """A file is judged with its series, so that one which is torn or ruined is still a save."""
        kinds = [max(self._kind(name) for name in family) for family in self._families]
        likeliest = max([*kinds, Kind.PRESUMED])
        return {
            name
            for family, kind in zip(self._families, kinds, strict=True)
            if kind is likeliest or (kind is Kind.PRESUMED and _is_named_as_weights(family[0]))
            for name in family
        }

    def _places(self) -> dict[str, Place]:
        def spelled_out(name: str) -> str:
            is_shard = _KERAS_SHARD.sub("_00000", name) in self._files
            return _KERAS_SHARD.sub(r"_shard\1", name) if is_shard else name

        spelling = {spelled_out(name): name for name in self._files}
        by_spelling = series.places(spelling, lambda name: self._files[spelling[name]].file.mtime_ns / 1e9)
        places = {spelling[name]: place for name, place in by_spelling.items()}
        unnumbered = [name for name in self._weights if places[name].key == NOWHERE.key]
        of_parts = [family for family in self._families if self._numbers_parts(family, places, unnumbered)]
        parts = {name for family in of_parts for name in family}
        saves = {places[name].key for name in self._weights - parts}
        # `optim_1.pt` stays with `model_1.pt`.
        return places | {name: Place(label=places[name].label) for name in parts if places[name].key not in saves}

    def _numbers_parts(self, family: Sequence[str], places: Mapping[str, Place], unnumbered: Collection[str]) -> bool:
        """Whether small numbers tell networks apart, as in `critic1.pt` and `critic2.pt` beside `actor.pt`."""
        numbers = [places[name].number for name in family]
        if not all(n and n.value < 10 and (not n.is_deliberate or (n.is_step and len(family) == 1)) for n in numbers):
            return False
        if self._enclosed:
            return True
        models = {self._files[name].content.model for name in family}
        others = [name for name in unnumbered if self._files[name].content.model not in models]
        return self._together(family) and (
            len(models) == len(family) > 1 or any(self._together([*family, other]) for other in others)
        )

    def _bundles(self, place: Place, group: Sequence[str]) -> Iterator[Bundle]:
        weights = [name for name in group if name in self._weights]
        tensors = [name for name in group if name in self._weights or self._kind(name) > Kind.OTHER]

        def is_written_with_it(name: str) -> bool:
            if model_files.is_companion(name, tensors):
                return True
            is_tied = place.number or place.tag or name.endswith(".json")
            # A picture or a table may have the number by chance.
            is_the_trainers = name.endswith((".json", ".yaml", ".yml")) or not names.is_document(name)
            return bool(is_tied) and is_the_trainers and self._together([tensors[0], name])

        if not place.number and self._are_separate_saves(weights):
            yield from (Bundle(place, self._with_companions(name, group), True) for name in weights)
        elif tensors:
            main_first = sorted(tensors, key=lambda name: name not in weights)
            others = [name for name in group if name not in tensors and is_written_with_it(name)]
            yield Bundle(place, main_first + others, bool(weights))

    def _lone_files(self) -> list[Bundle]:
        """Those of the rest that are a checkpoint each, and not the weights of a model that the folder holds."""
        weights = [name for name in self.rest if name in self._weights]
        has_state = any(self._kind(name) >= Kind.OPTIMIZER for name in self.rest if name not in weights)
        is_alone = len(weights) == 1 and names.says_save(weights[0]) and not has_state
        if self._enclosed or not (is_alone or self._are_separate_saves(weights)):
            return []
        return [Bundle(NOWHERE, self._with_companions(name, self.rest), True) for name in weights]

    def _are_separate_saves(self, weights: Sequence[str]) -> bool:
        """Whether they are one model at several moments, as `best_loss.pt` and `best_acc.pt` are."""
        models = {self._files[name].content.model for name in weights}
        stems = {naming.parse(names.stem(name)).pattern for name in weights}
        if len(weights) < 2 or len(models) > 1 or len(stems) < len(weights):
            return False
        return not self._together(weights) or all(text.mentions_a_metric(n) or names.says_save(n) for n in weights)

    def _with_companions(self, name: str, group: Collection[str]) -> list[str]:
        return [name, *(other for other in group if other != name and model_files.is_companion(other, [name]))]

    def _together(self, group: Collection[str]) -> bool:
        return times.in_one_burst(self._files[name].file for name in group)

    def _kind(self, name: str) -> Kind:
        return self._files[name].content.kind

    def _likeness(self, name: str) -> tuple[object, ...]:
        """It gives the same order in each save of a series, so that all are named alike."""
        first_letters = [-ord(letter) for letter in name]
        return self._kind(name), names.says_model(name), self._files[name].file.size.bit_length(), first_letters


def _is_named_as_weights(name: str) -> bool:
    return names.says_model(name) or naming.parse(names.stem(name)).is_only_a_label
