"""Sets a checkpoint's summary beside the last good one's, tensor by tensor. `signs/` says what the changes mean."""

import math
import re
import statistics
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from ckptsync.model.entry import Entry
from ckptsync.model.summary import (
    MAX_HISTORY,
    Drift,
    Past,
    Row,
    Summary,
    common_buckets,
    file_pattern,
    plain_name,
    rounded,
    samples_of,
    shared_names,
)

UNRELATED, RELATED, STEADY = 0.25, 0.5, 0.7
"""Correlations: of weights that have nothing in common, that are plainly akin, and that a run can be judged by."""
FARTHEST = 10
"""History says nothing about saves that are over this many times as far apart as those before."""
OPTIMIZER_STEP = "optimizer step"

_FEWEST_SAMPLES, _FEWEST_ZEROS = 64, 256
_SMALL_PEAK, SMALL_RMS = 0.1, 0.005
"""Growth is counted from here at least, since what starts at zero grows by any factor."""
_FADING = 0.7
_MOST_CHECKSUMS = 96
_RENAMED = re.compile(r"_(orig|mask|[guv])$|parametrizations\.|\.original\d*$|base_layer\.")
"""What torch's pruning, weight norm and spectral norm, and PEFT's wrappers, add to a tensor's name."""


class Summarised(NamedTuple):
    """A checkpoint, with its summary."""

    entry: Entry
    summary: Summary


@dataclass(frozen=True)
class Pair:
    """One tensor in both checkpoints."""

    old: Row
    new: Row
    past: Past

    @cached_property
    def samples(self) -> tuple[Sequence[int], Sequence[int]]:
        """Those from the same places. A constant tensor has none."""
        before, after = samples_of(self.old), samples_of(self.new)
        if self.old.layout != self.new.layout or not (most := min(len(before), len(after))):
            return (), ()
        return samples_of(self.old, most), samples_of(self.new, most)

    @cached_property
    def correlation(self) -> float | None:
        try:
            return statistics.correlation(*self.samples)
        except statistics.StatisticsError:
            return None

    @property
    def turn(self) -> float | None:
        return None if self.correlation is None else math.acos(max(-1, min(self.correlation, 1)))

    @property
    def is_unchanged(self) -> bool:
        """Bit for bit."""
        return self.old.values.checksum == self.new.values.checksum != 0 and self.old.values == self.new.values

    @property
    def is_scalable(self) -> bool:
        """Whether their sizes can be compared. Quantised weights are scaled to fill their type."""
        old, new = self.old, self.new
        return old.kind == new.kind and old.dtype.startswith("float8") == new.dtype.startswith("float8")

    @property
    def peak_growth(self) -> float:
        return self.new.values.peak / max(self.old.values.peak, _SMALL_PEAK) if self.is_scalable else 1

    @property
    def scaling(self) -> float:
        before, after = self.old.values.rms, self.new.values.rms
        if after > before or before < SMALL_RMS:
            return max(1, after / max(before, SMALL_RMS))
        return max(after / before, 1e-30)

    @property
    def has_gone_blank(self) -> bool:
        return (
            self._was_alive
            and self.new.blank > self.old.blank
            and (self.new.kind == "matrix" or not self.new.values.faded)
        )

    @property
    def new_zeros(self) -> int:
        """How many values have become stretches of zeros, if that is many."""
        gained = self.new.values.zeros - self.old.values.zeros
        return gained if self._was_alive and gained >= max(_FEWEST_ZEROS, 2 * self.old.values.zeros) else 0

    @property
    def _was_alive(self) -> bool:
        old, new = self.old, self.new
        # A tensor that was resized may have new rows of zeros, but not only those.
        if "other" in (old.kind, new.kind) or (old.layout != new.layout and new.blank < new.pieces):
            return False
        # Weight decay takes a bias that gets no gradient to denormals, and a cast then takes those to zero.
        return old.values.rms > (1e-4 if new.kind == "matrix" else 0.01)

    def next_past(self) -> Past:
        past, turn = self.past, self.turn
        is_reset = turn is not None and past.turn is not None and turn > max(math.acos(RELATED), 2 * past.turn)
        return Past(
            turn=None if turn is None else round(max(turn, _FADING * (past.turn or 0)), 2),
            growth=float(
                f"{min(max(self.peak_growth, self.scaling, 1 / self.scaling, past.growth**_FADING), 1e100):.2g}"
            ),
            moves=0 if self.is_unchanged else min(past.moves + 1, MAX_HISTORY),
            was_zeroed=past.was_zeroed or self.has_gone_blank or bool(self.new_zeros),
            was_reset=past.was_reset or is_reset,
        )


@dataclass(frozen=True)
class Comparison:
    """A new checkpoint beside the last good one."""

    good: Summarised
    new: Summarised
    steps: int | None = None
    """Its distance from the save just before it, good or not."""
    is_under_suspicion: bool = False
    """It or the save before it is suspect. Distance then earns no leeway, so that a lasting fault stays."""
    earlier: Sequence[Entry] = ()
    """The saves that led up to it and are not bad or suspect, the oldest first. Those that were removed count too."""

    @cached_property
    def is_same_model(self) -> bool:
        """Like names suffice if its weights are akin, or if it has the sizes and all the names or training went on."""
        before, after = self.good.summary, self.new.summary
        if not (before.rows and after.rows) or shared_names(before, after) < 0.5:
            return False
        same_names = before.names == after.names
        if (self.correlation or 0) > RELATED:
            return True
        if 2 * sum(0.9 < p.new.elements / (p.old.elements or 1) < 1.1 for p in self.pairs) >= len(self.pairs):
            return same_names or self.goes_on
        # A save that has lost values is a ruined one, and a model may grow as it is trained.
        return same_names and self.goes_on

    def next_summary(self) -> Summary:
        """The new one's, with the history that the save after it is judged by."""
        before, after = self.good.summary, self.new.summary
        if not self.is_same_model:
            return after
        # The same weights saved twice show nothing about how the run changes.
        is_repeat = self.new.entry.replaces or (self.is_frozen and not self.is_next_save)
        pasts = {p.new.name: p.past if is_repeat else p.next_past() for p in self.pairs if p.new.kind != "other"}
        return after.replace(
            rows=[row._replace(past=pasts.get(row.name)) for row in after.rows],
            history=before.history if is_repeat else (*before.history, self._drift)[-MAX_HISTORY:],
        )

    @property
    def _drift(self) -> Drift:
        return Drift(
            steps=self.steps,
            correlation=None if self.correlation is None else rounded(self.correlation),
            lowest_correlation=rounded(min((pair.correlation or 0 for pair in self.correlated), default=0)),
            scaling=rounded(max(self.scaling, 1 / self.scaling)),
            peak_growth=rounded(max([1, *(pair.peak_growth for pair in self.learned)])),
            gained_zeros=any(pair.has_gone_blank or pair.new_zeros for pair in self.pairs),
            loss_before=None,
            probe_growth=self.probe_growth and rounded(self.probe_growth),
            checksums=tuple(mark_of(pair.old) for pair in self.watched),
            optimizer_steps=self.change_in(OPTIMIZER_STEP),
        )

    @cached_property
    def pairs(self) -> list[Pair]:
        before, after = self.rows
        # Format 2 has a past for the whole model, and none for each tensor.
        usual = Past()
        if self.good.summary.format < 3 and (drift := next(reversed(self.history), None)):
            turn = math.acos(max(-1, min(drift.lowest_correlation or 0, 1)))
            usual = Past(turn, min(drift.peak_growth, 1e100), 1, drift.gained_zeros)
        return [Pair(old, after[key], old.past or usual) for key, old in before.items() if key in after]

    @cached_property
    def rows(self) -> tuple[dict[object, Row], dict[object, Row]]:
        buckets = common_buckets(self.good.summary, self.new.summary)
        return self.good.summary.by_key(buckets), self.new.summary.by_key(buckets)

    @cached_property
    def learned(self) -> list[Pair]:
        return [pair for pair in self.pairs if "other" not in (pair.old.kind, pair.new.kind)]

    @cached_property
    def bulk(self) -> list[Pair]:
        """Those of the kind that has most of the weights, unless constant. ZeRO and FSDP flatten them into vectors."""
        kind = max(("matrix", "vector"), key=lambda kind: sum(p.new.elements for p in self.pairs if p.new.kind == kind))
        return [pair for pair in self.learned if pair.new.kind == kind and pair.old.values.samples]

    @cached_property
    def correlated(self) -> list[Pair]:
        return [pair for pair in self.bulk if pair.correlation is not None]

    @cached_property
    def watched(self) -> list[Pair]:
        """The matrices whose checksums the history keeps. They are the same ones in each save."""
        known = (pair for pair in self.bulk if pair.old.values.checksum)
        return sorted(known, key=lambda pair: pair.old.layout)[:_MOST_CHECKSUMS]

    @cached_property
    def correlation(self) -> float | None:
        """The median tensor's. A few samples can correlate by chance, and give none."""
        pairs = [pair for pair in self.correlated if not pair.new.is_average]
        is_telling = sum(len(pair.samples[0]) for pair in pairs) >= _FEWEST_SAMPLES
        return _median_by_size([(pair.correlation or 0, pair) for pair in pairs]) if is_telling else None

    @cached_property
    def scaling(self) -> float:
        """By what factor the median tensor grew."""
        pairs = [pair for pair in self.bulk if pair.is_scalable and not pair.new.is_average]
        return _median_by_size([(pair.scaling, pair) for pair in pairs]) if pairs else 1

    @cached_property
    def is_frozen(self) -> bool:
        """Whether all of the model's weights are bit for bit the same."""
        own = [pair for pair in self.learned if not pair.new.is_average]
        is_all = len(self.pairs) == len(self.rows[1]) and not self.new.summary.is_partial
        return is_all and bool(own) and all(pair.is_unchanged for pair in own)

    @cached_property
    def lacking(self) -> list[tuple[Row, int]]:
        """The learned tensors that are gone, each row with how many. Those that only have new names do not count."""
        before, after = ({k: r for k, r in rows.items() if self.is_next_save or not r.is_average} for rows in self.rows)
        if sum(row.elements for row in after.values()) >= sum(row.elements for row in before.values()):
            return []
        learned = {key: row for key, row in before.items() if row.kind != "other"}
        if not common_buckets(self.good.summary, self.new.summary):
            stems = {_RENAMED.sub("", str(key)) for key in after.keys() - before.keys()}
            return [(row, 1) for k, row in learned.items() if k not in after and _RENAMED.sub("", str(k)) not in stems]
        gone = ((row, row.pieces - (after[key].pieces if key in after else 0)) for key, row in learned.items())
        return [(row, count) for row, count in gone if count > 0]

    def change_in(self, figure: str) -> float | None:
        before, after = (point.summary.figures.get(figure) for point in (self.good, self.new))
        return None if before is None or after is None else after - before

    @property
    def probe_growth(self) -> float | None:
        before, after = self.good.entry.probe, self.new.entry.probe
        is_same_text = before and after and before.tokens_hash == after.tokens_hash
        return after.loss / before.loss if before and after and is_same_text and before.loss else None

    @property
    def name(self) -> str:
        return self.good.entry.name

    @property
    def history(self) -> Sequence[Drift]:
        return self.good.summary.history

    @property
    def stretch(self) -> float:
        """How many times as far apart the two are as the two before them. It is infinite with no history."""
        if not self.history:
            return math.inf
        usual = self.history[-1].steps
        return max(1, self.steps / usual) if self.steps and usual and not self.is_under_suspicion else 1

    @property
    def went_back(self) -> bool:
        return self.new.entry.order.step < self.good.entry.order.step

    @property
    def goes_on(self) -> bool:
        return self.new.entry.order.generation == self.good.entry.order.generation and not self.went_back

    @property
    def is_no_farther_than_it_came(self) -> bool:
        return self.goes_on and self.steps is not None and self.steps <= self.good.entry.order.step

    @property
    def is_next_save(self) -> bool:
        """Whether it is a later save of the same series, and no export, final model or other name of one."""
        good, new = self.good.entry, self.new.entry
        is_later = new.order > good.order and not self.went_back
        return is_later and good.series == new.series and not (new.is_alias or new.replaces == good.folder)

    @property
    def has_trained(self) -> bool:
        """Whether its step shows enough training since. A last save may come just after another, with no rate left."""
        before, after = self.good.entry.step, self.new.entry.step
        if not self.is_next_save or before is None or after is None:
            return False
        usual = self.history[-1].steps if self.history else before
        return after > before and 2 * (after - before) >= (usual or 4)

    @property
    def is_same_kind(self) -> bool:
        """Whether the two are named alike, or the new one has less in files that are."""
        before, after = self.good.summary.files, self.new.summary.files
        has_shrunk = any(after[pattern][1] < before[pattern][1] for pattern in before.keys() & after.keys())
        return has_shrunk or file_pattern(self.new.entry.name) == file_pattern(self.name)


def mark_of(row: Row) -> int:
    """Tells one tensor in one state from all others."""
    return zlib.crc32(plain_name(row.name).encode(errors="replace"), row.values.checksum)


def _median_by_size(values: Sequence[tuple[float, Pair]]) -> float:
    """Many small adapters must not outvote an unchanged base, and nor must one large table outvote the rest."""
    most = 4 * statistics.mean(pair.new.elements for _, pair in values)
    weighted = sorted((value, min(pair.new.elements, most)) for value, pair in values)
    left = sum(weight for _, weight in weighted) / 2
    return next(value for value, weight in weighted if (left := left - weight) <= 0)
