"""Uploads and downloads on the Hub: over Xet, or with plain requests where that is off or not worth it."""

import contextlib
import errno
import functools
import os
import re
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor

from huggingface_hub import constants

from ckptsync.config import tuning
from ckptsync.errors import NeedsPerson, QuotaFull
from ckptsync.model.manifest import Payload
from ckptsync.store.failures import Forbidden, Missing, Transient
from ckptsync.store.hub.client import Client, endpoint, is_quota
from ckptsync.store.hub.login import current_token
from ckptsync.store.hub.xet_cache import XetCache
from ckptsync.store.mover.receiving import receive
from ckptsync.store.movers import Allowance, Movers
from ckptsync.store.transfers import Control, Denied, Row, Source, Transfers, Wanted, row_for

_DISK_ERRORS = (errno.ENOENT, errno.EACCES, errno.EISDIR, errno.ENOSPC, errno.EROFS, errno.EDQUOT, errno.EFBIG)
_FEW_FILES = 50
"""The Hub limits plain downloads, so more small files than this are fetched over Xet."""
_PLAINLY_THE_NETWORK = re.compile(r"\b(5\d\d|40[138]|418|429) [A-Z]|error sending request|connection|timed out", re.I)


class XetTransfers(Transfers):
    """Those of one run in a repo or a bucket."""

    def __init__(self, client: Client, token_route: str, cache: XetCache, movers: Movers, repo: str | None) -> None:
        """`repo` is `None` for a bucket, which has no route but Xet."""
        super().__init__(client, movers)
        self._client, self._token_route, self._repo, self._cache = client, token_route, repo, cache
        self._tokens: dict[str, Row] = {}

    def can_stream(self) -> bool:
        return self.has_xet("write")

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

    def upload(
        self,
        files: Mapping[str, Source | bytes],
        arrived: Callable[[str, Payload], None],
        control: Control,
        afresh: bool = False,
    ) -> None:
        """`afresh` sends every byte, whatever the Hub is thought to have."""
        rows = {name: row_for(file) for name, file in files.items()}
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

        self.move(job, rows, lambda name, fields: arrived(name, Payload(**fields)), control)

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
                again = () if plain[name].pipe else Transient
                arrived(name, self._client.retrying(attempt, again, control.cancel, lambda: _written(plain[name])))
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
            self.move(job, dict(rows), note, moving, patient=bool(url))
            while rows and pauses:
                self._client.sleep(pauses.pop(), control.cancel)
                self.move(job, dict(rows), note, moving)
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

    def _within(self, allowance: Allowance, order: Row) -> Row:
        return super()._within(allowance, order) | {"config": _xet_config(allowance) | order.get("config", {})}

    @contextlib.contextmanager
    def _environment(self) -> Iterator[dict[str, str]]:
        with super()._environment() as inherited, self._cache.in_use() as cache:
            yield {k: v for k, v in inherited.items() if k not in ("HF_XET_HP", "HF_XET_HIGH_PERFORMANCE")} | {
                "HF_XET_CACHE": str(cache),
                "HF_XET_LOG_DIR_MAX_SIZE": "10mb",
                # Xet gathers an upload's list of chunks there, and the usual one may be full.
                "TMPDIR": str(cache),
                # The mover calls hf_xet itself, and wants huggingface_hub only for the route without Xet.
                "HF_HUB_DISABLE_XET": "1",
                "HF_HUB_DISABLE_PROGRESS_BARS": "1",
            }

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
            return Denied(f"A transfer failed ({said})", "try again later")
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
