"""DEST: a repo or a bucket and a prefix inside it, or a folder."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Literal, Self
from urllib.parse import unquote, urlsplit

from ckptsync.errors import UsageError
from ckptsync.model.record import fingerprint

_NAME = re.compile(r"(?!.*(--|\.\.))\w([\w.-]{0,94}\w)?", re.ASCII)
_SLOT = "{name}"
_UNPRINTABLE = r"[\x00-\x1f\x7f\ud800-\udfff]"

FORMS = "user/repo, hf://user/repo/prefix, hf://buckets/user/name/prefix, s3://bucket/prefix or ./folder."


@dataclass(frozen=True)
class Destination:
    """Where one run is stored or, with `{name}` in it, each run of a sweep."""

    id: str
    """A folder has none, and its whole path for a prefix."""
    kind: Literal["repo", "bucket", "s3", "folder"] = "repo"
    prefix: str = ""

    @classmethod
    def parse(cls, text: str) -> Self:
        dest = cls._in_a_folder(text) if is_a_path(text) else cls._in_s3(text) if text.startswith("s3://") else None
        dest = dest or cls._on_the_hub(text)
        if ".ckptsync" in dest.prefix.split("/"):
            raise UsageError(f"{text!r} lies among ckptsync's own records; choose another place.")
        return dest

    @classmethod
    def _in_a_folder(cls, text: str) -> Self:
        path = text
        if text.startswith("file:"):
            if not (url := re.fullmatch(r"file:(?://(?:localhost)?)?(/(?!/).*)", text, re.DOTALL)):
                raise UsageError(f"{text!r} names a host; write file:///path with three slashes.")
            path = unquote(url[1])
        path = "/" + os.path.abspath(os.path.expanduser(path)).lstrip("/")  # noqa: PTH100, PTH111 (links stay as given)
        if path == "/" or re.search(_UNPRINTABLE, path):
            raise UsageError(f"{text!r} cannot hold a run; choose a folder of its own, with a printable name.")
        return cls("", "folder", path)

    @classmethod
    def _in_s3(cls, text: str) -> Self:
        bucket, *rest = text.removeprefix("s3://").rstrip("/").split("/")
        is_a_prefix = not any(segment in ("", ".", "..") or re.search(_UNPRINTABLE, segment) for segment in rest)
        if not (re.fullmatch(r"[a-zA-Z0-9][\w.-]{1,254}", bucket, re.ASCII) and is_a_prefix):
            # What stands before an @ may be a key.
            shown = re.sub(r"//.*@", "//…@", text)
            raise UsageError(
                f"{shown!r} is not a place in S3; write s3://bucket/prefix, and give a host in AWS_ENDPOINT_URL."
            )
        return cls(bucket, "s3", "/".join(rest))

    @classmethod
    def _on_the_hub(cls, text: str) -> Self:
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
        has_names = len(names) == 2 and _NAME.fullmatch(names[0]) and _NAME.fullmatch(names[1].replace(_SLOT, "x"))
        if not has_names or not all(map(storable, rest)):
            raise UsageError(f"{text!r} is not a destination; write {FORMS}")
        return cls("/".join(names), "bucket" if kind == "buckets" else "repo", "/".join(rest))

    def __str__(self) -> str:
        if self.kind == "folder":
            return self.prefix
        scheme = {"repo": "hf://", "bucket": "hf://buckets/", "s3": "s3://"}[self.kind]
        return f"{scheme}{self.id}/{self.prefix}".rstrip("/")

    @property
    def is_on_the_hub(self) -> bool:
        return self.kind in ("repo", "bucket")

    def is_same_place(self, other: "Destination") -> bool:
        return self == other or (
            self.kind == other.kind == "folder" and Path(self.prefix).resolve() == Path(other.prefix).resolve()
        )

    def lies_in(self, folder: Path) -> bool:
        """Whether it is a folder, and that one or inside it. `folder` may have wildcards."""
        if self.kind != "folder":
            return False
        ours, theirs = Path(self.prefix).resolve().parts, folder.resolve().parts
        return len(ours) >= len(theirs) and all(a == b or fnmatchcase(a, b) for a, b in zip(ours, theirs, strict=False))

    def path(self, inside: str) -> str:
        return f"{self.prefix}/{inside}" if self.prefix else inside

    @property
    def is_sweep(self) -> bool:
        return _SLOT in str(self)

    def named(self, folders: Sequence[str]) -> Self:
        """A sweep's destination for one run. A name that the Hub cannot take is changed, and gets a hash."""
        name, mark = "/".join(folders), fingerprint(folders)[:6]
        plain = re.sub(r"[^a-zA-Z0-9_]*[^a-zA-Z0-9_.][^a-zA-Z0-9_]*|\.\.+", "-", name)
        room = 96 - len(self.id.partition("/")[2].replace(_SLOT, ""))
        changed = f"{plain[: max(room - 7, 0)].strip('.-')}-{mark}".lstrip("-")
        fits_a_repo = _NAME.fullmatch(name) and len(name) <= room
        fits_a_path = all(map(storable, folders)) and _SLOT not in name and ".ckptsync" not in folders
        return replace(
            self,
            id=self.id.replace(_SLOT, name if fits_a_repo else changed),
            prefix=self.prefix.replace(_SLOT, name if fits_a_path else changed),
        )

    @property
    def parent(self) -> Self | None:
        """The place below which all a sweep's runs lie. There is none if each has a repo of its own."""
        fixed = self.prefix.partition(_SLOT)[0].rpartition("/")[0] if self.is_sweep else self.prefix
        return None if _SLOT in self.id else replace(self, prefix=fixed)

    def covers(self, other: "Destination") -> bool:
        """Whether the other is one of this sweep's runs, or lies below this place."""
        pattern = (
            re.escape(str(self)).replace(re.escape(_SLOT), ".+") if self.is_sweep else re.escape(f"{self}/") + ".+"
        )
        return bool(re.fullmatch(pattern, str(other)))

    @property
    def branch(self) -> str:
        """The branch that holds the newest verified checkpoint."""
        if not self.prefix:
            return "verified"
        plain = re.sub(r"[^\w.-]|\.(?=\.|$|lock$)", "-", self.prefix)
        return f"verified-{plain}" if len(plain.encode()) < 100 else f"verified-{fingerprint(self.prefix)}"


def is_a_path(text: str) -> bool:
    """Whether DEST names a folder. A bare `a/b` is a repo."""
    return text.startswith(("/", "./", "../", "~/", "file:")) or text in (".", "..", "~")


def storable(segment: str) -> bool:
    """Whether the Hub takes this as one segment of a path, and it leads nowhere else on a disk."""
    return segment not in ("", ".", "..", ".git", ".cache") and not re.search(
        r"[\x00-\x1f\x7f\\\ud800-\udfff]", segment
    )
