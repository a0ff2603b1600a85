"""Signs of ruin: how a checkpoint's weights differ from the last good one's, and whether this run has done so before.

A false alarm sets a requeued job back, so it is worse than a miss. A sign is `sure` only where no healthy training is
known to show it. `benchmarks/health.py` counts both kinds of error, and must be run after any change to a limit.
"""

import contextlib
import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from ckptsync.model.entry import Entry
from ckptsync.model.summary import Drift, Row, Summary, common_buckets, file_pattern, rounded, samples_of, shared_names
from ckptsync.util import text

_UNRELATED, _RELATED, _STEADY = 0.25, 0.5, 0.7
"""Correlations: of weights that have nothing in common, that are plainly akin, and that a run can be judged by."""
_FEWEST_SAMPLES = 64
_FEWEST_TENSORS = 4
"""With fewer it is hardly a model, and its size may change at will."""
_FARTHEST = 10
"""History says nothing about saves that are over this many times as far apart as those before."""
_SMALL_PEAK, _SMALL_RMS = 0.1, 0.005
"""Growth is counted from here at least, since what starts at zero grows by any factor."""
_PEAK_GROWTH = {"matrix": 10, "vector": 100, "other": 1e9}
_PEAK_GROWTH_WITHOUT_HISTORY = 100
"""How many times as much is allowed then."""
_SCALING = 3
_FEWEST_ZEROS = 256
TRAINING_LOSS = ("loss", "train_loss", "train/loss", "train.loss")
_LOSSES = (*TRAINING_LOSS, "eval_loss", "val_loss", "val/loss")


class Sign(NamedTuple):
    """A clause that names the tensor or the figure."""

    words: str
    sure: bool = True


class Summarised(NamedTuple):
    """A checkpoint, with the summary of its weights."""

    entry: Entry
    summary: Summary


@dataclass(frozen=True)
class Comparison:
    """A new checkpoint beside the last good one.

    `steps` is its distance from the save just before it, good or not.
    """

    good: Summarised
    new: Summarised
    steps: int | None
    is_under_suspicion: bool = False
    """It or the save before it is suspect. Distance then earns no leeway, so that a lasting fault stays."""

    @property
    def is_same_model(self) -> bool:
        """Like names suffice if its weights are akin, or if it has the sizes and all the names or training went on."""
        before, after = self.good.summary, self.new.summary
        if not after.rows:
            return any(self._garbled_files())
        if shared_names(before, after) < 0.5:
            return False
        same_names = before.names == after.names
        if (self.drift.correlation or 0) > _RELATED:
            return True
        if 2 * sum(0.9 < new.elements / (old.elements or 1) < 1.1 for old, new in self._pairs) >= len(self._pairs):
            return same_names or self._goes_on
        # A save that has lost values is a ruined one, and a model may grow as it is trained.
        return same_names and self._goes_on

    @cached_property
    def drift(self) -> Drift:
        correlations = [value for _, _, value in self._correlations]
        # A few samples can correlate by chance.
        is_telling = sum(len(samples_of(new)) for _, new, _ in self._correlations) >= _FEWEST_SAMPLES
        return Drift(
            steps=self.steps,
            correlation=rounded(statistics.median(correlations)) if is_telling else None,
            lowest_correlation=rounded(min(correlations)) if is_telling else None,
            scaling=rounded(max(self._scaling, 1 / self._scaling)),
            peak_growth=rounded(max([1, *(_peak_growth(*pair) for pair in self._scalable if pair[1].kind != "other")])),
            gained_zeros=any(self._new_zeros()),
            loss_before=_loss(self.good.entry),
            probe_growth=self._probe_growth and rounded(self._probe_growth),
        )

    def signs(self) -> list[Sign]:
        """The most telling come first."""
        finders = (
            self._garbled_files,
            self._missing_files,
            self._missing_tensors,
            self._missing_values,
            self._huge_values,
            self._zeros,
            self._unrelated_weights,
            self._scaled_weights,
            self._one_unrelated_matrix,
            self._probe_jump,
            self._loss_jump,
        )
        return sorted((sign for find in finders for sign in find()), key=lambda sign: not sign.sure)

    def _garbled_files(self) -> Iterator[Sign]:
        for name in self.new.summary.garbled:
            if file_pattern(name) in self.good.summary.files:
                yield Sign(f"{name} was not scanned, as no tensors were found in it, unlike in {self._name}")

    def _missing_files(self) -> Iterator[Sign]:
        for pattern, (count, elements) in self.good.summary.files.items():
            count_now, elements_now = self.new.summary.files.get(pattern, (count, elements))
            # Saved by fewer ranks or in larger shards, it would have as many elements as before.
            if count_now < count and elements_now < elements * (1 - 0.5 / count):
                yield Sign(f"it has {count_now} of the {count} files like {pattern} that {self._name} has")

    def _missing_tensors(self) -> Iterator[Sign]:
        if self._lacking and self._is_same_kind and self.new.summary.rows:
            count = sum(count for _, count in self._lacking)
            if self._buckets:
                yield Sign(f"it lacks {text.count(count, 'tensor')} that {self._name} has")
            else:
                more = f" and {count - 1:,} more" if count > 1 else ""
                yield Sign(f"it lacks tensor {self._lacking[0][0].name}{more}, which {self._name} has")

    def _missing_values(self) -> Iterator[Sign]:
        if self._learned_share < 0.5 and self._is_same_kind and self.new.summary.rows:
            yield Sign(f"it has only {self._learned_share:.0%} as many floating-point weights as {self._name}")

    def _huge_values(self) -> Iterator[Sign]:
        leeway: float = _PEAK_GROWTH_WITHOUT_HISTORY
        if self._stretch <= _FARTHEST:
            leeway = max(min(drift.peak_growth, 1e100) for drift in self._history) ** 2 * math.sqrt(self._stretch)
        for old, new in sorted(self._scalable, key=lambda pair: -_peak_growth(*pair)):
            if _peak_growth(old, new) > _PEAK_GROWTH[new.kind] * leeway:
                yield Sign(
                    f"the largest value of tensor {new.name} is {new.values.peak:.3g}, "
                    f"against {old.values.peak:.3g} in {self._name}"
                )

    def _zeros(self) -> Iterator[Sign]:
        if not any(drift.gained_zeros for drift in self._history):
            yield from self._new_zeros()

    def _new_zeros(self) -> Iterator[Sign]:
        for old, new in self._pairs:
            before, now, name = old.values, new.values, new.zeros_in or new.name
            # A tensor that was resized may have new rows of zeros, but not only those.
            if "other" in (old.kind, new.kind) or (old.layout != new.layout and new.blank < new.pieces):
                continue
            # Weight decay takes a bias that gets no gradient to denormals, and a cast then takes those to zero.
            was_alive = before.rms > (1e-4 if new.kind == "matrix" else 0.01)
            if new.blank > old.blank and was_alive and (new.kind == "matrix" or not now.faded):
                yield Sign(f"tensor {name} has become {'denormals' if now.faded else 'zeros'} since {self._name}")
            elif now.zeros - before.zeros >= max(_FEWEST_ZEROS, 2 * before.zeros) and was_alive:
                is_pruned = now.zero_share - now.zeros / new.elements > 0.1
                yield Sign(
                    f"{now.zeros - before.zeros:,} values of tensor {name} have become zeros since {self._name}",
                    sure=not (is_pruned or before.faded or now.faded),
                )

    def _unrelated_weights(self) -> Iterator[Sign]:
        correlation, usual = self.drift.correlation, [drift.correlation for drift in self._history]
        # A new line may well be a new run.
        if self.good.entry.line != self.new.entry.line:
            return
        if correlation is None or correlation > (_RELATED if self._loss_growth > 2 else _UNRELATED):
            return
        words = f"its weights have a correlation of only {correlation:.2f} with those of {self._name}"
        if usual and min(value or 0 for value in usual) > _RELATED:
            is_sure = self._stays_steady(usual[-1]) or (self._starts_again and (usual[-1] or 0) > _STEADY)
            yield Sign(f"{words}, after {usual[-1]:.2f} between the saves before", is_sure)
        elif not usual and self._is_no_farther_than_it_came and (self._scaling > 4 or self._loss_growth > 10):
            yield Sign(f"{words}, and are {self._scaling:.2g} times as large")

    def _scaled_weights(self) -> Iterator[Sign]:
        has_grown = self._scaling > 1
        if self._stretch <= _FARTHEST and (has_grown or not self._went_back):
            usual = max(drift.scaling for drift in self._history)
            if self.drift.scaling > _SCALING * usual * math.sqrt(self._stretch):
                size = "large" if has_grown else "small"
                yield Sign(f"its weights are {self.drift.scaling:.3g} times as {size} as those of {self._name}")

    def _one_unrelated_matrix(self) -> Iterator[Sign]:
        usual = min((drift.lowest_correlation or 0 for drift in self._history), default=0)
        if self._went_back or not self._stays_steady(usual) or (self.drift.correlation or 0) < 0.9:
            return
        for old, new, correlation in self._correlations:
            # One that has only begun to be trained outgrows what it was.
            is_sure = len(samples_of(new)) > _FEWEST_SAMPLES and new.values.rms < 1.5 * old.values.rms
            if correlation < _UNRELATED:
                words = f"tensor {new.name} has a correlation of only {correlation:.2f} with itself in {self._name}"
                yield Sign(f"{words}, while most others have hardly changed", is_sure)

    def _loss_jump(self) -> Iterator[Sign]:
        # The loss of one batch, of a GAN or of a policy can jump by itself, so it takes a steady one and a far jump.
        is_steady = len(self._losses) > 1 and max(self._losses) < 3 * min(self._losses)
        if self._loss_growth > (3 if is_steady else 100) and not self._went_back:
            loss = _loss(self.new.entry) or 0
            words = f"its loss is {loss:.4g}, against at most {max(self._losses):.4g} in the last good saves"
            yield Sign(words, sure=self._loss_growth > 10 and loss > 20)

    def _probe_jump(self) -> Iterator[Sign]:
        before, after, growth = self.good.entry.probe, self.new.entry.probe, self._probe_growth
        # A model that never knew the text, such as one of another language, may drift anywhere on it.
        if not (before and after and growth) or before.loss > 0.6 * before.chance or self._went_back:
            return
        rise, usual = after.loss - before.loss, [drift.probe_growth for drift in self._history if drift.probe_growth]
        if growth <= 1.3 or rise <= 1:
            return
        if usual and max(usual) < 1.1:
            is_sure = self._stretch <= _FARTHEST and growth > 1.5 and rise > 1.5
        else:
            # A narrow fine-tune can forget ordinary text quickly at its start.
            is_near = self._stretch <= _FARTHEST if usual else not self.steps or self._is_no_farther_than_it_came
            is_sure = is_near and growth > 2 and rise > 4
        is_sure = (is_sure or after.loss > 0.9 * after.chance) and max(usual, default=1) < 1.25
        yield Sign(f"its probe_loss is {after.loss:.3g}, against {before.loss:.3g} in {self._name}", is_sure)

    @property
    def _probe_growth(self) -> float | None:
        before, after = self.good.entry.probe, self.new.entry.probe
        return (
            after.loss / before.loss
            if before and after and before.tokens_hash == after.tokens_hash and before.loss
            else None
        )

    def _stays_steady(self, correlation: float | None) -> bool:
        """Whether weights that changed this much between two saves would still be steady at the present distance."""
        if correlation is None or self._stretch > _FARTHEST:
            return False
        return math.acos(min(correlation, 1)) * math.sqrt(self._stretch) <= math.acos(_STEADY)

    @property
    def _name(self) -> str:
        return self.good.entry.name

    @property
    def _history(self) -> Sequence[Drift]:
        return self.good.summary.history

    @property
    def _stretch(self) -> float:
        """How many times as far apart the two are as the two before them. It is infinite with no history."""
        if not self._history:
            return math.inf
        usual = self._history[-1].steps
        return max(1, self.steps / usual) if self.steps and usual and not self.is_under_suspicion else 1

    @property
    def _went_back(self) -> bool:
        return self.new.entry.order.step < self.good.entry.order.step

    @property
    def _starts_again(self) -> bool:
        """Whether it is one of the first two saves of a run, as after a resume that failed."""
        return self._went_back and self.new.entry.order.step <= 2 * (self._history[-1].steps or 0)

    @property
    def _goes_on(self) -> bool:
        return self.new.entry.order.generation == self.good.entry.order.generation and not self._went_back

    @property
    def _is_no_farther_than_it_came(self) -> bool:
        return self._goes_on and self.steps is not None and self.steps <= self.good.entry.order.step

    @property
    def _is_same_kind(self) -> bool:
        """Whether the two are named alike, or the new one has less in files that are."""
        before, after = self.good.summary.files, self.new.summary.files
        has_shrunk = any(after[pattern][1] < before[pattern][1] for pattern in before.keys() & after.keys())
        return has_shrunk or file_pattern(self.new.entry.name) == file_pattern(self._name)

    @cached_property
    def _buckets(self) -> int:
        return common_buckets(self.good.summary, self.new.summary)

    @cached_property
    def _rows(self) -> tuple[dict[object, Row], dict[object, Row]]:
        return self.good.summary.by_key(self._buckets), self.new.summary.by_key(self._buckets)

    @cached_property
    def _pairs(self) -> list[tuple[Row, Row]]:
        before, after = self._rows
        return [(old, after[key]) for key, old in before.items() if key in after]

    @cached_property
    def _aligned(self) -> list[tuple[Row, Row]]:
        """The pairs whose shapes and pieces are unchanged."""
        return [(old, new) for old, new in self._pairs if old.layout == new.layout]

    @cached_property
    def _scalable(self) -> list[tuple[Row, Row]]:
        """The pairs whose sizes can be compared. Quantised weights are scaled to fill their type."""
        return [
            (old, new)
            for old, new in self._pairs
            if old.kind == new.kind and old.dtype.startswith("float8") == new.dtype.startswith("float8")
        ]

    @cached_property
    def _lacking(self) -> list[tuple[Row, int]]:
        """The learned tensors that are gone, each row with how many. Those that only have new names do not count."""
        before, after = self._rows
        if sum(row.elements for row in after.values()) >= sum(row.elements for row in before.values()):
            return []
        learned = {key: row for key, row in before.items() if row.kind != "other"}
        if not self._buckets:
            return [(row, 1) for key, row in learned.items() if key not in after]
        gone = ((row, row.pieces - (after[key].pieces if key in after else 0)) for key, row in learned.items())
        return [(row, count) for row, count in gone if count > 0]

    @cached_property
    def _learned_share(self) -> float:
        before, after = (sum(row.elements for row in rows.values() if row.kind != "other") for rows in self._rows)
        return after / before if before and len(self._rows[0]) >= _FEWEST_TENSORS else 1

    @cached_property
    def _bulk(self) -> str:
        """The kind of tensor that has most of the weights. ZeRO and FSDP flatten them into vectors."""
        return max(
            ("matrix", "vector"), key=lambda kind: sum(new.elements for _, new in self._pairs if new.kind == kind)
        )

    @cached_property
    def _correlations(self) -> list[tuple[Row, Row, float]]:
        found = []
        for old, new in self._aligned:
            # A constant tensor has no samples.
            with contextlib.suppress(statistics.StatisticsError):
                if new.kind == self._bulk:
                    found.append((old, new, statistics.correlation(samples_of(old), samples_of(new))))
        return found

    @cached_property
    def _scaling(self) -> float:
        sampled = [(old, new) for old, new in self._scalable if new.kind == self._bulk and old.values.samples]
        factors = [_scaling(old.values.rms, new.values.rms) for old, new in sampled]
        return statistics.median(factors or [1])

    @cached_property
    def _losses(self) -> list[float]:
        earlier = (*(drift.loss_before for drift in self._history), _loss(self.good.entry))
        return [loss for loss in earlier if loss is not None]

    @property
    def _loss_growth(self) -> float:
        loss = _loss(self.new.entry)
        return loss / max(self._losses) if loss and self._losses and min(self._losses) > 0 else 1


def _peak_growth(old: Row, new: Row) -> float:
    return new.values.peak / max(old.values.peak, _SMALL_PEAK)


def _scaling(before: float, after: float) -> float:
    if after > before or before < _SMALL_RMS:
        return max(1, after / max(before, _SMALL_RMS))
    return max(after / before, 1e-30)


def _loss(entry: Entry) -> float | None:
    return next((entry.metrics[name] for name in _LOSSES if name in entry.metrics), None)
