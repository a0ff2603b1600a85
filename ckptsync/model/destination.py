"""DEST: a repo or a bucket, and a prefix inside it."""

import re
from dataclasses import dataclass
from typing import Self
from urllib.parse import unquote, urlsplit

from ckptsync.errors import UsageError
from ckptsync.model.record import fingerprint

_NAME = re.compile(r"(?!.*(--|\.\.))\w([\w.-]{0,94}\w)?", re.ASCII)


@dataclass(frozen=True)
class Destination:
    """Where one run is stored."""

    id: str
    bucket: bool = False
    prefix: str = ""

    @classmethod
    def parse(cls, text: str) -> Self:
        browser = text.startswith(("https://", "http://", "huggingface.co/", "hf.co/"))
        path = unquote(urlsplit(text if "://" in text else f"//{text}").path) if browser else text.removeprefix("hf://")
        parts = (path.strip("/") if browser else path.rstrip("/")).split("/")
        kind = parts.pop(0) if parts[0] in ("buckets", "models", "datasets", "spaces") else "models"
        if kind in ("datasets", "spaces"):
            raise UsageError(f"{text!r} is one of the Hub's {kind}; give a model repo or a bucket.")
        names, rest = parts[:2], parts[2:]
        if browser and rest[:1] in (["tree"], ["blob"], ["commits"], ["settings"]):
            if kind == "models" and rest[1:2] not in ([], ["main"]):
                raise UsageError(f"{text!r} names the branch {rest[1]!r}; runs live on main, so give that.")
            rest = rest[1 if kind == "buckets" else 2 :]
        if len(names) < 2 or not all(map(_NAME.fullmatch, names)) or not all(map(storable, rest)):
            raise UsageError(
                f"{text!r} is not a destination; write user/repo, hf://user/repo/prefix or hf://buckets/user/name/prefix."
            )
        if ".ckptsync" in rest:
            raise UsageError(f"{text!r} lies among ckptsync's own records; choose another prefix.")
        return cls("/".join(names), kind == "buckets", "/".join(rest))

    def __str__(self) -> str:
        return f"hf://{'buckets/' if self.bucket else ''}{self.id}/{self.prefix}".rstrip("/")

    def path(self, inside: str) -> str:
        return f"{self.prefix}/{inside}" if self.prefix else inside

    @property
    def branch(self) -> str:
        """The branch that holds the newest verified checkpoint."""
        if not self.prefix:
            return "verified"
        plain = re.sub(r"[^\w.-]|\.(?=\.|$|lock$)", "-", self.prefix)
        return f"verified-{plain}" if len(plain.encode()) < 100 else f"verified-{fingerprint(self.prefix)}"


def storable(segment: str) -> bool:
    """Whether the Hub takes this as one segment of a path, and it leads nowhere else on a disk."""
    return segment not in ("", ".", "..", ".git", ".cache") and not re.search(
        r"[\x00-\x1f\x7f\\\ud800-\udfff]", segment
    )
