"""Signs in a save's tensors. Each goes by its own tensor's past, so that one lively buffer blinds no other."""

import math
from collections.abc import Iterator

from ckptsync.model import losses
from ckptsync.model.comparison import (
    FARTHEST,
    RELATED,
    SMALL_RMS,
    STEADY,
    UNRELATED,
    Comparison,
    Pair,
    mark_of,
)
from ckptsync.model.trouble import ANY, FAR, Level, Sign
from ckptsync.util import text

MOVING = "matrices that change"

_FEWEST_TENSORS = 4
"""With fewer it is hardly a model, and its size may change at will."""
_PEAK_GROWTH = {"matrix": 10, "vector": 100, "other": 1e9}
_SCALING = 3


def _missing_tensors(c: Comparison) -> Iterator[Sign]:
    if c.lacking and c.is_same_kind:
        count = sum(count for _, count in c.lacking)
        if c.good.summary.buckets or c.new.summary.buckets:
            yield Sign(f"it lacks {text.count(count, 'tensor')} that {c.name} has", Level.SUSPECT, "tensors")
        else:
            more = f" and {count - 1:,} more" if count > 1 else ""
            yield Sign(f"it lacks tensor {c.lacking[0][0].name}{more}, which {c.name} has", Level.SUSPECT, "tensors")


def _missing_values(c: Comparison) -> Iterator[Sign]:
    before, after = (
        sum(r.elements for r in rows.values() if r.kind != "other" and not r.is_average) for rows in c.rows
    )
    if after < before / 2 and len(c.rows[0]) >= _FEWEST_TENSORS and c.is_same_kind:
        words = f"it has only {after / before:.0%} as many floating-point weights as {c.name}"
        yield Sign(words, Level.SUSPECT, "tensors")


def _huge_values(c: Comparison) -> Iterator[Sign]:
    for pair in sorted(c.pairs, key=lambda pair: -pair.peak_growth):
        leeway = pair.past.growth**2 * math.sqrt(c.stretch) if pair.old.past and c.stretch <= FARTHEST else 100
        if pair.peak_growth > _PEAK_GROWTH[pair.new.kind] * leeway:
            before, after = pair.old.values.peak, pair.new.values.peak
            words = f"the largest value of tensor {pair.new.name} is {after:.3g}, against {before:.3g} in {c.name}"
            yield Sign(words, Level.RUIN if after > 1e6 and pair.peak_growth > 1e4 else Level.SUSPECT, "largest value")


def _zeros(c: Comparison) -> Iterator[Sign]:
    for pair in (pair for pair in c.pairs if not pair.past.was_zeroed):
        before, now, name = pair.old.values, pair.new.values, pair.new.zeros_in or pair.new.name
        if pair.has_gone_blank:
            words = f"tensor {name} has become {'denormals' if now.faded else 'zeros'} since {c.name}"
            yield Sign(words, Level.DOUBT if _is_a_merged_adapter(c, pair) else Level.SUSPECT, "zeros")
        elif pair.new_zeros:
            # Pruning and weight decay leave zeros all over a tensor, and a disk only in whole stretches.
            is_trained = now.zero_share - now.zeros / pair.new.elements > 0.1 or before.faded or now.faded
            words = f"{pair.new_zeros:,} values of tensor {name} have become zeros since {c.name}"
            was_sparse = (before.faded or before.zero_share > 0.02) and pair.new_zeros < pair.new.elements / 4
            if not (is_trained and was_sparse):
                yield Sign(words, Level.DOUBT if is_trained else Level.SUSPECT, "zeros")


def _unrelated_weights(c: Comparison) -> Iterator[Sign]:
    correlation, usual, growth = c.correlation, [drift.correlation or 0 for drift in c.history], _loss_growth(c)
    # A new line may well be a new run.
    if (
        c.good.entry.line != c.new.entry.line
        or correlation is None
        or correlation > (RELATED if growth > 2 else UNRELATED)
    ):
        return
    words = f"its weights have a correlation of only {correlation:.2f} with those of {c.name}"
    if usual and min(usual[-3:]) > RELATED:
        starts_again = c.went_back and c.new.entry.order.step <= 2 * (c.history[-1].steps or 0)
        is_sure = _would_be_steady(c, math.acos(min(usual[-1], 1))) or (starts_again and usual[-1] > STEADY)
        words += f", after {usual[-1]:.2f} between the saves before"
        yield Sign(words, Level.SUSPECT if is_sure else Level.DOUBT, "weights")
    elif not usual and c.is_no_farther_than_it_came and (c.scaling > 4 or growth > 10):
        yield Sign(f"{words}, and are {c.scaling:.2g} times as large", Level.SUSPECT, "weights")


def _scaled_weights(c: Comparison) -> Iterator[Sign]:
    has_grown, factor = c.scaling > 1, max(c.scaling, 1 / c.scaling)
    words = f"its weights are {factor:.3g} times as {'large' if has_grown else 'small'} as those of {c.name}"
    if c.stretch <= FARTHEST and (has_grown or not c.went_back):
        if factor > _SCALING * max(drift.scaling for drift in c.history) * math.sqrt(c.stretch):
            yield Sign(words, Level.SUSPECT, "weights")
    elif not c.history and c.is_no_farther_than_it_came and factor > 2 * _SCALING:
        yield Sign(words, Level.DOUBT, "weights")


def _scaled_matrices(c: Comparison) -> Iterator[Sign]:
    for pair in c.correlated if c.stretch <= FARTHEST and not c.went_back else ():
        factor, usual = max(pair.scaling, 1 / pair.scaling), pair.past.growth**2 * math.sqrt(c.stretch)
        has_a_past = pair.old.past and pair.old.values.rms > SMALL_RMS
        if has_a_past and pair.is_scalable and (pair.correlation or 0) > 0.9 and factor > _SCALING * usual:
            size = "large" if pair.scaling > 1 else "small"
            yield Sign(f"tensor {pair.new.name} is {factor:.3g} times as {size} as in {c.name}", Level.DOUBT, "weights")


def _turned_matrices(c: Comparison) -> Iterator[Sign]:
    """Those that have changed far more than each of them used to."""
    if c.went_back or c.good.entry.line != c.new.entry.line:
        return
    for pair in sorted(c.correlated, key=lambda pair: pair.correlation or 0):
        if not _may_turn_at_will(c, pair) and (level := _level_of_turn(c, pair)):
            words = f"tensor {pair.new.name} has a correlation of only {pair.correlation:.2f} with itself in {c.name}"
            if level is Level.HINT:
                yield Sign(words, level, MOVING, ANY)
            else:
                yield Sign(f"{words}, far less than is usual for it", level, "weights")


def _level_of_turn(c: Comparison, pair: Pair) -> Level | None:
    correlation, turn, past = pair.correlation or 0, pair.turn or 0, pair.past
    if past.turn is None:
        return Level.DOUBT if correlation < UNRELATED and not c.history and (c.correlation or 0) > 0.9 else None
    if not _would_be_steady(c, past.turn):
        return None
    # A first interval may have been the warm-up.
    expected = max(past.turn, 0.03) * math.sqrt(c.stretch) * (1 if c.history[1:] else 2)
    if correlation < (UNRELATED if expected > 0.3 else RELATED):
        may_be_chance = len(pair.samples[0]) <= 64 and expected > 0.45
        # After a restart of the learning rate, all turn more than they did.
        is_like_the_rest = turn < 2 * math.acos(min(c.correlation or 1, 1)) and not pair.new.is_average
        return (
            Level.DOUBT
            if may_be_chance or is_like_the_rest or _has_outgrown(pair) or _is_a_merged_adapter(c, pair)
            else Level.SUSPECT
        )
    if past.moves and turn > max(0.6, 5 * expected) and not _has_outgrown(pair):
        return Level.DOUBT
    return Level.HINT if past.moves and turn > max(0.2, 2.5 * expected) else None


def _may_turn_at_will(c: Comparison, pair: Pair) -> bool:
    # What has only begun to be trained outgrows what it was, and an average may begin late with a jump.
    is_starting = not pair.past.moves and (_has_outgrown(pair) or pair.new.is_average)
    # A queue or a codebook is written to, and not trained. A frozen base has no optimizer state either.
    is_a_buffer = pair.new.has_no_state and bool(pair.past.moves or not c.history)
    is_tiny = len(pair.samples[0]) < 32 or pair.new.elements < 128
    return is_starting or is_a_buffer or is_tiny or pair.past.was_reset


def _has_outgrown(pair: Pair) -> bool:
    return pair.new.values.rms > 1.5 * pair.old.values.rms


def _frozen_weights(c: Comparison) -> Iterator[Sign]:
    if c.is_frozen and c.has_trained:
        level = Level.RUIN if any(pair.past.moves for pair in c.learned) else Level.DOUBT
        yield Sign(
            f"all its weights are bit for bit those of {c.name}, though the step went on", level, MOVING, (1, FAR)
        )


def _stale_matrices(c: Comparison) -> Iterator[Sign]:
    older = {mark for drift in c.history for mark in drift.checksums} if c.is_next_save else ()
    if stale := [p for p in c.watched if not p.is_unchanged and p.new.values.checksum and mark_of(p.new) in older]:
        # A trainer may go back to its best weights, but then with all of them.
        is_all = len(stale) == sum(not pair.is_unchanged for pair in c.watched)
        what = "its weights are" if is_all else f"tensor {stale[0].new.name} is"
        yield Sign(f"{what} bit for bit as in a save before {c.name}", Level.DOUBT if is_all else Level.RUIN, "weights")


def _stopped_matrices(c: Comparison) -> Iterator[Sign]:
    stopped = [pair for pair in c.bulk if pair.is_unchanged and pair.past.moves >= min(4, max(1, len(c.history)))]
    # An expert that gets no tokens stands still.
    if 2 * sum("expert" in pair.new.name for pair in stopped) < sum("expert" in pair.new.name for pair in c.bulk):
        stopped = [pair for pair in stopped if "expert" not in pair.new.name]
    if stopped and c.has_trained and not c.is_frozen:
        moving = sum(not pair.is_unchanged for pair in c.bulk) + len(stopped)
        words = f"tensor {text.some_of([pair.new.name for pair in stopped], 1)} stopped changing after {c.name}"
        yield Sign(words, Level.DOUBT, MOVING, (moving, FAR))


def _would_be_steady(c: Comparison, turn: float) -> bool:
    """Whether weights that turned this much between two saves would still be steady at the present distance."""
    return c.stretch <= FARTHEST and turn * math.sqrt(c.stretch) <= math.acos(STEADY)


def _is_a_merged_adapter(c: Comparison, pair: Pair) -> bool:
    """An adapter that is saved with its base may have been merged into that, and begun anew."""
    return "lora_" in pair.new.name and any("lora_" not in other.new.name for other in c.bulk)


def _loss_growth(c: Comparison) -> float:
    return max((witness.growth for witness in losses.witnesses(c.new.entry, c.earlier)), default=1)


FINDERS = (
    *(_missing_tensors, _missing_values, _huge_values, _zeros, _unrelated_weights, _scaled_weights),
    *(_frozen_weights, _stale_matrices, _turned_matrices, _scaled_matrices, _stopped_matrices),
)
