"""A kill at any moment costs only time: the Hub is cut off before and after each request of a job."""

import contextlib
import itertools
import re

from huggingface_hub import HfApi
from support import assert_all_good_ones_restore, contents, lose_local_state, pulled, push, save, steps, tuned

import ckptsync

_WRITES = re.compile(r"POST .*/(commit/|batch|super-squash|branch)")
_READS = re.compile(r"GET |HEAD |POST .*/(paths-info|preupload)")
_XET = re.compile(r"\w+ /v\d/")


def files_on(dest):
    if "buckets" in dest:
        paths = (row.path.removeprefix("run/") for row in HfApi().list_bucket_tree("me/store", recursive=True))
        return sorted(re.sub(r"run/\d.*", "run/snapshot", path) for path in paths)
    objects = sorted(row.file_oid for row in HfApi().list_lfs_files(dest))
    return sorted(HfApi().list_repo_files(dest)), objects, len(HfApi().list_repo_commits(dest))


def cut_everywhere(hub, dest, job, saved, monkeypatch):
    monkeypatch.setenv("CKPTSYNC_LEASE", "2")
    # A transfer is tried again whatever its error, and a cut never ends by itself.
    monkeypatch.setenv("CKPTSYNC_PATIENCE", "0")
    start = hub.snapshot()
    hub.reset()
    job()
    moves_bytes = [bool(_XET.match(line)) for line in hub.stats()["log"]]
    expected, checked = (steps(dest), files_on(dest)), set()
    # Within one transfer nothing has a path yet, so a cut at its first request stands for the rest.
    for at in (at for at in itertools.count() if at == 0 or moves_bytes[at - 1 : at + 1] != [True, True]):
        for after in (False, True):
            hub.restore(start)
            lose_local_state()
            hub.reset()
            hub.cut(at, after)
            with contextlib.suppress(ckptsync.Error):
                job()
            hub.mend()
            if not hub.was_cut():
                assert len(checked) > 3
                return
            requests = hub.stats()["log"]
            # Cuts that fall between the same two writes leave the same Hub.
            writes = sum(bool(_WRITES.match(line)) for line in requests[: at + after])
            if writes not in checked:
                checked.add(writes)
                assert_all_good_ones_restore(dest, saved)
                job()
                assert (steps(dest), files_on(dest)) == expected, f"cut at {at}, after={after}"
            # A read that was carried out and got no reply is the same, to both sides, as one that was refused.
            if _READS.match(requests[at]):
                break


def test_a_push_that_is_cut_off_loses_and_leaks_nothing(dest, hub, out, monkeypatch):
    saved = {1: contents(save(out, 1, optimizer=False))}
    push(out, dest, keep=1)
    saved[2] = contents(save(out, 2, optimizer=False))
    cut_everywhere(hub, dest, lambda: push(out / "checkpoint-2", dest), saved, monkeypatch)


def test_a_prune_that_is_cut_off_loses_and_leaks_nothing(dest, hub, out, monkeypatch):
    saved = {step: contents(save(out, step)) for step in (1, 2, 3)}
    push(out, dest)
    cut_everywhere(hub, dest, lambda: ckptsync.prune(dest, keep=1), saved, monkeypatch)


def test_a_packed_push_that_is_cut_off_keeps_the_base_that_it_needs(dest, hub, out, monkeypatch, tmp_path):
    saved, spool = {step: contents(tuned(out, step)) for step in (1, 2)}, tmp_path / "spool"
    push(out / "checkpoint-1", dest, keep=1, pack=True, spool=spool)
    cut_everywhere(hub, dest, lambda: push(out / "checkpoint-2", dest, spool=spool), saved, monkeypatch)
    assert ckptsync.list_checkpoints(dest)[0].stored_bytes < 10_000


def test_a_packed_prune_that_is_cut_off_drops_one_base_and_keeps_another(dest, hub, out, monkeypatch):
    saved = {step: contents(tuned(out, step, seed=step // 3)) for step in (1, 2, 3, 4)}
    for step in saved:
        push(out / f"checkpoint-{step}", dest, pack=True, health="off")
    cut_everywhere(hub, dest, lambda: ckptsync.prune(dest, keep=1), saved, monkeypatch)
    assert str(files_on(dest)).count(".pack") == 2


def test_slimming_that_is_cut_off_loses_and_leaks_nothing(dest, hub, out, monkeypatch):
    saved = {step: contents(save(out, step)) for step in (1, 2)}
    push(out, dest)
    cut_everywhere(hub, dest, lambda: ckptsync.prune(dest, keep_optimizer=1), saved, monkeypatch)
    assert saved[1].keys() - pulled(dest, step=1).keys() == {"optimizer.safetensors"}
