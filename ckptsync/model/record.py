"""What all stored records share: their base class and their format number."""

import hashlib
import json
from datetime import UTC, datetime
from typing import Annotated, Any, ClassVar, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, PlainSerializer
from pydantic_core import to_json

from ckptsync.errors import BadCheckpoint, NewerFormat

FORMAT = 3
"""What is written. Earlier formats are read too, and `upgrade.py` gives their checkpoints a line."""


def iso(time: float) -> str:
    return datetime.fromtimestamp(time, UTC).isoformat(timespec="microseconds").replace("+00:00", "Z")


def _seconds(time: object) -> object:
    return datetime.fromisoformat(time).timestamp() if isinstance(time, str) else time


def _as_stored(time: float) -> float:
    return datetime.fromtimestamp(time, UTC).timestamp()


Time = Annotated[float, BeforeValidator(_seconds), AfterValidator(_as_stored), PlainSerializer(iso, when_used="json")]
"""Seconds since the epoch in memory, ISO 8601 in JSON.

It is rounded to JSON's microseconds as it enters a record, so that no comparison can tell whether it has been stored.
"""


def fingerprint(value: object) -> str:
    """A short hash of plain data."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:20]


class Damaged(BadCheckpoint):
    """Something stored is missing, or is not what was stored."""


class Record(BaseModel):
    """Immutable data that is stored as JSON. Every way of making one validates it, so it equals its stored copy."""

    # Unknown keys are carried along, so that a later version can add one without a new format number.
    model_config = ConfigDict(
        frozen=True, extra="allow", populate_by_name=True, defer_build=True, ser_json_inf_nan="null"
    )

    def replace(self, **changes: object) -> Self:
        """Returns a copy with these fields changed. Raises for a field that it lacks, or a value that does not fit."""
        if unknown := changes.keys() - type(self).model_fields.keys():
            raise TypeError(f"{type(self).__name__} has no field {min(unknown)!r}")
        return self.model_validate({**vars(self), **(self.model_extra or {}), **changes})

    def as_json(self) -> dict[str, Any]:
        """Returns it as plain data, with the keys that are stored."""
        return dict(json.loads(self.model_dump_json(by_alias=True, exclude_none=True)))


class Document(Record):
    """A record that is a file of its own."""

    format: int = FORMAT
    """The format that it was read in."""

    written_as: ClassVar[int] = FORMAT
    compact: ClassVar[bool] = False
    """It is written often or is large, so it is stored without spaces and defaults."""

    def encode(self) -> bytes:
        fields = self.model_dump(
            mode="json", by_alias=True, exclude_none=True, exclude_defaults=self.compact, exclude={"format"}
        )
        return (
            to_json({"format": self.written_as} | fields, indent=None if self.compact else 1, inf_nan_mode="null")
            + b"\n"
        )

    @classmethod
    def decode(cls, data: bytes, path: str) -> Self:
        try:
            fields = json.loads(data)
            if fields["format"] not in range(1, FORMAT + 1):
                raise NewerFormat(
                    f"{path} has format {fields['format']!r} and this ckptsync reads up to {FORMAT}; upgrade ckptsync."
                )
            return cls.model_validate(fields)
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise Damaged(f"The stored {path} is damaged", "restore an earlier copy of it, or push it again") from error
