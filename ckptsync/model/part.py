"""What is stored about a checkpoint from several nodes, until its parts are joined."""

from collections.abc import Mapping
from typing import ClassVar

from pydantic import Field

from ckptsync.model.manifest import FileRole, Order, Payload, SafePath, Save
from ckptsync.model.record import Document, Record, Time
from ckptsync.model.verdict import Forward, Health, Scan

PARTS = ".ckptsync/parts"


class Part(Save):
    """One node's files of a checkpoint that is not complete yet."""

    id: SafePath
    stored_at: Time
    node: int
    nodes: int
    began_at: Time
    ended_at: Time
    seen_at: Time = 0
    """When its node last saw that no later save had replaced it."""
    coordinator: bool = False
    """It holds DCP's `.metadata`, which is written after every node's shards."""
    stat_hash: str = Field(alias="view")
    """Of all that the node sees of the checkpoint. Nodes on a shared file system have the same one."""
    sent_all: bool = Field(True, alias="whole_view")
    """The node sent all that it sees, and not only its share."""
    backlog: tuple[str, ...] = ()
    """The first few of the other checkpoints that the node may yet send."""

    @property
    def folder(self) -> str:
        return f"{PARTS}/{self.id}"

    @property
    def manifest_path(self) -> str:
        return f"{self.folder}.json"


class PartManifest(Document):
    """A part's files, and what its node's checks found in them."""

    compact: ClassVar[bool] = True

    payloads: dict[SafePath, Payload]
    roles: dict[SafePath, FileRole] | None = None
    held: tuple[str, ...]
    """What `pull --node` gives this node."""
    needs: dict[str, int | None]
    """The files that its files name, with their sizes where those are known."""
    facts: dict[str, Mapping[str, int]] = Field(default_factory=dict)
    """By folder, what its files say about the checkpoint, such as the number of ranks."""
    proved: tuple[str, ...]
    """The files that the node has read back."""
    sampled: bool = False
    scan: Scan
    forward: Forward | None = None
    """Over all that the node sees. Whether that was enough is known only once every part is there."""
    by_loader: bool = False
    was_searched: bool = False
    ruin: Health | None = None
    """The trouble that the node found beside its own earlier parts, which the store has not seen."""


class Score(Record):
    """The run's metric for a checkpoint that is not joined yet, from the one node that has the trainer's state."""

    metrics: dict[str, float | None]
    order: Order
    written_at: Time
