"""Packs and unpacks a file as a stream: on several cores, in little memory, and with no temporary file."""

import contextlib
import hashlib
import os
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO

from ckptsync.packing import codec
from ckptsync.packing.codec import BLOCK, MAGIC, BadPack, Block, BlockKind

_TASK = 4 * BLOCK
"""The bytes that a core is given at a time."""
_RECORDS_IN_A_TASK = 1000


def blocks_of(stretches: Iterable[Sequence[int]]) -> Iterator[Block]:
    """Cuts stretches of any length, which have the fields of a block, into blocks."""
    for kind, width, length, base_at in stretches:
        for at in range(0, length, BLOCK):
            yield Block(kind, width, min(BLOCK, length - at), base_at + at if kind == BlockKind.DIFFERENCES else 0)


class _Stream(contextlib.ExitStack):
    """Hashes the file's own bytes, and gives the cores their tasks."""

    def __init__(self, base: str | None, cores: int) -> None:
        super().__init__()
        self.digest, self.done = hashlib.sha256(), 0
        self._base = self.enter_context(Path(base).open("rb", 0)) if base else None  # noqa: SIM115
        self._pool, self._most_tasks = self.enter_context(ThreadPoolExecutor(cores)), cores + 1

    def _earlier(self, block: Block) -> bytes:
        if block.kind != BlockKind.DIFFERENCES:
            return b""
        is_inside = self._base and block.base_at < 1 << 62
        data = os.pread(self._base.fileno(), block.length, block.base_at) if self._base and is_inside else b""
        if len(data) < block.length:
            raise BadPack("needs more of its base than there is")
        return data


class Packer(_Stream):
    """Once `pack` has ended, `digest` and `done` are of exactly the bytes that were packed."""

    saved = 0
    """By how many bytes the pack is smaller so far."""

    def pack(self, file: BinaryIO, stretches: Iterable[Sequence[int]]) -> Iterator[bytes]:
        yield MAGIC
        tasks = deque[tuple[Future[bytes], int]]()

        def oldest() -> bytes:
            task, size = tasks.popleft()
            self.saved += size - len(task.result())
            return task.result()

        for blocks in _in_tasks(blocks_of(stretches)):
            contents = [self._read(file, block.length) for block in blocks]
            tasks.append((self._pool.submit(self._encode, blocks, contents), sum(map(len, contents))))
            if len(tasks) > self._most_tasks:
                yield oldest()
        while tasks:
            yield oldest()

    def _read(self, file: BinaryIO, length: int) -> bytes:
        if len(data := file.read(length)) < length:
            raise EOFError("the file shrank while it was being packed")
        self.digest.update(data)
        self.done += length
        return data

    def _encode(self, blocks: Sequence[Block], contents: Sequence[bytes]) -> bytes:
        pairs = zip(blocks, contents, strict=True)
        return b"".join(codec.encode(block, data, self._earlier(block)) for block, data in pairs)


def _in_tasks(blocks: Iterable[Block]) -> Iterator[list[Block]]:
    task, size = [], 0
    for block in blocks:
        task.append(block)
        if (size := size + block.length) >= _TASK:
            yield task
            task, size = [], 0
    if task:
        yield task


class Unpacker(_Stream):
    """Is fed a pack that may be damaged or hostile, and raises `BadPack`. It never gives more than `size` bytes."""

    def __init__(self, size: int, base: str | None, out: BinaryIO | None, cores: int) -> None:
        super().__init__(base, cores)
        self.consumed = 0
        """How much of the pack the first `done` bytes came from."""
        self._size, self._out = size, out
        self._unparsed, self._parsed, self._promised = bytearray(), 0, 0
        self._records: list[tuple[Block, bytes]] = []
        self._submitted = 0
        self._tasks = deque[tuple[Future[list[memoryview]], int]]()

    def go_on_from(self, consumed: int, done: int) -> None:
        """Takes up an earlier try. The pack is then fed from `consumed` on."""
        assert self._out
        self._out.truncate(done)
        self._out.seek(0)
        while data := self._out.read(_TASK):
            self.digest.update(data)
        self.consumed = self._parsed = consumed
        self.done = self._promised = self._submitted = done

    def feed(self, data: bytes) -> None:
        self._unparsed += data
        at = 0 if self._parsed else len(MAGIC)
        if len(self._unparsed) < at:
            return
        if at and not self._unparsed.startswith(MAGIC):
            raise BadPack("is not a pack")
        while record := codec.next_record(self._unparsed, at):
            block, body = record
            self._promised, at = self._promised + block.length, body.stop
            if self._promised > self._size:
                raise BadPack("holds more bytes than its file has")
            self._records.append((block, bytes(memoryview(self._unparsed)[body])))
            if self._promised - self._submitted >= _TASK or len(self._records) >= _RECORDS_IN_A_TASK:
                self._submit(self._parsed + at, self._most_tasks)
        del self._unparsed[:at]
        self._parsed += at

    def finish(self) -> str:
        """Returns the sha256 of the file."""
        self._submit(self._parsed, 0)
        if self._unparsed or not self._parsed or self.done != self._size:
            raise BadPack("does not end where its file does")
        return self.digest.hexdigest()

    def _submit(self, consumed: int, most_waiting: int) -> None:
        self._tasks.append((self._pool.submit(self._decode, self._records), consumed))
        self._records, self._submitted = [], self._promised
        while len(self._tasks) > most_waiting:
            task, consumed = self._tasks.popleft()
            contents = task.result()
            for data in contents:
                self.digest.update(data)
            if self._out:
                self._out.writelines(contents)
            self.consumed, self.done = consumed, self.done + sum(map(len, contents))

    def _decode(self, records: Sequence[tuple[Block, bytes]]) -> list[memoryview]:
        return [codec.decode(block, body, self._earlier(block)) for block, body in records]
