"""Failures that a test asks for."""

import re
from dataclasses import dataclass

from ckptsync.testing.web import Refusal

ACTIONS = ("reset", "hang", "delay", "lose_reply", "corrupt", "fail_some")


@dataclass
class Fault:
    """What to `do` to the requests whose "METHOD /path" has a `match`, a regular expression.

        a status     refuse the request with it
        reset        close the connection
        hang         say nothing, until the client gives up or the faults are replaced
        delay        carry the request out after `seconds`, even if the client has given up
        lose_reply   carry the request out and answer 504
        corrupt      flip a bit of the reply
        fail_some    in a bucket batch, fail the first operation and every second one after it

    hf_xet first probes routes that are not served here (/v1/xorb-grants, /v1/chunks, and by default /v2/shards), so
    aim at "POST /v1/shards", "POST /v1/xorbs/" and "GET /blob/". Without Xet, uploads are "PUT /lfs/".
    """

    match: str
    do: int | str
    times: int = 1  # -1 is for ever
    skip: int = 0  # matching requests to let through first
    message: str = "injected fault"
    retry_after: float | None = None  # seconds; a 429 has 2 by default
    seconds: float = 0

    def __post_init__(self) -> None:
        re.compile(self.match)
        if not isinstance(self.do, int) and self.do not in ACTIONS:
            raise ValueError(f"`do` is a status or one of {', '.join(ACTIONS)}, not {self.do!r}")

    def strikes(self, line: str) -> bool:
        if not self.times or not re.search(self.match, line):
            return False
        self.skip -= 1
        if self.skip < 0:
            self.times -= 1
        return self.skip < 0

    def refusal(self) -> Refusal:
        wait = 2 if self.retry_after is None and self.do == 429 else self.retry_after
        headers = {} if wait is None else {"Retry-After": f"{wait:g}"}
        if self.do == 429:
            # The limit on commits is a separate one: the header goes on describing the API's, which has room left.
            left = 999 if "repository commits" in self.message else 0
            headers["RateLimit"] = f'"api";r={left};t={wait:.0f}'
        return Refusal(int(self.do), self.message, headers=headers)


@dataclass
class Cut:
    """Stands in for a client's death at one exact request, without the cost of starting it again."""

    at: int
    after: bool
    seen: int = 0
    mended: bool = False

    @property
    def happened(self) -> bool:
        return self.seen > self.at

    def next_request(self) -> tuple[bool, bool]:
        """Whether it is carried out, and whether its reply gets through."""
        if self.mended:
            return True, True
        index, self.seen = self.seen, self.seen + 1
        return index < self.at + self.after, index < self.at

    @staticmethod
    def refusal() -> Refusal:
        # Neither client retries a 418 or reads a meaning into it, as they do with a reset, a 5xx, a 400 or a 404.
        return Refusal(418, "the connection to the Hub was cut")
