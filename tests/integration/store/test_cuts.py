"""A cut at any moment costs only time, in a folder and in S3. From one call on, each fails until it is mended."""

import contextlib
import errno
import gc
import itertools
import os
import re
import shutil
import sys

import places
import pytest
from s3_server import Proxy
from support import assert_all_good_ones_restore, contents, part, pulled, push, save, steps, tuned

import ckptsync

pytestmark = pytest.mark.anywhere("folder")

_cuts = []


def _audit(event, arguments):
    if _cuts and event in ("os.rename", "os.remove", "os.link", "os.mkdir", "os.rmdir", "os.scandir", "open"):
        writes = event in ("os.rename", "os.remove")
        path = str(arguments[1 if event == "os.rename" else 0])
        if path.startswith(_cuts[0].dest) and _cuts[0].fails(writes and "/drafts/" not in path):
            raise OSError(errno.EIO, os.strerror(errno.EIO))


sys.addaudithook(_audit)


class Cut:
    """Lets `left` writes through. In S3 the last one's reply is lost. A folder's mover is cut by a kill elsewhere."""

    def __init__(self, dest, left):
        self.dest, self.left, self.was_reached = dest, left, False

    def fails(self, writes):
        self.left -= writes
        self.was_reached = self.was_reached or self.left < 0
        return self.was_reached

    def fault(self, line):
        was_reached = self.was_reached
        if self.fails(not line.startswith(("GET", "HEAD"))):
            return "reset" if was_reached else "lose_reply"
        return None


@pytest.fixture
def cut_everywhere(dest, request, monkeypatch, tmp_path):
    monkeypatch.setenv("CKPTSYNC_PATIENCE", "0")
    with contextlib.ExitStack() as stack:
        if proxy := places.kind_of(dest) == "s3" and stack.enter_context(Proxy(request.getfixturevalue("s3"))):
            monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)

        @contextlib.contextmanager
        def cutting(cut):
            _cuts.append(cut)
            if proxy:
                proxy.fault = cut.fault
            with contextlib.suppress(ckptsync.Error):
                yield
            _cuts.clear()
            if proxy:
                proxy.fault = lambda _: None

        def run(job, saved):
            def files():
                return sorted(re.sub(r"run/\d+-\w+.json|-[0-9a-f]{8}\b(-2)?", "", path) for path in places.sizes(dest))

            prefix = places.prefix_of(dest)
            start = {path: places.read(dest, prefix + path) for path in places.sizes(dest)}
            shutil.copytree(state := os.environ["XDG_STATE_HOME"], tmp_path / "state")
            job()
            expected = steps(dest), files()
            for left in itertools.count():
                for path in places.sizes(dest):
                    places.purge(dest, prefix + path)
                for path, data in start.items():
                    places.write(dest, prefix + path, data)
                shutil.rmtree(state)
                shutil.copytree(tmp_path / "state", state)
                with cutting(cut := Cut(dest, left)):
                    job()
                if not cut.was_reached:
                    assert left > 5
                    return
                assert_all_good_ones_restore(dest, saved)
                # The failure's traceback holds on to the upload that it cut short.
                gc.collect()
                job()
                assert (steps(dest), files()) == expected, f"cut after {left} writes"

        yield run


def test_a_push(dest, out, cut_everywhere):
    saved = {1: contents(save(out, 1, optimizer=False))}
    (log := out / "train.log").write_text("one\n")
    push(out, dest, keep=1, attach="*.log")
    saved[2] = contents(save(out, 2, optimizer=False))
    log.write_text("one\ntwo\n")
    cut_everywhere(lambda: push(out, dest, attach="*.log"), saved)
    assert places.read(dest, places.prefix_of(dest) + "train.log") == b"one\ntwo\n"


def test_a_prune(dest, out, cut_everywhere):
    saved = {step: contents(save(out, step, optimizer=False)) for step in (1, 2)}
    push(out, dest)
    cut_everywhere(lambda: ckptsync.prune(dest, keep=1), saved)


def test_a_packed_push_keeps_the_base_that_it_needs(dest, out, tmp_path, cut_everywhere):
    saved, spool = {step: contents(tuned(out, step)) for step in (1, 2)}, tmp_path / "spool"
    push(out / "checkpoint-1", dest, keep=1, pack=True, spool=spool)
    cut_everywhere(lambda: push(out / "checkpoint-2", dest, spool=spool), saved)
    assert ckptsync.list_checkpoints(dest)[0].stored_bytes < 10_000


def test_a_join(dest, tmp_path, node_push, cut_everywhere):
    parts = {step: [part(tmp_path, node, step) for node in (0, 1)] for step in (1, 2)}
    for step, node in ((1, 0), (1, 1), (2, 0)):
        node_push(parts[step][node], dest, node, keep=1)
    saved = {step: contents(folders[0]) | contents(folders[1]) for step, folders in parts.items()}
    cut_everywhere(lambda: node_push(parts[2][1], dest, 1), saved)


def test_a_copy(dest, out, tmp_path, cut_everywhere):
    saved, origin = {step: contents(save(out, step, optimizer=False)) for step in (1, 2)}, tmp_path / "origin"
    push(out / "checkpoint-1", origin)
    ckptsync.copy(origin, dest)
    push(out, origin)
    cut_everywhere(lambda: ckptsync.copy(origin, dest), saved)


def test_slimming(dest, out, cut_everywhere):
    saved = {step: contents(save(out, step)) for step in (1, 2)}
    push(out, dest)
    cut_everywhere(lambda: ckptsync.prune(dest, keep_optimizer=1), saved)
    assert saved[1].keys() - pulled(dest, step=1).keys() == {"optimizer.safetensors"}
