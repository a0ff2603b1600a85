"""What the checks found, and the status that follows from it."""

from typing import Literal

from ckptsync.model.record import Document, Record, Time

Status = Literal["pending", "intact", "verified", "rejected"]


class ReadBack(Record):
    """How the Hub's copy was compared with what was sent."""

    method: Literal["full", "sampled"]
    bytes: int
    """How many were fetched. Files that an earlier checkpoint had proved are not fetched again."""


class Unnamed(Record):
    """A tensor that is not finite or is all zeros, in a DCP shard whose `.metadata` may be on another node."""

    file: str
    offset: int
    found: Literal["nan", "inf", "zero"]


class Scan(Record):
    """What the tensor scan found."""

    outcome: Literal["passed", "failed", "skipped"]
    """`skipped` means that the scan itself broke down, and says nothing about the checkpoint."""
    reason: str | None = None
    tensors: int = 0
    weights: int = 0
    """How many of the tensors are the model's, as opposed to optimizer, EMA or other state."""
    all_zero: bool = False
    has_optimizer: bool = False
    bad_state: str | None = None
    """Why training cannot resume from here, although the weights are sound."""
    unread: tuple[str, ...] = ()
    """Files that seem to hold tensors, in a format that the scan cannot read."""
    unnamed: tuple[Unnamed, ...] = ()
    counts: dict[str, tuple[int, int]] | None = None
    """For one node's part, `tensors` and `weights` by file, so that a file which several nodes have counts once."""


class Parity(Record):
    """One output, compared with the reference that the trainer left."""

    name: str
    matches: bool
    shape: tuple[int, ...]
    dtype: str
    reference_shape: tuple[int, ...]
    reference_dtype: str
    rtol: float
    atol: float
    max_abs_diff: float | None = None
    mean_abs_diff: float | None = None
    unequal: int | None = None


class Forward(Record):
    """What the forward pass found."""

    outcome: Literal["passed", "failed", "skipped"]
    """`failed` blames the checkpoint. Whatever else kept the pass from finishing is `skipped`."""
    reason: str | None = None
    retry: bool = False
    """The obstacle may pass by itself, as a busy GPU does."""
    device: str | None = None
    device_name: str | None = None
    model: str | None = None
    layer_by_layer: bool = False
    seed: int | None = None
    inputs: dict[str, tuple[int, ...]] | None = None
    tensors: int | None = None
    """How many the loaded model has."""
    versions: dict[str, str] | None = None
    parity: tuple[Parity, ...] = ()


class Verdict(Document):
    """A checkpoint's status, and the findings that it rests on."""

    digest: str
    status: Status
    reason: str | None = None
    checked_at: Time
    read_back: ReadBack
    scan: Scan
    forward: Forward


def judge(scan: Scan, forward: Forward, diverged: str | None = None) -> tuple[Status, str | None]:
    """The status of a checkpoint whose read-back matched, and the reason if it is not `verified`."""
    if scan.outcome == "failed":
        return "rejected", scan.reason
    if diverged:
        return "rejected", diverged
    if forward.outcome == "failed":
        return "rejected", forward.reason
    if scan.outcome == "skipped":
        return "pending", scan.reason
    if forward.outcome == "passed":
        return "verified", None
    if scan.unread:
        return "intact", f"{scan.unread[0]} is in a format that cannot be scanned, and {forward.reason}"
    return "intact", forward.reason
