"""Signs of trouble. Each is one small function of a comparison.

`make calibrate` counts false alarms and misses, and must be run after any change to a limit.
"""

from ckptsync.model.comparison import OPTIMIZER_STEP, Comparison
from ckptsync.model.signs import files, loss, state, weights
from ckptsync.model.trouble import Sign


def signs(c: Comparison) -> list[Sign]:
    """The most telling come first."""
    finders = (*files.FINDERS, *(weights.FINDERS if c.is_same_model else ()), *loss.FINDERS, *state.FINDERS)
    return sorted((sign for find in finders for sign in find(c)), key=lambda sign: -sign.level)


def figures(c: Comparison) -> dict[str, float]:
    """What the signs of earlier saves may be waiting for."""
    entry, summary = c.new
    return {
        **summary.figures,
        **{name: value for name, value in entry.metrics.items() if value is not None},
        state.SOUND_STATE: not summary.bad_state,
        state.OPTIMIZER_RUNS: (c.change_in(OPTIMIZER_STEP) or 0) > 0,
        files.FILES: sum((entry.file_kinds or {}).values()),
        weights.MOVING: sum(not pair.is_unchanged for pair in c.bulk),
    }
