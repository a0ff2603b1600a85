"""What all stored records share: their base class and their format number."""

import json
from typing import Self

from pydantic import BaseModel, ConfigDict

from ckptsync.errors import BadCheckpoint, NewerFormat

FORMAT = 1


class Damaged(BadCheckpoint):
    """Something on the Hub is missing, or is not what was stored."""


class Record(BaseModel):
    # Unknown keys are carried along, so that a later version can add one without a new format number.
    model_config = ConfigDict(frozen=True, extra="allow", defer_build=True, ser_json_inf_nan="null")

    def but(self, **changes: object) -> Self:
        return self.model_copy(update=changes)


class Document(Record):
    """A record that is a file of its own."""

    format: int = FORMAT

    def encode(self) -> bytes:
        return self.model_dump_json(indent=1, exclude_none=True).encode() + b"\n"

    @classmethod
    def decode(cls, data: bytes, path: str) -> Self:
        try:
            fields = json.loads(data)
            if fields["format"] != FORMAT:
                raise NewerFormat(
                    f"{path} has format {fields['format']!r} and this ckptsync reads format {FORMAT}; upgrade ckptsync."
                )
            return cls.model_validate(fields)
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise Damaged(f"{path} is damaged") from error
