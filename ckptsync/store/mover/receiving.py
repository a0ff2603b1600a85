"""What becomes of a download's bytes: they are unpacked if need be, hashed, and written in order.

So a file can be taken up where it ends. The parent uses this too, for what it fetches without Xet.
"""

import contextlib
import hashlib
from collections.abc import Callable, Iterable
from io import BufferedRandom, BufferedWriter
from pathlib import Path
from typing import Any, BinaryIO

from ckptsync.util import state
from ckptsync.util.writing import free_the_cache_behind, write_all

DAMAGED = "damaged"
"""Given in place of a hash for bytes that cannot be the file."""

_BOOKMARK_EVERY = 32 << 20


def bookmark_of(path: Path) -> Path:
    """Beside a file that is being unpacked, this says how much of it came from how much of the pack."""
    return path.with_name(f".ckptsync-at-{hashlib.sha256(path.name.encode()).hexdigest()[:16]}")


def resume_point(file: dict[str, Any]) -> int:
    """How much of the stored object an earlier try has dealt with."""
    if file["unpack"]:
        return _bookmark(file)[0]
    return Path(file["to"]).stat().st_size if file["to"] and Path(file["to"]).exists() else 0


def receive(
    file: dict[str, Any], blocks: Callable[[int], Iterable[bytes]], advance: Callable[[int], None], cores: int
) -> str:
    """Returns the file's sha256. `blocks` yields the stored object from a given point on."""
    count = resume_point(file)

    def counted() -> Iterable[bytes]:
        nonlocal count
        for block in blocks(count):
            yield block
            advance(count := count + len(block))
            if count > file["bytes"]:
                return

    if file["pipe"]:
        with Path(file["pipe"]).open("wb") as pipe:
            return _plain(counted(), pipe)
    with Path(file["to"]).open("a+b") if file["to"] else contextlib.nullcontext() as out:
        return _unpacked(file, counted(), out, cores) if file["unpack"] else _plain(counted(), out)


def _plain(blocks: Iterable[bytes], out: BufferedRandom | BufferedWriter | None) -> str:
    digest = hashlib.sha256()
    if isinstance(out, BufferedRandom):
        out.seek(0)
        digest = hashlib.file_digest(out, "sha256")

    def hashed() -> Iterable[bytes]:
        for block in blocks:
            digest.update(block)
            yield block

    def write(block: bytes, is_behind: bool) -> None:
        if out:
            out.write(block)
            # The trainer is about to load the file, so it stays in memory unless that holds the download up.
            if is_behind:
                free_the_cache_behind(out)

    write_all(hashed(), write)
    return digest.hexdigest()


def _unpacked(file: dict[str, Any], blocks: Iterable[bytes], out: BinaryIO | None, cores: int) -> str:
    from ckptsync.packing.codec import BadPack
    from ckptsync.packing.streams import Unpacker

    bookmark = bookmark_of(Path(file["to"] or "nowhere"))
    with Unpacker(file["unpack"]["size"], file["unpack"]["base"], out, cores) as unpacker:
        if out:
            unpacker.go_on_from(*_bookmark(file))
        noted = unpacker.done
        try:
            for block in blocks:
                unpacker.feed(block)
                if out and unpacker.done - noted > _BOOKMARK_EVERY:
                    out.flush()
                    noted = unpacker.done
                    state.save(bookmark, {"pack": file["unpack"]["pack"], "consumed": unpacker.consumed, "done": noted})
            sha256 = unpacker.finish()
        except BadPack:
            sha256 = DAMAGED
    if out:
        bookmark.unlink(missing_ok=True)
    return sha256


def _bookmark(file: dict[str, Any]) -> tuple[int, int]:
    with contextlib.suppress(OSError):
        match state.load(bookmark_of(Path(file["to"]))) if file["to"] else None:
            case {"pack": pack, "consumed": int(consumed), "done": int(done)} if pack == file["unpack"]["pack"]:
                return (consumed, done) if done <= Path(file["to"]).stat().st_size else (0, 0)
    return 0, 0
