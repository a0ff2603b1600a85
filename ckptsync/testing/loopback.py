"""The handle on a Hub that runs in a child process, where it does not share the caller's interpreter lock."""

import json
import os
import subprocess
import sys
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path
from typing import Any, Self

from ckptsync.testing.settings import TOKEN

# Any of these could lead a client to the user's own endpoint, token or cache, or off the route under test.
_NOT_INHERITED = ("HF_", "HUGGINGFACE_", "HUGGING_FACE_", "TRANSFORMERS_OFFLINE", "CREDENTIALS_DIRECTORY")


class LoopbackHub:
    """A context manager. `token` is accepted until `set(token=...)` names another, and belongs to the user `me`.

    Stored bytes go in a temporary folder, which is made inside `data` if that is given.
    """

    url: str
    token = TOKEN

    def __init__(self, data: Path | None = None) -> None:
        self._command = [sys.executable, "-P", "-m", "ckptsync.testing", "--child"]
        self._command += ["--data", str(data)] if data else []

    def __enter__(self) -> Self:
        # A session of its own keeps Ctrl-C away, so that the Hub outlasts the clients that are shutting down.
        self._process = subprocess.Popen(
            self._command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, start_new_session=True
        )
        assert self._process.stdout
        self.url = self._process.stdout.readline().strip()
        if not self.url:
            self._process.communicate()
            raise RuntimeError(f"The loopback Hub did not start (exit code {self._process.returncode}).")
        return self

    def __exit__(self, *_: object) -> None:
        self._process.terminate()
        self._process.communicate()

    def env(self, home: Path) -> dict[str, str]:
        """A copy of the environment that is aimed at this Hub, with all caches and state under `home`."""
        env = {name: value for name, value in os.environ.items() if not name.startswith(_NOT_INHERITED)}
        unproxied = ",".join(filter(None, ["127.0.0.1", env.get("no_proxy") or env.get("NO_PROXY")]))
        return env | {
            "HF_ENDPOINT": self.url,
            "HF_TOKEN": self.token,
            "HF_HOME": str(home / "huggingface"),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_DISABLE_UPDATE_CHECK": "1",  # `hf` would ask PyPI
            "XDG_STATE_HOME": str(home / "state"),
            "XDG_CACHE_HOME": str(home / "cache"),
            "NO_PROXY": unproxied,
            "no_proxy": unproxied,
        }

    def set(self, **settings: float | str) -> None:
        """Changes any of the fields of `settings.HubSettings`."""
        self._control("set", settings)

    def faults(self, *faults: dict[str, Any]) -> None:
        """Replaces the faults and ends the requests that hang. Each has the fields of `faults.Fault`."""
        self._control("faults", faults)

    def stats(self) -> dict[str, Any]:
        """The fields of `state.Counters` since the last `reset`, and the bytes `stored` now."""
        return dict(self._control("stats", method="GET"))

    def reset(self) -> None:
        """Zeroes the counters."""
        self._control("reset")

    def clear(self) -> None:
        """Makes the Hub as good as new. Clients need a new `home` too: a Xet cache remembers what it uploaded."""
        self._control("clear")

    def damage(self, repo: str, path: str, revision: str = "main") -> None:
        """Flips a bit of a file in `me/run` or `buckets/me/b`, until those very bytes are uploaded again.

        Storage is by content, so every file that shares the bytes is damaged. Listings show no change.
        """
        self._control("damage", {"repo": repo, "path": path, "revision": revision})

    def forget_chunks(self) -> None:
        """Empties Xet's storage, so that every client's cache is stale. Files that are committed are lost."""
        self._control("forget-chunks")

    def cut(self, at: int, after: bool = False) -> None:
        """Lets `at` more requests through and refuses the rest, with a status that clients do not retry.

        With `after`, the first refused request is carried out all the same.
        """
        self._control("cut", {"at": at, "after": after})

    def mend(self) -> None:
        """Ends a cut."""
        self._control("mend")

    def was_cut(self) -> bool:
        """Whether the latest `cut` refused anything. Mending does not change the answer."""
        return bool(self._control("was-cut", method="GET"))

    def snapshot(self) -> int:
        """Remembers all repos and buckets, and returns a number for `restore`."""
        return int(self._control("snapshot"))

    def restore(self, snapshot: int = -1) -> None:
        """Goes back to a snapshot, by default the latest. Damage, settings, faults and counters stay as they are."""
        self._control("restore", {"snapshot": snapshot})

    def port(self, rate: float | None = None) -> str:
        """Another URL of this Hub, with a link of its own that runs at `rate`, or else at the `rate` setting."""
        return str(self._control("port", {"rate": rate}))

    def _control(self, action: str, body: object = None, method: str = "POST") -> Any:
        with closing(HTTPConnection(self.url.removeprefix("http://"), timeout=120)) as connection:
            connection.request(method, f"/_control/{action}", None if body is None else json.dumps(body))
            response = connection.getresponse()
            answer = json.load(response)
        if response.status != 200:
            raise ValueError(answer["error"])
        return answer
