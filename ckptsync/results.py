"""What the Python API returns. `--json` prints the same fields."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True)
class Trouble:
    """Something that has gone wrong in a line, and has not passed."""

    since_step: int | None
    since: str
    """The first save that showed it, which may have been removed by now."""
    reason: str
    fallback: str | None
    """The last good checkpoint before it."""
    remedy: str


@dataclass(frozen=True)
class Checkpoint:
    name: str
    step: int | None
    status: Literal["pending", "intact", "verified", "suspect", "rejected"]
    path: str
    """Its folder inside the repo or bucket, or on the disk."""
    bytes: int
    files: int
    digest: str
    generation: int
    reason: str | None
    """Why it is not `verified`, or why training cannot resume from it."""
    mark: Literal["keep", "bad"] | None
    resumable: bool
    metrics: dict[str, float | None]
    saved_at: str
    group: str = field(default="", kw_only=True)
    """Its line, unless --group-by says otherwise. The rules apply to each by itself."""
    stored_bytes: int = field(default=0, kw_only=True)
    """What it takes in storage, without its bases. That is less than `bytes` if it is packed."""
    checked_at: str | None = field(default=None, kw_only=True)
    """When the stored copy was last read back."""
    fallback: str | None = field(default=None, kw_only=True)
    """If it is kept as one: why, and how to let it go."""
    slimmed: bool = field(default=False, kw_only=True)
    """Its optimizer state has been removed."""
    troubles: list[Trouble] = field(default_factory=list, kw_only=True)
    """Those of its line that had begun by the time it was saved."""


@dataclass(frozen=True)
class Planned(Checkpoint):
    keep: bool
    reasons: list[str]
    slim: bool = False
    """It stays without its optimizer state."""


@dataclass(frozen=True)
class Waiting:
    name: str
    reason: str


@dataclass(frozen=True)
class Series:
    """Checkpoints in the source whose names differ only in numbers or dates."""

    name: str
    """With `*` where they differ."""
    checkpoints: int
    steps: list[int]
    files: list[str]
    """Those of the newest."""


@dataclass(frozen=True)
class PackEstimate:
    """What `--pack` would store of the source's newest checkpoint, going by a sample."""

    name: str
    bytes: int
    alone: int
    earlier: str | None
    """The checkpoint before it, if the source has one."""
    against_earlier: int | None


@dataclass(frozen=True)
class Pruned:
    checkpoints: list[Planned]
    dry_run: bool
    paths_removed: int
    bytes_removed: int
    bytes_reclaimed: int
    history_kept: str | None
    """Why removing freed no storage."""
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Pushed:
    checkpoints: list[Checkpoint] = field(default_factory=list)
    """Those that this call sent or checked, and the source's newest. Newest first."""
    sent: list[str] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)
    waiting: list[Waiting] = field(default_factory=list)
    """What is in the source and not stored."""
    notes: list[str] = field(default_factory=list)
    bytes_reclaimed: int = 0
    history_kept: str | None = None
    plan: list[Planned] | None = None
    """In a dry run, what would be kept if all that is to be sent were good."""
    series: list[Series] | None = None
    """In a dry run, how the source was understood."""
    pack_estimate: PackEstimate | None = None
    """In a dry run."""
    slimmed: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Pulled:
    checkpoint: Checkpoint
    folder: str
    expected_files: int
    found_files: int
    expected_bytes: int
    found_bytes: int
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Verified:
    checkpoint: Checkpoint
    verdict: dict[str, Any]
    """What this check found, in the form that is stored."""


@dataclass(frozen=True)
class Resumed:
    """What `ckptsync resume --json` prints."""

    path: str
    name: str
    checkpoint: Checkpoint | None
    """`None` for a local one that the store does not have, or was not asked about."""
    notes: list[str] = field(default_factory=list)
    step: int | None = field(default=None, kw_only=True)
    saved_at: str = field(default="", kw_only=True)


@dataclass(frozen=True)
class Exported:
    checkpoint: Checkpoint
    target: str
    revision: str | None
    files: list[str]
    bytes: int
    bytes_sent: int
    """What was uploaded. The rest was copied on the Hub."""
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Copied:
    origin: str
    target: str
    checkpoints: list[Checkpoint]
    """Those that this call copied or repaired or, in a dry run, would."""
    already_there: int
    bytes_sent: int
    dry_run: bool
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class StoredRun:
    dest: str
    newest_good: Checkpoint | None
    checkpoints: int
    stored_bytes: int
    """Of its checkpoints, their bases and its attached files."""
    error: str | None = None
    """Why it could not be read."""
    trouble: str | None = None
    """Why it is not safe, as far as the store and this machine show that."""
    metric: str | None = None
    best: float | None = None
    """Its best value of that, among the good checkpoints that it still has."""


@dataclass(frozen=True)
class Ranked:
    """One run of a sweep."""

    dest: str
    best: float | None
    stored_bytes: int
    keep: bool
    reason: str | None
    """Why it stays."""


@dataclass(frozen=True)
class Winnowed:
    metric: str
    runs: list[Ranked]
    """Best first."""
    deleted: "list[Deleted]"
    dry_run: bool


@dataclass(frozen=True)
class Foreign:
    """Files in DEST that ckptsync did not store, and that look like one or more checkpoints."""

    path: str
    files: int
    bytes: int


@dataclass(frozen=True)
class Adopted:
    dest: str
    found: list[Foreign]
    checkpoints: list[Checkpoint]
    """Those that are listed now."""
    dry_run: bool
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Audit:
    """What `verify --all` found out about one checkpoint."""

    dest: str
    checkpoint: Checkpoint
    problem: str | None
    no_forward_pass: str | None = None
    """Why none ran this time. A checkpoint that was `verified` stays so."""


@dataclass(frozen=True)
class Audited:
    checked: list[Audit]
    bytes_read: int
    left: int
    """The checkpoints that the budget did not reach. The next call begins with them."""
    problems: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Deleted:
    dest: str
    checkpoints: list[Checkpoint]
    attached: list[str]
    stored_bytes: int
    dry_run: bool
    bytes_reclaimed: int
    history_kept: str | None
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class CheckedSave:
    name: str
    step: int | None
    status: Literal["incomplete", "intact", "verified", "suspect", "rejected"]
    line: str
    losses: dict[str, float | None]
    signs: list[str]
    """What is wrong or unusual about it, the most telling first."""
    resumable: bool


@dataclass(frozen=True)
class Checked:
    saves: list[CheckedSave]
    """Line by line, and the oldest first in each."""
    troubles: list[Trouble]
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class TensorChange:
    name: str
    correlation: float | None
    """Of a sample of its values. There is none if it is constant, or has another shape."""
    size: tuple[float, float]
    """Its root mean square in the one checkpoint and in the other."""
    largest: tuple[float, float]
    zeros: tuple[float, float]
    """As a share of its values."""
    shapes: tuple[list[int], list[int]]


@dataclass(frozen=True)
class Difference:
    a: str
    b: str
    correlation: float | None
    """Of the median tensor."""
    changed: list[TensorChange]
    """Those that changed most come first."""
    new: list[str]
    gone: list[str]
    unchanged: list[str]
    config: dict[str, tuple[Any, Any]]
    """By file and key, the two values. One that is absent is `None`."""
    notes: list[str] = field(default_factory=list)


Action = Literal["sending", "reading back", "fetching", "checking"]


@dataclass(frozen=True)
class Transfer:
    action: Action
    name: str
    done: int
    total: int


Progress = Callable[[Transfer | None], None]
"""Called from any thread as bytes move, and with `None` when nothing is under way."""
