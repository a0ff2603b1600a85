"""`pin.json`: what a later process needs in order to send a pin that this one leaves behind."""

from collections.abc import Mapping
from pathlib import Path
from typing import Self

from pydantic import BaseModel, ConfigDict, Field

from ckptsync.model.manifest import Save
from ckptsync.source import names
from ckptsync.source.candidate import Candidate, Files, PartFacts
from ckptsync.source.found import File
from ckptsync.source.series import Number


class PinFile(BaseModel):
    """A candidate with the sizes and times of its pinned files. The aliases are the keys on disk."""

    model_config = ConfigDict(frozen=True, populate_by_name=True, defer_build=True)

    stat_hash: str = Field(alias="stamp")
    name: str
    files: Mapping[str, File]
    number: Number | None
    one_file: bool
    marked: bool
    marker_hash: str | None = Field(alias="seal")
    saved_at: float
    found_at: float
    seen_at: float = 0
    stands_alone: bool = Field(True, alias="whole")
    needs: Mapping[str, int | None] = Field(default_factory=dict)
    facts: Mapping[str, Mapping[str, int]] = Field(default_factory=dict)
    began_at: float = 0
    ended_at: float = 0
    is_own_folder: bool = False
    written_at: float | None = None
    is_in_a_series: bool = False
    weights: tuple[str, ...] | None = None
    has_optimizer: bool = False
    save: Save | None = None
    """Absent if the quiet time was not over."""

    @classmethod
    def of(cls, candidate: Candidate, pinned: Files, seen_at: float, save: Save | None) -> Self:
        part = candidate.part
        return cls(
            stat_hash=candidate.stat_hash,
            name=candidate.name,
            files=pinned.stats,
            number=candidate.number,
            one_file=candidate.one_file,
            marked=candidate.marked,
            marker_hash=candidate.marker_hash,
            saved_at=candidate.saved_at,
            found_at=candidate.found_at,
            seen_at=seen_at,
            stands_alone=not part.is_piece,
            needs=part.needs,
            facts=part.facts,
            began_at=part.began_at,
            ended_at=part.ended_at,
            is_own_folder=candidate.is_own_folder,
            written_at=candidate.written_at,
            is_in_a_series=candidate.is_in_a_series,
            weights=candidate.weights,
            has_optimizer=candidate.has_optimizer,
            save=save,
        )

    def candidate(self, folder: Path) -> Candidate:
        return Candidate(
            stat_hash=self.stat_hash,
            name=self.name,
            files=Files(folder, self.files),
            number=self.number,
            one_file=self.one_file,
            saved_at=self.saved_at,
            found_at=self.found_at,
            marked=self.marked,
            marker_hash=self.marker_hash,
            part=PartFacts(not self.stands_alone, self.needs, self.facts, self.began_at, self.ended_at),
            is_own_folder=self.is_own_folder,
            written_at=self.written_at,
            is_in_a_series=self.is_in_a_series,
            weights=self.weights or tuple(filter(names.is_model, self.files)),
            has_optimizer=self.has_optimizer,
        )
