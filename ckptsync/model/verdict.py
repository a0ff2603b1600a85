"""What the checks found, and the status that follows from it."""

from typing import Literal, NamedTuple

from pydantic import Field

from ckptsync.model.manifest import Order, Save
from ckptsync.model.record import Document, Record, Time
from ckptsync.model.summary import Summary, Values
from ckptsync.model.trouble import Trouble

Status = Literal["pending", "intact", "verified", "suspect", "rejected"]
PROBE_LOSS = "probe_loss"
"""The one metric that ckptsync measures itself."""
Scanned = Literal["none", "some", "all"]
"""How many of a checkpoint's weights the scan could read."""


class ReadBack(Record):
    """How the stored copy was compared with what was sent."""

    method: Literal["full", "sampled"]
    bytes: int
    """How many were fetched. Files that an earlier checkpoint had proved are not fetched again."""


class Unnamed(Record):
    """A tensor that is not finite or is all zeros, in a DCP shard whose `.metadata` may be on another node."""

    file: str
    offset: int
    found: Literal["nan", "inf", "zero"]


class Piece(NamedTuple):
    """What was measured in a tensor of such a shard."""

    file: str
    offset: int
    shape: tuple[int, ...]
    values: Values


class FileCounts(NamedTuple):
    """What one file holds. Format 1 stored the first two counts alone."""

    tensors: int
    weights: int
    elements: int = 1
    """Of weights and of optimizer and EMA state."""
    weight_elements: int = 1
    hollow: str | None = None
    """How a file that `from_pretrained` would load lacks its weights, if it does."""


class Scan(Record):
    """What the tensor scan found."""

    outcome: Literal["passed", "failed", "unread", "skipped"]
    """`unread` means that it found no weights that it could read, and `skipped` that the scan itself broke down."""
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
    unread_why: str | None = None
    hollow: str | None = None
    """How the model's own file lacks its weights, where DeepSpeed's or FSDP's shards have them."""
    unnamed: tuple[Unnamed, ...] = ()
    pieces: tuple[Piece, ...] = ()
    files: dict[str, FileCounts] | None = Field(None, alias="counts")
    """For one node's part, so that a file which several nodes have counts once."""
    summary: Summary | None = None
    """A verdict is stored without it, and it is stored beside the verdict."""

    @property
    def extent(self) -> Scanned:
        if self.outcome in ("unread", "skipped"):
            return "none"
        return "some" if self.unread else "all"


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


class Probe(Record):
    """A language model's loss on a short text."""

    loss: float
    chance: float
    """The loss of a model that knows nothing."""
    tokens_hash: str
    """Losses on other tokens cannot be compared."""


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
    probe: Probe | None = None
    why_not_the_gpu: str | None = None
    """Why it ran on the CPU of a machine that has a GPU."""
    peak_memory: int | None = None
    """Bytes: on a GPU what torch reserved, and on the CPU the whole process."""


class Health(Record):
    """What the comparison with the last good checkpoint found."""

    outcome: Literal["follows", "unusual", "ruined", "not compared"]
    """`unusual` means a sign that only keeps a fallback, and `ruined` one that makes a suspect."""
    reason: str | None = None
    compared_with: str | None = None
    last_good: Order | None = None
    """That one's place in the run."""
    troubles: tuple[Trouble, ...] = ()
    """Those of its line that are open as of it."""

    def clears(self, suspect: Save) -> bool:
        return any(suspect.order in trouble.cleared for trouble in self.troubles)


class Verdict(Document):
    """A checkpoint's status, and the findings that it rests on."""

    digest: str
    status: Status
    reason: str | None = None
    checked_at: Time
    read_back: ReadBack
    scan: Scan
    forward: Forward
    health: Health | None = None

    def without_summary(self) -> "Verdict":
        return self.replace(scan=self.scan.replace(summary=None))


def not_resumable(bad_state: str) -> str:
    return f"training cannot resume from it, as {bad_state}"


def judge(scan: Scan, forward: Forward, diverged: str | None = None) -> tuple[Status, str | None]:
    """The status of a checkpoint by itself, once its read-back has matched, and the reason if it is not `verified`."""
    if scan.outcome == "failed":
        return "rejected", scan.reason
    if diverged:
        return "rejected", diverged
    if scan.hollow:
        return "intact", f"{scan.hollow}, so its weights are only in the sharded training state"
    if forward.outcome == "failed":
        return "rejected", forward.reason
    if scan.outcome == "skipped":
        return "pending", scan.reason
    if scan.outcome == "unread":
        return "intact", f"not scanned: {scan.reason}"
    if forward.outcome == "passed":
        return "verified", None
    if scan.unread:
        return "intact", "; ".join(
            filter(None, [f"partly not scanned: {scan.unread_why or scan.unread[0]}", forward.reason])
        )
    return "intact", forward.reason


def with_health(
    status: Status, reason: str | None, health: Health | None, *, is_held: bool
) -> tuple[Status, str | None]:
    """What `judge` has returned, once the comparison with the last good checkpoint counts too."""
    if not health or status not in ("intact", "verified"):
        return status, reason
    if is_held:
        return "suspect", health.reason or "it did not follow from the last good checkpoint"
    return status, "; ".join(filter(None, [health.reason and f"warning: {health.reason}", reason])) or None
