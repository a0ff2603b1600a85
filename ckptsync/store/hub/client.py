"""Requests to the Hub, each with a time limit and retries, and its refusals turned into our errors.

`HfApi` is not used, because its calls can hang for ever, and curing that would change the client for the whole process.
"""

import contextlib
import functools
import itertools
import os
import re
import threading
import time
import urllib.request
from collections.abc import Iterator
from email.utils import parsedate_to_datetime
from typing import Any
from urllib.parse import urlsplit

import httpx2
from huggingface_hub import constants

from ckptsync.config import tuning
from ckptsync.errors import Cancelled, Error, NeedsPerson, QuotaFull
from ckptsync.model.destination import Destination
from ckptsync.store.failures import Conflict, Forbidden, Missing, Transient, Vanished
from ckptsync.store.hub.login import current_token
from ckptsync.store.retries import Retries
from ckptsync.store.throttle import Throttle
from ckptsync.util import text

_INSIDE_A_BUCKET = r"/buckets/[^/]+/[^/]+/"
"""A bucket has no preconditions, so a 409 there means that its directory is being rebuilt."""
_COMMIT_LIMIT = "repository commit"
"""The Hub says "repository commits" or "repository commit creation"."""
_BAD_PROXY = (
    "HTTPS_PROXY, HTTP_PROXY or ALL_PROXY is not a proxy that can be used; "
    "write http://user:password@host:port, with special characters percent-encoded."
)


class Refused(Conflict):
    """A 409 or a 412, which is how the Hub says that someone else wrote first. `said` are its own words."""

    def __init__(self, message: str, said: str) -> None:
        super().__init__(message)
        self.said = said


class Unanswered(Transient):
    """The Hub may have carried out the request, or may still do so."""


def endpoint() -> str:
    return constants.ENDPOINT.rstrip("/")


def is_offline(dest: Destination) -> bool:
    """Whether it is out of reach on purpose. An offline cluster still has its folders and its own S3."""
    return dest.is_on_the_hub and bool(constants.HF_HUB_OFFLINE)


class Client(Retries):
    """Makes the requests of one run. Any thread may use it, and `cancel` ends them all."""

    def __init__(self, subject: str, cancel: threading.Event, throttle: Throttle) -> None:
        super().__init__(subject, cancel)
        self._throttle = throttle
        self._clock_offset = 0.0

    def now(self) -> float:
        """The time by the Hub's clock, which all writers share."""
        return time.time() + self._clock_offset

    def headers(self) -> dict[str, str]:
        token = current_token()
        if token and not re.fullmatch(r"[!-~]+", token):
            raise NeedsPerson("The Hub token holds a space or an odd character; set it again with `hf auth login`.")
        return {"User-Agent": "ckptsync"} | ({"Authorization": f"Bearer {token}"} if token else {})

    def request(self, method: str, path: str, **options: Any) -> Any:
        return self.retrying(lambda: self.request_once(method, path, **options))

    def request_once(self, method: str, path: str, **options: Any) -> Any:
        with self.stream(method, path, **options) as response:
            response.read()
            return response

    def json(self, method: str, path: str, **options: Any) -> Any:
        return self.retrying(lambda: self.parse(self.request_once(method, path, **options)))

    def content(self, path: str, limit: int) -> bytes:
        """A small file. Of a larger one, it stops once it has more than `limit` bytes."""

        def attempt() -> bytes:
            data = bytearray()
            with self.stream("GET", path) as response:
                for block in response.iter_bytes():
                    data += block
                    if len(data) > limit:
                        break
            return bytes(data)

        return self.retrying(attempt)

    def pages(self, path: str, most: int | None = None) -> Iterator[Any]:
        """Yields a listing's rows. If there are more than `most` pages, a `None` takes the place of the rest."""

        def page() -> tuple[Any, str | None]:
            response = self.request_once("GET", path)
            return self.parse(response), response.links.get("next", {}).get("url")

        for _ in itertools.islice(itertools.count(), most):
            rows, following = self.retrying(page)
            yield from rows
            if not following:
                return
            # Only the cursor is taken from the link, so that the token goes to no other host.
            path = f"{path.partition('?')[0]}?{urlsplit(following).query}"
        yield None

    @contextlib.contextmanager
    def stream(self, method: str, path: str, *, slow: bool = False, accept: int = 200, **options: Any) -> Iterator[Any]:
        """One attempt. `slow` is for commits, which the Hub itself gives a minute."""
        if self.cancel.is_set():
            raise Cancelled
        if constants.HF_HUB_OFFLINE:
            raise NeedsPerson("HF_HUB_OFFLINE is set, so the Hub is out of reach; unset it for ckptsync.")
        headers = self.headers() | options.pop("headers", {})
        timeout = tuning.seconds("timeout") * (2 if slow else 1)
        try:
            with _session(self._throttle.url, os.getpid()).stream(
                method, endpoint() + path, headers=headers, timeout=timeout, **options
            ) as reply:
                self._set_clock(reply.headers.get("Date"))
                if reply.status_code >= 400 and reply.status_code != accept:
                    reply.read()
                    raise self._refusal(reply)
                yield reply
        except httpx2.RequestError as error:
            is_late = isinstance(error, httpx2.TimeoutException)
            cause = "no answer in time" if is_late else str(error) or type(error).__name__
            raise Unanswered(
                f"Cannot reach the Hub at {urlsplit(endpoint()).hostname} ({cause.rstrip('.')})",
                "check the network and try again",
            ) from error

    def parse(self, response: Any) -> Any:
        try:
            return response.json()
        except ValueError:
            raise Transient("The Hub's answer is not JSON", "check HF_ENDPOINT and any proxy") from None

    def _set_clock(self, date: str | None) -> None:
        with contextlib.suppress(TypeError, ValueError):
            offset = parsedate_to_datetime(date or "").timestamp() - time.time()
            # The header has whole seconds, and is worse than our own clock unless that is plainly off.
            self._clock_offset = offset if abs(offset) > 5 else 0

    def _refusal(self, response: Any) -> Error:
        status = response.status_code
        said = response.headers.get("X-Error-Message") or " ".join(response.text.split())[:200] or "no reason given"
        said = said.rstrip(".").replace(current_token() or "\0", "<token>")
        if status == 401:
            whose = "The Hub refuses the token" if current_token() else f"{self.subject} needs a token"
            return NeedsPerson(f"{whose}; run `hf auth login`, or set HF_TOKEN to a valid one.")
        if response.headers.get("X-Error-Code") == "EgressLimitReached":
            return NeedsPerson("The account's download allowance is used up; raise it, or use --read-back sampled.")
        if status == 407:
            return NeedsPerson("The proxy refuses the login; correct the user and password in HTTPS_PROXY.")
        if status == 429:
            pause = _pause(response.headers, said)
            what = "commits" if _COMMIT_LIMIT in said else "requests"
            return Transient(
                f"The Hub limits {what} just now", f"try again in {text.duration(pause or 60)}", retry_after=pause
            )
        if status >= 500 or status == 408:
            kind = Transient if status == 503 else Unanswered
            return kind(
                f"The Hub is failing ({status}: {said})", "try again later", retry_after=_pause(response.headers, "")
            )
        if is_quota(said):
            return QuotaFull(f"The Hub's storage quota is full ({said})", "free some or raise it")
        if status == 403:
            return Forbidden(f"The Hub denies access to {self.subject} ({said}); use a token that has it.")
        if status == 404:
            message = f"Something is missing from {self.subject} ({said}); check DEST and try again."
            return Missing(message, response.headers.get("X-Error-Code", ""))
        if status == 409 and ("conflicting operation" in said or re.search(_INSIDE_A_BUCKET, response.url.path)):
            return Transient(f"The Hub is busy with {self.subject} ({said})", "try again in a moment")
        if status in (409, 412):
            return Refused(f"Other commits to {self.subject} keep coming first; try again when it is quieter.", said)
        if "LFS pointer" in said:
            return Vanished(f"The Hub lost a file between its upload and its commit to {self.subject}", "try again")
        if status == 402 or re.search("valid (token|Hugging Face secrets)", said):
            return NeedsPerson(f"The Hub refuses this ({said}); put that right and try again.")
        return Error(f"The Hub refuses a request for {self.subject} ({status}: {said}); run `ckptsync doctor`.")


@functools.lru_cache(maxsize=4)
def _session(proxy: str | None, _pid: int) -> httpx2.Client:
    """A forked process gets its own. With no `proxy`, the environment may name one."""
    # An error's own text may hold a part of the proxy's password.
    try:
        session = httpx2.Client(follow_redirects=True)
    except (httpx2.InvalidURL, ValueError, ImportError):
        raise NeedsPerson(_BAD_PROXY) from None
    except OSError as error:
        raise NeedsPerson(f"The certificates cannot be read ({error.strerror}); correct SSL_CERT_FILE.") from None
    if not proxy:
        return session
    if any(url.startswith("socks") for url in urllib.request.getproxies().values()):
        raise NeedsPerson(_BAD_PROXY)
    return httpx2.Client(proxy=proxy, follow_redirects=True)


def is_quota(message: str) -> bool:
    return bool(re.search(r"storage (limit|space|quota)|credit recharge", message, re.IGNORECASE))


def _pause(headers: Any, said: str) -> float:
    if _COMMIT_LIMIT in said:
        # The RateLimit header counts other requests, and says nothing about this limit.
        if named := re.search(r"in (?:about )?(\d+) (second|minute|hour)", said):
            return int(named[1]) * {"second": 1, "minute": 60, "hour": 3600}[named[2]]
    elif window := re.search(r"r=0;\s*t=(\d+)", headers.get("RateLimit", "")):
        return int(window[1])
    retry_after = headers.get("Retry-After", "")
    return int(retry_after) if retry_after.isdigit() else 600 if _COMMIT_LIMIT in said else 0
