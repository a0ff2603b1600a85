"""`pin.json`: what a later process needs in order to send a pin that this one leaves behind."""

from typing import Any

from pydantic import BaseModel, ConfigDict, model_validator

from ckptsync.model.manifest import Save, role_by_name
from ckptsync.model.upgrade import with_series
from ckptsync.source.candidate import Candidate


class PinFile(BaseModel):
    """A candidate, with the sizes and times of its pinned files."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    candidate: Candidate
    seen_at: float
    is_ready: bool
    """Its quiet time was over, and it has been described."""

    @model_validator(mode="before")
    @classmethod
    def _from_an_earlier_release(cls, old: Any) -> Any:
        """Those wrote a candidate's fields side by side, and knew no series."""
        if "stamp" not in old:
            return old
        files, candidate = old["files"], {key: old[key] for key in ("number", "one_file", "marked")}
        outline = {key: old[key] for key in ("name", "saved_at", "found_at")} | {"stamps": [old["stamp"]]}
        outline |= {"bytes": sum(file[0] for file in files.values()), "files": len(files)}
        candidate |= {
            "save": with_series(Save(**old.get("save") or outline)),
            "files": {"folder": "", "stats": files},
            "roles": {path: role for path in files if (role := role_by_name(path, files))},
            "part": {key: old[key] for key in ("needs", "facts", "began_at", "ended_at")}
            | {"is_piece": not old["whole"]},
        }
        return {"candidate": candidate, "seen_at": old["seen_at"], "is_ready": bool(old.get("save"))}
