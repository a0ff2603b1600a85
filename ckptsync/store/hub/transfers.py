"""Uploads and downloads: runs the mover, kills it when bytes stop moving, and tries again."""

import contextlib
import errno
import functools
import os
import re
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import constants

from ckptsync.config import tuning
from ckptsync.errors import NeedsPerson, QuotaFull
from ckptsync.model.manifest import Payload
from ckptsync.store.hub.client import Client, Forbidden, Missing, Transient, endpoint, is_quota
from ckptsync.store.hub.login import current_token
from ckptsync.store.hub.movers import Allowance, Movers, processes
from ckptsync.store.hub.xet_cache import XetCache
from ckptsync.store.mover.receiving import receive
from ckptsync.util import text
from ckptsync.util.children import Child, ChildDied
from ckptsync.util.limit import Limit

Row = dict[str, Any]

_DISK_ERRORS = (errno.ENOENT, errno.EACCES, errno.EISDIR, errno.ENOSPC, errno.EROFS, errno.EDQUOT, errno.EFBIG)
_FEW_FILES = 50
"""The Hub limits plain downloads, so more small files than this are fetched over Xet."""
_PLAINLY_THE_NETWORK = re.compile(r"\b(5\d\d|40[138]|418|429) [A-Z]|error sending request|connection|timed out", re.I)
_MAY_BE_THE_QUOTA = "The Hub's storage refuses uploads with a fresh token too (403), so its quota may be full"
_HEADWAY = 1_000_000


@dataclass(frozen=True)
class Wanted:
    """A file to fetch and hash. With no `to`, nothing is written. What `to` holds already is taken as its start.

    A pack is unpacked on the way.
    """

    payload: Payload
    to: Path | None = None
    ranges: tuple[tuple[int, int], ...] = ()
    base: Path | None = None
    """The unpacked base, for a pack that has one."""

    @property
    def bytes(self) -> int:
        """How many come from the Hub."""
        return sum(end - start for start, end in self.ranges) or self.payload.stored.bytes

    def as_row(self) -> Row:
        stored = self.payload.stored
        row = {"xet_hash": stored.xet_hash, "size": stored.bytes, "bytes": self.bytes, "ranges": self.ranges}
        unpack = {"size": self.payload.bytes, "base": self.base and str(self.base)} if self.payload.pack else None
        return row | {"to": self.to and str(self.to), "unpack": unpack}


@dataclass(frozen=True)
class ToPack:
    """A file that is packed on its way up."""

    path: Path
    stretches: Sequence[Sequence[int]]
    base: Path | None = None


@dataclass(frozen=True)
class Control:
    """A job's hold on its transfer: the token that cancels it, and where to report how many bytes have moved."""

    cancel: threading.Event
    meter: Callable[[int], None] = lambda _: None


class _GaveWay(Exception):
    """A transfer stood still while others waited for its memory."""


class _Denied(Transient):
    """A 403 on an upload. A token that has expired gets one, and so does a full quota, whose text Xet drops."""


class _Rerouted(Exception):
    """--max-rate was set or lifted, and a mover cannot change its proxy."""


class Transfers:
    """Moves the bytes of one run. Several threads may use it at once."""

    def __init__(self, client: Client, token_route: str, cache: XetCache, movers: Movers, repo: str | None) -> None:
        """`repo` is `None` for a bucket, which has no route but Xet."""
        self._client, self._token_route, self._repo = client, token_route, repo
        self._cache, self._movers = cache, movers
        self._tokens: dict[str, Row] = {}

    def has_xet(self, right: str) -> bool:
        if constants.HF_HUB_DISABLE_XET and self._repo:
            return False
        try:
            self._access(right)
        except Missing:
            if not self._repo:
                raise NeedsPerson("This endpoint has no Xet storage, which buckets need; use a repo.") from None
            return False
        return True

    def warm_up(self) -> None:
        """Starts a mover, so that it is ready by the time that a command has read the ledger."""
        with contextlib.suppress(OSError), self._cache.in_use() as cache:
            processes.start_ahead(self._movers.throttle.applied_to(_environment(cache)))

    def upload(
        self,
        files: Mapping[str, Path | ToPack | bytes],
        arrived: Callable[[str, Payload], None],
        control: Control,
        afresh: bool = False,
    ) -> None:
        """`afresh` sends every byte, whatever the Hub is thought to have."""
        rows = {name: _row_for(file) for name, file in files.items()}
        plain = sum(row["bytes"] for row in rows.values() if "pack" not in row)
        is_mostly_packed = plain < sum(row["bytes"] for row in rows.values()) / 10
        if afresh:
            self.forget()

        def job() -> Row:
            if not self.has_xet("write"):
                return {"do": "upload_lfs", "endpoint": endpoint(), "token": current_token(), "repo": self._repo}
            config: Row = {"deduplication.global_dedup_query_enabled": not afresh}
            if is_mostly_packed:
                # Xet would spend time on finding that a pack gets no smaller.
                config["xorb.compression_policy"] = "none"
            return {"do": "upload", "access": self._access("write"), "config": config}

        self._move(job, rows, lambda name, fields: arrived(name, Payload(**fields)), control)

    def fetch(
        self,
        wanted: Mapping[str, Wanted],
        url: Callable[[str], str] | None,
        arrived: Callable[[str, str], None],
        control: Control,
        is_purged: Callable[[Payload], bool],
    ) -> None:
        """Reports each file's sha256. One that the Hub does not have gets none, or an empty one.

        With no `url`, only what can be fetched by its Xet hash is, and only one try is made: the Hub may refuse that.
        """
        # Starting the mover costs more than a plain request for a small file does.
        smallest = 1_000_000 if url and len(wanted) <= _FEW_FILES else 0
        large = {name: w for name, w in wanted.items() if w.payload.stored.xet_hash and w.bytes > smallest}
        rows = {name: w.as_row() for name, w in large.items()} if large and self.has_xet("read") else {}
        plain = {name: w for name, w in wanted.items() if name not in rows}
        done = dict.fromkeys(["", *plain], 0)

        def advance(name: str, count: int) -> None:
            self._client.sleep(0, control.cancel)
            done[name] = count
            control.meter(sum(done.values()))

        def get(name: str) -> None:
            assert url
            try:
                attempt = functools.partial(self._get, url(name), plain[name], functools.partial(advance, name))
                arrived(
                    name, self._client.retrying(attempt, cancel=control.cancel, headway=lambda: _written(plain[name]))
                )
            except (Missing, Forbidden) as error:
                if isinstance(error, Forbidden) and not is_purged(plain[name].payload.stored):
                    raise

        def job() -> Row:
            return {"do": "fetch", "access": self._access("read"), "patient": bool(url)}

        def note(name: str, sha256: str) -> None:
            if sha256 or not pauses:
                del rows[name]
                arrived(name, sha256)

        # Storage may say 404 for a moment, and a file that counts as missing sets a job back.
        pauses = [tuning.seconds("patience") / share for share in (15, 30, 60)] if url else []
        moving = Control(control.cancel, lambda count: advance("", count))
        pool = ThreadPoolExecutor(4)
        try:
            results = pool.map(get, plain if url else ())
            self._move(job, dict(rows), note, moving, patient=bool(url))
            while rows and pauses:
                self._client.sleep(pauses.pop(), control.cancel)
                self._move(job, dict(rows), note, moving)
            list(results)
        finally:
            pool.shutdown(cancel_futures=True)

    def _get(self, url: str, wanted: Wanted, advance: Callable[[int], None]) -> str:
        def blocks(there: int) -> Iterator[bytes]:
            for start, end in wanted.ranges or [(there, wanted.bytes)] * (there < wanted.bytes):
                span = {"Range": f"bytes={start}-{end - 1}"} if start or wanted.ranges else {}
                with self._client.stream("GET", url, headers=span | {"Cache-Control": "no-cache"}) as response:
                    yield from response.iter_bytes()

        return receive(wanted.as_row(), blocks, advance, cores=1)

    def _move(
        self,
        job: Callable[[], Row],
        rows: Mapping[str, Row],
        arrived: Callable[[str, Any], None],
        control: Control,
        *,
        patient: bool = True,
    ) -> None:
        """Has a mover carry out `job` for all the rows. Each new try takes only the files that have not arrived."""
        left, furthest, denied_at = dict(rows), 0, None
        stall = tuning.seconds("timeout")
        stall_with_queue = stall / 6

        def follow(child: Child, order: Row, limit: Limit, proxy: str | None) -> None:
            nonlocal furthest
            before = sum(row["bytes"] for name, row in rows.items() if name not in left)
            state, moved_at = None, time.monotonic()
            while "end" not in (message := child.receive(max(stall, 10))):
                furthest = max(furthest, before + message.get("done", 0))
                if "error" in message:
                    raise self._failure(order, message)
                for name, result in message.get("finished", {}).items():
                    del left[name]
                    arrived(name, result)
                if self._movers.throttle.url != proxy:
                    raise _Rerouted
                if message != state:
                    state, moved_at = message, time.monotonic()
                    if "done" in message:
                        control.meter(before + message["done"])
                elif time.monotonic() - moved_at > stall:
                    raise TimeoutError
                elif time.monotonic() - moved_at > stall_with_queue and limit.has_queue():
                    raise _GaveWay

        def take_turn() -> None:
            # The requests for this come before the turn, so that one which hangs holds no other run's memory.
            order: Row = job() | {"files": [row | {"name": name} for name, row in left.items()]}
            with self._turn_for(order, control.cancel) as (limit, allowance), self._cache.in_use() as cache:
                order |= allowance._asdict() | {"config": _xet_config(allowance) | order.get("config", {})}
                proxy, environment = self._movers.throttle.url, self._movers.throttle.applied_to(_environment(cache))
                with processes.child(environment, control.cancel) as child:
                    child.send(order)
                    follow(child, order, limit, proxy)

        def attempt() -> None:
            # Both limits double when they are hit: the Hub may really need longer, as it can for a very large file.
            nonlocal stall, stall_with_queue, denied_at
            while left:
                try:
                    take_turn()
                    return
                except _Rerouted:
                    pass
                except _Denied:
                    if denied_at == len(left):
                        raise QuotaFull(_MAY_BE_THE_QUOTA, "free some storage, or check the token's rights") from None
                    denied_at = len(left)
                    raise
                except _GaveWay:
                    stall_with_queue *= 2
                except TimeoutError:
                    waited, stall = stall, stall * 2
                    raise Transient(f"A transfer stood still for {text.duration(waited)}", "try again later") from None
                except ChildDied as death:
                    raise Transient(f"The transfer process died ({death})", "try again") from None

        if patient:
            self._client.retrying(attempt, cancel=control.cancel, headway=lambda: furthest // _HEADWAY)
        else:
            attempt()

    @contextlib.contextmanager
    def _turn_for(self, order: Row, cancel: threading.Event) -> Iterator[tuple[Limit, Allowance]]:
        movers, sizes = self._movers, [row["bytes"] for row in order["files"]]
        packs = any(row.get("pack") or row.get("unpack") for row in order["files"])
        if order["do"] == "fetch":
            with movers.turn_to_download(sizes, cancel, packs=packs) as allowance:
                yield movers.downloads, allowance
            return
        limit, allowance = movers.uploads, movers.for_upload(sum(sizes), packs=packs)
        if all("text" in row for row in order["files"]):
            limit, allowance = movers.records, allowance._replace(memory=1)
        with limit.turn(cancel, allowance.memory):
            yield limit, allowance

    def _failure(self, order: Row, message: Row) -> Exception:
        # Signed URLs are credentials.
        said = re.sub(r"\?[^\s)\"']+", "", " ".join(message["error"].split()))[:300]
        system = re.search(r"os error (\d+)\)", said)
        if (number := message["errno"] or (system and int(system[1]))) in _DISK_ERRORS:
            return OSError(number, os.strerror(number))
        if is_quota(said):
            return QuotaFull("The Hub's storage quota is full", "free some or raise it")
        # The cache may name chunks that the Hub has deleted since. /v2/shards says so with no status, in any words.
        if order["do"] == "upload" and not _PLAINLY_THE_NETWORK.search(said):
            self.forget()
        self._tokens.clear()
        if order["do"] == "upload" and re.search(r"\b403\b", said):
            return _Denied(f"A transfer failed ({said})", "try again later")
        return Transient(f"A transfer failed ({said})", "try again later")

    def _access(self, right: str) -> Row:
        route = self._token_route.format(right)
        token = self._tokens.get(right)
        if not token or token["exp"] < self._client.now() + 60:
            token = self._tokens[right] = self._client.json("GET", route)
        return {
            "endpoint": token["casUrl"],
            "token": token["accessToken"],
            "token_expiry_unix_secs": int(token["exp"]),
            "token_refresh_url": endpoint() + route,
            "token_refresh_headers": self._client.headers(),
        }

    def forget(self) -> None:
        """Drops the Xet cache and tokens, which may be from before a purge, or before the repo was made again."""
        self._tokens.clear()
        self._cache.forget()


def _row_for(file: Path | ToPack | bytes) -> Row:
    if isinstance(file, ToPack):
        return _row_for(file.path) | {"pack": {"stretches": file.stretches, "base": file.base and str(file.base)}}
    if isinstance(file, Path):
        return {"path": str(file), "bytes": file.stat().st_size}
    return {"text": file.decode("latin-1"), "bytes": len(file)}


def _written(wanted: Wanted) -> int:
    return wanted.to.stat().st_size if wanted.to and wanted.to.exists() else 0


def _xet_config(allowance: Allowance) -> Row:
    # Xet's pauses are the powers of its first one in seconds, so a shorter one would never grow.
    first_pause = "2s" if tuning.seconds("patience") >= 30 else "10ms"
    buffer = 2 * allowance.connections * allowance.piece
    return {
        # The mover decides how many of them are busy.
        **{
            f"client.ac_{bound}_{direction}_concurrency": allowance.connections
            for bound in ("min", "initial", "max")
            for direction in ("upload", "download")
        },
        "client.max_idle_connections": 2 * allowance.connections,
        "reconstruction.download_buffer_size": buffer,
        "reconstruction.download_buffer_perfile_size": 0,
        "reconstruction.download_buffer_limit": buffer,
        # What has arrived is noted often, so that a killed upload starts again near where it was.
        "data.session_xorb_metadata_flush_interval": "2s",
        "data.session_xorb_metadata_flush_max_count": 4,
        "shard.cache_size_limit": 1_000_000_000,
        # A read-back from this machine's own disk would prove nothing.
        "chunk_cache.size_bytes": 0,
        # A slow link is no fault. Standing still is, and that is watched for from here.
        "client.read_timeout": "86400s",
        "client.retry_max_attempts": 4 if first_pause == "2s" else 3,
        "client.retry_base_delay": first_pause,
        "telemetry.enabled": False,
    }


def _environment(cache: Path) -> dict[str, str]:
    inherited = {k: v for k, v in os.environ.items() if not re.fullmatch("HF_XET_(HP|HIGH_PERFORMANCE)|CKPTSYNC_.*", k)}
    return inherited | {
        "HF_XET_CACHE": str(cache),
        "HF_XET_LOG_DIR_MAX_SIZE": "10mb",
        # Xet gathers an upload's list of chunks there, and the usual one may be full.
        "TMPDIR": str(cache),
        # The mover calls hf_xet itself, and wants huggingface_hub only for the route without Xet.
        "HF_HUB_DISABLE_XET": "1",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        # Else the allocator keeps a freed block for each thread that ever used one.
        "MALLOC_ARENA_MAX": "2",
        "OPENBLAS_NUM_THREADS": "1",
        # Getting the memory for each piece from the kernel anew would take a quarter of a fast download.
        "MALLOC_MMAP_THRESHOLD_": "32000000",
        "MALLOC_TRIM_THRESHOLD_": "64000000",
        "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
    }
