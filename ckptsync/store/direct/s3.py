"""A run under a prefix of an S3 bucket. obstore moves the bytes, and botocore makes the two calls that it lacks."""

import contextlib
import functools
import hashlib
import html
import itertools
import math
import posixpath
import re
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path
from typing import Any, cast
from urllib.parse import urlsplit

import obstore
from obstore.exceptions import BaseError
from obstore.store import S3Store

from ckptsync.errors import Error, NeedsPerson, QuotaFull
from ckptsync.store.direct.aws import Account
from ckptsync.store.direct.objects import PIECE, Listed
from ckptsync.store.failures import Forbidden, Missing, Transient
from ckptsync.util import owners

_MOST_PARTS = 9_000
"""S3 takes 10,000, and a pack may come out a little larger than its file."""
_COPIED_AT_ONCE = 256 << 20
"""S3 copies at most 5 GiB in one request, and much less keeps each within its time limit."""
_FEW = 16
_NO_CODE = "no usable answer"


class S3:
    """`timeout` is for each request. A mover has none, since its parent watches it, and retries for `patience`."""

    def __init__(self, bucket: str, prefix: str, timeout: float | None = None, patience: float = 0) -> None:
        self._bucket, self._prefix, self._timeout, self._patience = bucket, prefix, timeout, patience
        self._account, self._name = Account(), f"s3://{bucket}/{prefix}".rstrip("/")
        self.keeps_versions = False

    def access(self) -> dict[str, Any]:
        return {"bucket": self._bucket, "prefix": self._prefix, "patience": self._patience}

    def create(self) -> None:
        """A prefix needs no making, and a bucket is the user's to make."""

    def remove_if_empty(self) -> None:
        """An empty prefix is none."""

    def check_writable(self) -> None:
        self.put(probe := f".ckptsync/probe-{owners.new_name()}", [], 0, 1)
        self.delete([probe])

    def check_visible(self) -> None:
        """Wrong keys or a missing bucket make the listing itself fail."""

    def list(self, folder: str) -> dict[str, Listed]:
        with self._explaining():
            rows = obstore.list(self._store, self._key(folder) or None, chunk_size=1000).collect()
        return {row["path"].removeprefix(self._prefix and f"{self._prefix}/"): _listed(row) for row in rows}

    def stat(self, paths: Collection[str]) -> dict[str, Listed]:
        folders = {posixpath.dirname(path) for path in paths} - {""} if len(paths) > _FEW else set()
        alone = [path for path in paths if posixpath.dirname(path) not in folders]
        outermost = [folder for folder in folders if folders.isdisjoint(map(str, Path(folder).parents))]
        with ThreadPoolExecutor(8) as pool:
            listings = [*pool.map(self.list, outermost), *pool.map(self._head, alone)]
        found = {path: file for listing in listings for path, file in listing.items()}
        return {path: found[path] for path in paths if path in found}

    def read(self, path: str, limit: int) -> bytes:
        with self._explaining(path):
            reply = obstore.get(self._store, self._key(path))
            self.keeps_versions = reply.meta["version"] not in (None, "null")
            return bytes(limit + 1) if reply.meta["size"] > limit else bytes(reply.bytes())

    def get(self, path: str, start: int, end: int, at_once: int) -> Iterator[bytes]:
        def piece(at: int) -> bytes:
            with self._explaining(path):
                data = obstore.get_range(self._store, self._key(path), start=at, end=min(at + PIECE, end))
            # Copying it into `bytes` would take a fifth of a fast download.
            return cast(bytes, memoryview(data))

        if start >= end and not self._head(path):
            raise self._missing(path)
        starts, ahead = iter(range(start, end, PIECE)), deque[Future[bytes]]()
        pool = ThreadPoolExecutor(at_once)
        try:
            ahead.extend(pool.submit(piece, at) for at in itertools.islice(starts, at_once))
            while ahead:
                yield ahead.popleft().result()
                ahead.extend(pool.submit(piece, at) for at in itertools.islice(starts, 1))
        finally:
            pool.shutdown(cancel_futures=True)

    def put(self, path: str, blocks: Iterable[bytes], size: int, at_once: int) -> str:
        part = max(PIECE, math.ceil(size / _MOST_PARTS))
        content = b"".join(blocks) if size <= part else iter(blocks)
        with self._explaining():
            done = obstore.put(
                self._store,
                self._key(path),
                content,
                use_multipart=size > part,
                chunk_size=part,
                max_concurrency=max(1, at_once * PIECE // part),
            )
        self.keeps_versions = done["version"] not in (None, "null")
        return _version(done["e_tag"])

    def copy(self, origin: str, target: str, size: int) -> str:
        with self._explaining(origin):
            if size <= _COPIED_AT_ONCE:
                obstore.copy(self._store, self._key(origin), self._key(target))
            else:
                self._copy_in_parts(origin, target, size)
        if not (copied := self._head(target)):
            raise self._missing(target)
        return copied[target].version

    def delete(self, paths: Collection[str]) -> None:
        # Not every server takes many in one request, and some want a checksum with it that others refuse.
        def delete_one(path: str) -> None:
            with contextlib.suppress(Missing), self._explaining(path):
                obstore.delete(self._store, self._key(path))

        with ThreadPoolExecutor(_FEW) as pool:
            deque(pool.map(delete_one, paths), maxlen=0)

    def discard_unfinished(self, sizes: Mapping[str, int]) -> None:
        """The parts of an upload that was cut short are billed until it is aborted. Not all keys may do that."""
        # MinIO lists them only by their whole key.
        for key in (self._key(path) for path, size in sizes.items() if size > PIECE):
            with contextlib.suppress(NeedsPerson, Missing), self._explaining(key):
                for upload in self._client.list_multipart_uploads(Bucket=self._bucket, Prefix=key).get("Uploads", ()):
                    if upload["Key"] == key:
                        self._client.abort_multipart_upload(Bucket=self._bucket, Key=key, UploadId=upload["UploadId"])

    def version_of(self, data: bytes) -> str | None:
        return hashlib.md5(data, usedforsecurity=False).hexdigest()

    @functools.cached_property
    def _store(self) -> S3Store:
        account, endpoint = self._account, self._account.endpoint
        if endpoint and not re.fullmatch(r"https?://[\w.:\[\]-]+(/\S*)?", endpoint, re.ASCII):
            raise NeedsPerson("The endpoint for S3 is not a plain URL", "set AWS_ENDPOINT_URL to one like https://host")
        # obstore would wrap the error of a missing key in one of its own.
        account.keys()
        limit = timedelta(seconds=self._timeout or 86400)
        options: Any = {"allow_http": True, "timeout": limit, "user_agent": "ckptsync"}
        if account.ca_bundle and not (endpoint or "").startswith("http:"):
            try:
                options["root_certificate"] = Path(account.ca_bundle).read_bytes()
            except OSError as error:
                raise NeedsPerson(
                    f"The certificates cannot be read ({error.strerror})", "correct AWS_CA_BUNDLE"
                ) from None
        config: Any = {"region": account.region, "disable_bulk_delete": True}
        # The read-back proves the bytes. A signature over them would hash each a second time.
        config |= {"unsigned_payload": True} | (
            {"endpoint": endpoint, "aws_endpoint_url_s3": endpoint} if endpoint else {}
        )
        retries: Any = {
            "max_retries": 0 if self._timeout else 6,
            "retry_timeout": timedelta(seconds=self._patience),
            "backoff": {"max_backoff": timedelta(seconds=4)},
        }
        provider: Any = account.keys
        return S3Store(
            self._bucket, config=config, client_options=options, retry_config=retries, credential_provider=provider
        )

    @functools.cached_property
    def _client(self) -> Any:
        return self._account.client(self._timeout or 30)

    def _key(self, path: str) -> str:
        return posixpath.join(self._prefix, path).rstrip("/")

    def _head(self, path: str) -> dict[str, Listed]:
        with contextlib.suppress(Missing), self._explaining(path):
            return {path: _listed(obstore.head(self._store, self._key(path)))}
        return {}

    def _copy_in_parts(self, origin: str, target: str, size: int) -> None:
        client, to = self._client, {"Bucket": self._bucket, "Key": self._key(target)}
        step, source = max(_COPIED_AT_ONCE, math.ceil(size / _MOST_PARTS)), to | {"Key": self._key(origin)}
        to["UploadId"] = client.create_multipart_upload(**to)["UploadId"]

        def copy_part(number: int, start: int) -> dict[str, object]:
            span = f"bytes={start}-{min(start + step, size) - 1}"
            done = client.upload_part_copy(**to, PartNumber=number, CopySource=source, CopySourceRange=span)
            return {"PartNumber": number, "ETag": done["CopyPartResult"]["ETag"]}

        try:
            with ThreadPoolExecutor(8) as pool:
                parts = list(pool.map(copy_part, itertools.count(1), range(0, size, step)))
            client.complete_multipart_upload(**to, MultipartUpload={"Parts": parts})
        except Exception:
            with contextlib.suppress(Exception):
                client.abort_multipart_upload(**to)
            raise

    @contextlib.contextmanager
    def _explaining(self, reading: str | None = None) -> Iterator[None]:
        """A client's own message is never passed on, since it quotes the server's whole answer, with the key's id."""
        try:
            yield
        except Exception as error:
            # obstore's 404 has no errno, unlike the error of a local file that is being sent.
            if isinstance(error, BaseError) or (isinstance(error, FileNotFoundError) and not error.errno):
                said = str(error).partition("Debug source")[0]
                status, code = re.search(r"status code: (\d{3})", said), re.search(r"<Code>(\w+)</Code>", said)
                number = int(status[1]) if status else 301 if "redirect without" in said else 0
                raise self._failure(number, code[1] if code else _trouble_in(str(error)), reading) from None
            if type(error).__module__.startswith("botocore"):
                reply = getattr(error, "response", None) or {}
                number = reply.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
                raise self._failure(number, reply.get("Error", {}).get("Code") or "no answer", reading) from None
            raise

    def _failure(self, status: int, code: str, reading: str | None) -> Error:
        name, host = self._name, urlsplit(self._account.endpoint or "//AWS").netloc
        if code == "NoSuchBucket" or (status == 404 and not reading and code != "NoSuchUpload"):
            return NeedsPerson(
                f"There is no bucket {self._bucket} at {host}", "create it, or correct DEST or AWS_ENDPOINT_URL"
            )
        if reading and status in (404, 416):
            return self._missing(reading)
        if status == 507 or re.search("Quota|StorageFull|InsufficientCapacity", code):
            return QuotaFull(f"The storage of {name} is full ({code})", "free some or raise its quota")
        if status in (301, 307) or code in ("AuthorizationHeaderMalformed", "IllegalLocationConstraintException"):
            return NeedsPerson(f"{name} is not in the region {self._account.region}", "set AWS_REGION to its own")
        if code == "RequestTimeTooSkewed":
            return NeedsPerson(f"This machine's clock is too far from that of {host}", "set it right")
        if re.search("InvalidAccessKeyId|Signature|Token", code):
            return NeedsPerson(
                f"{host} refuses the keys ({code})", "correct AWS_ACCESS_KEY_ID and its secret, or AWS_PROFILE"
            )
        if status in (401, 403):
            return Forbidden(
                f"{host} denies access to {name} ({status})", "use keys that may list, read, write and delete there"
            )
        if status in (0, 200) or (status == 502 and code == _NO_CODE):
            return Transient(
                f"Cannot reach S3 at {host} ({code})", "check the network and AWS_ENDPOINT_URL, and try again"
            )
        if status >= 500 or status in (404, 408, 409, 429) or code in ("RequestTimeout", "IncompleteBody"):
            return Transient(f"S3 at {host} is failing ({status}: {code})", "try again later")
        return NeedsPerson(f"{host} refuses a request for {name} ({status}: {code})", "check DEST and AWS_ENDPOINT_URL")

    def _missing(self, path: str) -> Missing:
        return Missing(f"{path} is missing from {self._name}; push that checkpoint again to repair it.")


def _trouble_in(said: str) -> str:
    """For a failure that has no code of S3's."""
    known = re.search(r"(?i)connection (refused|reset)|timed ?out|dns error|certificate|invalid \w+ response", said)
    return re.sub("timed ?out", "no answer in time", known[0].lower()) if known else _NO_CODE


def _listed(row: Any) -> Listed:
    return Listed(row["size"], _version(row["e_tag"]), row["last_modified"].timestamp())


def _version(etag: str | None) -> str:
    return html.unescape(etag or "").strip('"')
