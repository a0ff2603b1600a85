"""Only the node with the trainer's state knows a checkpoint's metric, so it tells the others through the ledger."""

from collections.abc import Sequence
from typing import TypeVar

from ckptsync.model.ledger import Ledger
from ckptsync.model.manifest import Save
from ckptsync.model.part import Score

S = TypeVar("S", bound=Save)

MAX_SCORES = 1_000


def with_metric(save: S, ledger: Ledger) -> S | None:
    """Returns a node's part with its checkpoint's metric, or `None` while no node has said what that is."""
    metric = ledger.rules.metric
    if metric in save.metrics:
        return save
    score = ledger.scores.get(save.name)
    if not score or metric not in score.metrics or save.saved_at > score.written_at:
        return None
    return save.replace(metrics=save.metrics | score.metrics)


def with_scores(ledger: Ledger, saves: Sequence[Save], now: float) -> Ledger:
    """Returns the ledger with the metrics of one node's unsent checkpoints, which come most urgent first."""
    metric = ledger.rules.metric
    if not (metric and any(metric in save.metrics for save in saves)):
        return ledger
    joined = {entry.name for entry in ledger.checkpoints.values()}
    scores = {name: score for name, score in ledger.scores.items() if name not in joined}
    for save in reversed(saves):
        scores.pop(save.name, None)
        scores[save.name] = Score(metrics={metric: save.metrics.get(metric)}, order=save.order, written_at=now)
    return ledger.replace(scores=dict([*scores.items()][-MAX_SCORES:]))
