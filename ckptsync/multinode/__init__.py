"""`--node`: checkpoints that several nodes send in parts, and the joining of those parts."""

from collections.abc import Sequence

from ckptsync.engine.pipeline import Publisher
from ckptsync.model.ledger import Segment
from ckptsync.multinode.publisher import JoiningPublisher, PartPublisher
from ckptsync.run import Run


def publisher_for(run: Run, starts: Sequence[Segment] = ()) -> Publisher:
    """The publisher that a run's settings call for."""
    node = run.settings.node
    return PartPublisher(run, starts, node) if node else JoiningPublisher(run, starts)
