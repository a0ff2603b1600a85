"""The child process that moves bytes. It takes one job at a time, and reports in JSON lines until that is done.

hf_xet can hang where no timeout reaches and cannot be stopped from outside, so it runs where it can be killed.
This file is run as a script, and imports little so that it starts at once.
"""

import contextlib
import hashlib
import json
import os
import socket
import struct
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, as_completed, wait
from pathlib import Path
from typing import Any

Job = dict[str, Any]

_ALONE = 32_000_000
_FAST_LINK = 160e6
_channel = os.fdopen(os.dup(1), "w")
_lock = threading.Lock()
_failed = threading.Event()
_meters: list[Callable[[], int]] = []


def say(**message: object) -> None:
    with _lock:
        print(json.dumps(message), file=_channel, flush=True)


def upload(job: Job) -> None:
    session = _session(job)

    def send(files: list[Job]) -> None:
        with session.new_upload_commit(**job["access"]) as commit:
            _meters.append(lambda: commit.progress().total_bytes_completed)
            handles = [
                commit.start_upload_file(file["path"])
                if "path" in file
                else commit.start_upload_bytes(file["text"].encode("latin-1"))
                for file in files
            ]
        infos = {file["name"]: handle.result().xet_info for file, handle in zip(files, handles, strict=True)}
        say(finished={name: _payload(info) for name, info in infos.items()})

    # A large file is finished by itself, so that it can be read back while the next goes up, and a kill keeps it.
    files = sorted(job["files"], key=lambda file: -file["bytes"])
    groups = [[file] for file in files if file["bytes"] >= _ALONE] + [[f for f in files if f["bytes"] < _ALONE]]
    _in_parallel(send, _staggered([group for group in groups if group]), job["files_at_once"])


def _staggered(groups: list[list[Job]]) -> Iterator[list[Job]]:
    """Where the link is the limit, files that share it all finish late.

    So each waits until the last has little longer to go than the first took to set up.
    """
    begun = moving_since = time.monotonic()
    released = burst = 0
    for group in groups:
        while not _failed.is_set():
            now, done = time.monotonic(), sum(meter() for meter in _meters)
            # The first progress only fills the socket's buffer, and says nothing about the link.
            if not burst:
                moving_since, burst = now, done
            rate = (done - burst) / (now - moving_since + 0.2)
            if released - done <= max(rate * (moving_since - begun + 0.6), _ALONE // 8) or rate > _FAST_LINK:
                break
            time.sleep(0.05)
        released += sum(file["bytes"] for file in group)
        yield group


def upload_lfs(job: Job) -> None:
    from huggingface_hub import CommitOperationAdd, HfApi

    def send(file: Job) -> None:
        # The Hub takes a name like this as a large file, and the object has no name until it is committed.
        operation = CommitOperationAdd("object.safetensors", file["path"])
        api = HfApi(job["endpoint"], job["token"])
        api.preupload_lfs_files(job["repo"], [operation], free_memory=False, gitignore_content="")
        _meters.append(lambda: file["bytes"])
        info = operation.upload_info
        say(finished={file["name"]: {"bytes": info.size, "sha256": info.sha256.hex()}})

    _in_parallel(send, job["files"], job["files_at_once"])


def fetch(job: Job) -> None:
    import hf_xet

    group = _session(job).new_download_stream_group(**job["access"])

    def blocks(file: Job) -> Iterator[bytes]:
        info = hf_xet.XetFileInfo(file["xet_hash"], file["size"])
        for start, end in file["ranges"] or [(None, None)]:
            yield from group.download_stream(info, start, end)

    def get(file: Job) -> None:
        digest, count = hashlib.sha256(), 0
        _meters.append(lambda: count)
        with (
            Path(file["to"]).open("wb") if file["to"] else contextlib.nullcontext() as out,
            ThreadPoolExecutor(1) as writer,
        ):
            writes: deque[Future[int]] = deque()
            for block in blocks(file):
                # Writing takes about as long as hashing, so the two go side by side.
                if out:
                    writes.append(writer.submit(out.write, block))
                digest.update(block)
                count += len(block)
                while len(writes) > 1:
                    writes.popleft().result()
            for write in writes:
                write.result()
        say(finished={file["name"]: digest.hexdigest()})

    def get_unless_missing(file: Job) -> None:
        try:
            get(file)
        except Exception as error:
            # The other files are not to blame for one that the Hub lacks.
            if type(error).__name__ != "XetObjectNotFoundError" and "404 Not Found" not in str(error):
                raise
            say(finished={file["name"]: ""})

    _in_parallel(get_unless_missing, sorted(job["files"], key=lambda file: -file["bytes"]), job["files_at_once"])


def _payload(info: Any) -> Job:
    # hf_xet's sha256 of an empty file is all zeros.
    sha256 = info.sha256 if info.file_size else hashlib.sha256().hexdigest()
    return {"bytes": info.file_size, "sha256": sha256, "xet_hash": info.hash}


def _session(job: Job) -> Any:
    import hf_xet

    config = hf_xet.XetConfig()
    known = dict(config.items())
    return hf_xet.XetSession(config.with_config({key: value for key, value in job["config"].items() if key in known}))


def _in_parallel(work: Callable[[Any], None], items: Iterable[Any], width: int) -> None:
    pool, futures = ThreadPoolExecutor(width), []
    for item in items:
        futures.append(pool.submit(work, item))
        futures[-1].add_done_callback(lambda future: _failed.set() if future.exception() else None)
    for future in as_completed(futures):
        future.result()


def _traffic() -> int:
    """Bytes that the peers have taken or sent, or that were read from disk. It changes while a slow link moves."""
    total = 0
    for entry in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError, struct.error):
            if not str(entry.readlink()).startswith("socket:"):
                total += os.lseek(int(entry.name), 0, os.SEEK_CUR) if int(entry.name) > 2 else 0
                continue
            with socket.fromfd(int(entry.name), socket.AF_INET, socket.SOCK_STREAM) as connection:
                info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 136)
                total += sum(struct.unpack_from("QQ", info, 120))  # tcpi_bytes_acked, tcpi_bytes_received
    return total


def _serve(job: Job) -> None:
    _meters.clear()
    work = ThreadPoolExecutor(1).submit({"upload": upload, "upload_lfs": upload_lfs, "fetch": fetch}[job["do"]], job)
    while not wait([work], 0.2).done:
        with contextlib.suppress(Exception):
            say(done=sum(meter() for meter in _meters), traffic=_traffic())
    if error := work.exception():
        say(error=str(error), errno=getattr(error, "errno", None))
    else:
        say(end=True)


def main() -> None:
    os.dup2(2, 1)
    # The input ends when the parent does, however that dies.
    for line in sys.stdin:
        threading.Thread(target=_serve, args=[json.loads(line)], daemon=True).start()
    os._exit(0)


if __name__ == "__main__":
    main()
