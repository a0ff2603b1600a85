"""Signs of trouble. Each is one small function of a comparison, and goes by its own tensor's or figure's past.

`make calibrate` counts false alarms and misses, and must be run after any change to a limit.
"""

import math
import re
from collections.abc import Callable, Iterator, Sequence

from ckptsync.model import losses
from ckptsync.model.comparison import FARTHEST, OPTIMIZER_STEP, RELATED, SMALL_RMS, UNRELATED, Comparison, Pair, mark_of
from ckptsync.model.losses import Witness
from ckptsync.model.summary import file_pattern
from ckptsync.model.trouble import ANY, FAR, Level, Sign
from ckptsync.model.verdict import PROBE_LOSS, not_resumable
from ckptsync.util import text

SCHEDULER_STEP, MISFITS, BLANK_MOMENTS = "scheduler step", "moments that fit no weight", "share of blank moments"
STATE_SIZE = "values in the optimizer's state"
TOKENIZER, CONFIG = "tokenizer", "config: "
FILES, MOVING = "kinds of file", "matrices that change"
_STATE, _OPTIMIZER_RUNS = "sound state", "optimizer runs"

_STEADY = 0.7
"""The correlation from one save to the next that a run can be judged by."""
_FEWEST_TENSORS = 4
"""With fewer it is hardly a model, and its size may change at will."""
_PEAK_GROWTH = {"matrix": 10, "vector": 100, "other": 1e9}
_SCALING = 3
_CRITIC = re.compile(r"(^|[._/])(net_?)?D([._]|$)|(?i:(^|[._/])(disc(riminator)?s?|net_d)([._]|$))")
_VOCABULARY = re.compile(r"(embed_tokens|wte|tok_emb\w*|token_embeddings?|word_embeddings|embed_in|lm_head)\.weight$")


def signs(c: Comparison) -> list[Sign]:
    """The most telling come first."""
    finders = (*_OF_FILES, *(_OF_WEIGHTS if c.is_same_model else ()), *_OF_LOSSES, *_OF_STATE)
    return sorted((sign for find in finders for sign in find(c)), key=lambda sign: -sign.level)


def figures(c: Comparison) -> dict[str, float]:
    """What the signs of earlier saves may be waiting for."""
    entry, summary = c.new
    found = summary.figures | {name: value for name, value in entry.metrics.items() if value is not None}
    found |= {_STATE: not summary.bad_state, _OPTIMIZER_RUNS: (c.change_in(OPTIMIZER_STEP) or 0) > 0}
    return found | {FILES: sum((entry.file_kinds or {}).values()), MOVING: sum(not p.is_unchanged for p in c.bulk)}


def has_a_usual_loss(c: Comparison) -> bool:
    """What the file itself shows outranks what the trainer logged. With no loss to go by, it has none."""
    if (growth := _telling_probe_growth(c)) is not None:
        return growth <= 1.3
    witnesses = losses.witnesses(c.new.entry, c.earlier)
    # A loss that has come most of its way is noisier than a few saves show.
    limits = (max(w.noisy_up_to, min(w.first / 4, 3 * w.usual)) for w in witnesses)
    return bool(witnesses) and all(
        w.value is not None and w.value <= limit for w, limit in zip(witnesses, limits, strict=True)
    )


# Files


def _garbled_files(c: Comparison) -> Iterator[Sign]:
    for name in c.new.summary.garbled:
        if file_pattern(name) in c.good.summary.files:
            yield Sign(f"{name} was not scanned, as no tensors were found in it, unlike in {c.name}", Level.RUIN, FILES)


def _missing_shards(c: Comparison) -> Iterator[Sign]:
    for pattern, (count, elements) in c.good.summary.files.items():
        count_now, elements_now = c.new.summary.files.get(pattern, (count, elements))
        # Saved by fewer ranks or in larger shards, it would have as many elements as before.
        if count_now < count and elements_now < elements * (1 - 0.5 / count):
            words = f"it has {count_now} of the {count} files like {pattern} that {c.name} has"
            yield Sign(words, Level.SUSPECT, "shards")


def _missing_files(c: Comparison) -> Iterator[Sign]:
    """A piece of a save has some of the files that each of the last few had, and nothing in their place."""
    good, new = c.good.entry, c.new.entry
    if good.series != new.series or new.is_alias or not (good.file_kinds and (has := new.file_kinds)):
        return
    before = [entry.file_kinds for entry in c.earlier[-3:] if entry.file_kinds and entry.series == new.series]
    usual = {kind: min(kinds.get(kind, 0) for kinds in [good.file_kinds, *before]) for kind in good.file_kinds}
    gone = [kind for kind, count in usual.items() if count and kind not in has]
    fewer = [kind for kind, count in usual.items() if 0 < has.get(kind, 0) < count and kind not in c.good.summary.files]
    others = has.keys() - good.file_kinds.keys()
    if len(lacking := [*gone, *fewer]) <= len(others):
        return
    # It was told to save the model alone, and the newest checkpoint to resume from is kept in any case.
    if new.is_finished and good.has_optimizer and not new.has_optimizer:
        return
    # A save that was finished may have had fewer ranks.
    is_meant = new.is_finished and not gone
    names = ", ".join(lacking[:3]) + f" and {len(lacking) - 3} more" * (len(lacking) > 3)
    words = f"it lacks {'some files like ' * (not gone)}{names}, which {c.name} has"
    yield Sign(words, Level.DOUBT if is_meant or others else Level.SUSPECT, FILES, (sum(usual.values()), FAR))


# Weights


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
        is_sure = _would_be_steady(c, math.acos(min(usual[-1], 1))) or (starts_again and usual[-1] > _STEADY)
        words += f", after {usual[-1]:.2f} between the saves before"
        yield Sign(words, Level.SUSPECT if is_sure else Level.DOUBT, "weights")
    elif not usual and _is_no_farther_than_it_came(c) and (c.scaling > 4 or growth > 10):
        yield Sign(f"{words}, and are {c.scaling:.2g} times as large", Level.SUSPECT, "weights")


def _scaled_weights(c: Comparison) -> Iterator[Sign]:
    has_grown, factor = c.scaling > 1, max(c.scaling, 1 / c.scaling)
    words = f"its weights are {factor:.3g} times as {'large' if has_grown else 'small'} as those of {c.name}"
    if c.stretch <= FARTHEST and (has_grown or not c.went_back):
        if factor > _SCALING * max(drift.scaling for drift in c.history) * math.sqrt(c.stretch):
            yield Sign(words, Level.SUSPECT, "weights")
    elif not c.history and _is_no_farther_than_it_came(c) and factor > 2 * _SCALING:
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
    for pair in sorted(c.correlated, key=lambda pair: pair.correlation or 0) if not c.went_back else ():
        if level := _level_of_turn(c, pair):
            words = f"tensor {pair.new.name} has a correlation of only {pair.correlation:.2f} with itself in {c.name}"
            if level is Level.HINT:
                yield Sign(words, level, MOVING, ANY)
            else:
                yield Sign(f"{words}, far less than is usual for it", level, "weights")


def _level_of_turn(c: Comparison, pair: Pair) -> Level | None:
    correlation, turn, past, samples = pair.correlation or 0, pair.turn or 0, pair.past, len(pair.samples[0])
    # What has only begun to be trained outgrows what it was, and an average may begin late with a jump.
    has_outgrown = pair.new.values.rms > 1.5 * pair.old.values.rms
    is_starting = not past.moves and (has_outgrown or pair.new.is_average)
    if (
        samples < 32
        or pair.new.elements < 128
        or past.was_reset
        or is_starting
        or c.good.entry.line != c.new.entry.line
    ):
        return None
    # A queue or a codebook is written to, and not trained. A frozen base has no optimizer state either.
    if pair.new.has_no_state and (past.moves or not c.history):
        return None
    if past.turn is None:
        return Level.DOUBT if correlation < UNRELATED and not c.history and (c.correlation or 0) > 0.9 else None
    if not _would_be_steady(c, past.turn):
        return None
    expected = max(past.turn, 0.03) * math.sqrt(c.stretch)
    if correlation < (UNRELATED if expected > 0.3 else RELATED):
        is_sure = not (has_outgrown or _is_a_merged_adapter(c, pair)) and (samples > 64 or expected <= 0.45)
        return Level.SUSPECT if is_sure else Level.DOUBT
    if past.moves and turn > max(0.6, 5 * expected) and not has_outgrown:
        return Level.DOUBT
    return Level.HINT if past.moves and turn > max(0.2, 2.5 * expected) else None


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
        more = f" and {len(stopped) - 1:,} more" * (len(stopped) > 1)
        moving = sum(not pair.is_unchanged for pair in c.bulk) + len(stopped)
        words = f"tensor {stopped[0].new.name}{more} stopped changing after {c.name}"
        yield Sign(words, Level.DOUBT, MOVING, (moving, FAR))


# Losses


def _logged_losses(c: Comparison) -> Iterator[Sign]:
    witnesses = [] if c.went_back else losses.witnesses(c.new.entry, c.earlier)
    is_learning = any(w.is_training and w.value is not None and w.value < w.calm[-1] for w in witnesses)
    for w in witnesses:
        before = f"{w.usual:.4g} in the last good saves"
        if w.value is None:
            yield Sign(f"its {w.name} is not a finite number", Level.DOUBT, w.name, (-FAR, w.usual_up_to))
        elif level := _level_of_rise(c, w, is_learning=is_learning):
            yield Sign(f"its {w.name} is {w.value:.4g}, against at most {before}", level, w.name, (-FAR, w.usual_up_to))
        elif w.is_training and (level := _level_of_fall(w)):
            usual = (w.usual / 10, FAR) if level is Level.DOUBT else ANY
            yield Sign(f"its {w.name} fell to {w.value:.4g}, from {before}", level, w.name, usual)


def _level_of_rise(c: Comparison, w: Witness, *, is_learning: bool) -> Level | None:
    assert w.value is not None
    if w.is_training and _may_rise_by_itself(c, w):
        return None
    if w.value <= w.usual_up_to or (w.value <= w.noisy_up_to and is_learning and not w.is_training):
        return None
    if w.value <= w.noisy_up_to:
        return Level.DOUBT if w.high > 1 and w.is_training else Level.HINT
    sizes = (row.shape[0] for row in c.new.summary.rows if len(row.shape) == 2 and _VOCABULARY.search(row.name))
    chance = math.log(max(sizes, default=1) or 1)
    has_forgotten = w.usual < 0.75 * chance and 0.9 * chance < w.value < 3 * chance
    has_exploded = w.value > 20 and w.growth > (10 if (c.correlation or 1) < _STEADY else 100)
    if (has_forgotten or has_exploded) and (_telling_probe_growth(c) or FAR) > 1.3:
        return Level.SUSPECT
    if not w.is_training:
        is_overfitting = is_learning and w.value - w.usual < 1 and w.growth < 3
        return None if is_overfitting else Level.DOUBT
    # It may be one batch's, so it takes a second high one or a far jump.
    is_far = w.value - w.noisy_up_to > 1.5 * (w.noisy_up_to - w.usual)
    return Level.DOUBT if w.high or is_far else Level.HINT


def _may_rise_by_itself(c: Comparison, w: Witness) -> bool:
    """A GAN's loss does as its critic learns. So does one batch's, once it is small and the weights move as before."""
    if any(_CRITIC.search(pair.new.name) for pair in c.bulk) or any(map(_CRITIC.search, c.new.summary.files)):
        return w.growth < 10 or (w.value or 0) < 5
    turns = [(pair.turn, pair.past.turn) for pair in c.correlated if pair.turn and pair.past.turn]
    is_calm = 2 * sum(now <= 1.2 * usual for now, usual in turns) > len(turns)
    return is_calm and c.new.entry.loss_noise is None and w.growth < 10 and (w.value or 0) < 0.4 * w.first


def _level_of_fall(w: Witness) -> Level | None:
    """It collapses when all labels are masked or padding, or the loader repeats one batch. Trainer logs 0 for NaN."""

    def is_steady(values: Sequence[float]) -> bool:
        return len(values) > 1 and 0.1 < min(values) > max(values) / 1.5

    value, calm = w.value or 0, w.calm
    if (value == 0 and min(calm) > 0.1) or (is_steady(calm) and 0 < value < min(calm) / 10):
        return Level.DOUBT
    # The save before may have caught it half way.
    if is_steady(calm[:-1]) and 0 < value < min(calm[:-1]) / 30:
        return Level.DOUBT
    return Level.HINT if is_steady(calm) and 0 < value < 0.75 * min(calm) else None


def _probe_loss(c: Comparison) -> Iterator[Sign]:
    before, after, growth = c.good.entry.probe, c.new.entry.probe, _telling_probe_growth(c)
    if not (before and after and growth) or c.went_back or growth <= 1.3 or (rise := after.loss - before.loss) <= 1:
        return
    usual = [drift.probe_growth for drift in c.history if drift.probe_growth]
    if usual and max(usual) < 1.1:
        is_sure = c.stretch <= FARTHEST and growth > 1.5 and rise > 1.5
    else:
        # A narrow fine-tune can forget ordinary text quickly at its start.
        is_near = c.stretch <= FARTHEST if usual else not c.steps or _is_no_farther_than_it_came(c)
        is_sure = is_near and growth > 2 and rise > 4
    is_sure = (is_sure or after.loss > 0.9 * after.chance) and max(usual, default=1) < 1.25
    words = f"its probe_loss is {after.loss:.3g}, against {before.loss:.3g} in {c.name}"
    yield Sign(words, Level.SUSPECT if is_sure else Level.DOUBT, PROBE_LOSS, (0, 1.3 * before.loss))


# Training state and settings


def _broken_state(c: Comparison) -> Iterator[Sign]:
    if (why := c.new.summary.bad_state) and not c.good.summary.bad_state:
        yield Sign(not_resumable(why), Level.DOUBT, _STATE, (1, 1))


def _optimizer(c: Comparison) -> Iterator[Sign]:
    if not c.is_next_save:
        return
    before, steps = c.good.summary.figures, c.change_in(OPTIMIZER_STEP)
    usual = [drift.optimizer_steps for drift in c.history if drift.optimizer_steps is not None]
    was_counting = min(usual) > 0 if usual else before.get(OPTIMIZER_STEP, 0) > max(1, c.good.entry.order.step / 2)
    if steps is not None and was_counting and (steps < 0 or (steps == 0 and c.has_trained)):
        words = f"its optimizer is at step {before[OPTIMIZER_STEP] + steps:,.0f}, after {before[OPTIMIZER_STEP]:,.0f}"
        yield Sign(f"{words} in {c.name}", Level.DOUBT, _OPTIMIZER_RUNS, None if steps else (1, 1))
    is_meant = c.new.entry.is_finished and not c.new.entry.has_optimizer
    was_usual = all(entry.has_optimizer for entry in c.earlier[-3:])
    if was_usual and not is_meant and (c.change_in(STATE_SIZE) or 0) < -0.9 * before.get(STATE_SIZE, 0):
        yield Sign(
            f"it has no optimizer state, unlike {c.name}", Level.DOUBT, STATE_SIZE, (before[STATE_SIZE] / 2, FAR)
        )
    if (c.change_in(MISFITS) or 0) > 0 == before[MISFITS]:
        yield Sign(f"its optimizer's moments fit no weight, unlike in {c.name}", Level.DOUBT, MISFITS, (0, 0))
    if (c.change_in(BLANK_MOMENTS) or 0) > 0.1:
        words = f"many of its optimizer's moments are zeros, unlike in {c.name}"
        yield Sign(words, Level.DOUBT, BLANK_MOMENTS, (0, before[BLANK_MOMENTS] + 0.05))


def _scheduler(c: Comparison) -> Iterator[Sign]:
    if c.is_next_save and (steps := c.change_in(SCHEDULER_STEP) or 0) < 0:
        before = c.good.summary.figures[SCHEDULER_STEP]
        words = f"its scheduler began again: it is at step {before + steps:,.0f}, after {before:,.0f} in {c.name}"
        yield Sign(words, Level.DOUBT, SCHEDULER_STEP)


def _settings(c: Comparison) -> Iterator[Sign]:
    for name, before in c.good.summary.figures.items() if c.is_next_save else ():
        if name.startswith((TOKENIZER, CONFIG)) and c.change_in(name):
            what = f"{name.removeprefix(CONFIG)} in its config" if name.startswith(CONFIG) else "its tokenizer"
            yield Sign(f"{what} is not that of {c.name}", Level.DOUBT, name, (before, before))


def _would_be_steady(c: Comparison, turn: float) -> bool:
    """Whether weights that turned this much between two saves would still be steady at the present distance."""
    return c.stretch <= FARTHEST and turn * math.sqrt(c.stretch) <= math.acos(_STEADY)


def _is_no_farther_than_it_came(c: Comparison) -> bool:
    return c.goes_on and c.steps is not None and c.steps <= c.good.entry.order.step


def _is_a_merged_adapter(c: Comparison, pair: Pair) -> bool:
    """An adapter that is saved with its base may have been merged into that, and begun anew."""
    return "lora_" in pair.new.name and any("lora_" not in other.new.name for other in c.bulk)


def _loss_growth(c: Comparison) -> float:
    return max((witness.growth for witness in losses.witnesses(c.new.entry, c.earlier)), default=1)


def _telling_probe_growth(c: Comparison) -> float | None:
    """A model that never knew the text, such as one of another language, may drift anywhere on it."""
    return c.probe_growth if (before := c.good.entry.probe) and before.loss <= 0.6 * before.chance else None


_Finders = tuple[Callable[[Comparison], Iterator[Sign]], ...]
_OF_FILES: _Finders = (_garbled_files, _missing_shards, _missing_files)
_OF_WEIGHTS: _Finders = (
    *(_missing_tensors, _missing_values, _huge_values, _zeros, _unrelated_weights, _scaled_weights),
    *(_frozen_weights, _stale_matrices, _turned_matrices, _scaled_matrices, _stopped_matrices),
)
_OF_LOSSES: _Finders = (_probe_loss, _logged_losses)
_OF_STATE: _Finders = (_broken_state, _optimizer, _scheduler, _settings)
