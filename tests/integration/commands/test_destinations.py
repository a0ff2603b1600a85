"""The conformance suite: each test runs against a repo and against a bucket."""

import hashlib
import os
import shutil

import pytest
from support import contents, listed, lose_local_state, pulled, push, push_bad, save, steps, tensors

import ckptsync


@pytest.mark.hub
def test_what_is_pushed_is_pulled_byte_for_byte(dest, out):
    folder = save(out, 100)
    (folder / "sub folder").mkdir()
    (folder / "sub folder/ünï #1?.txt").write_text("text")
    (folder / "empty").touch()
    (folder / ".gitignore").write_text("*")
    result = push(out, dest)
    assert result.sent == ["checkpoint-100"]
    assert listed(dest) == [(100, "intact")]
    assert pulled(dest) == contents(folder)
    payloads = ckptsync.receipt(dest)["checkpoints"][0]["payloads"]
    assert {n: p["sha256"] for n, p in payloads.items()} == {
        name: hashlib.sha256(data).hexdigest() for name, data in contents(folder).items()
    }
    assert all(("git_blob" in payload) != ("xet_hash" in payload) for payload in payloads.values())


@pytest.mark.parametrize("change", ["nothing", "state lost", "copied"])
def test_a_repeated_push_sends_and_commits_nothing(dest, hub, out, change):
    for step in (1, 2, 3):
        save(out, step)
        push(out, dest, keep=2)
    if change != "nothing":
        lose_local_state()
    if change == "copied":
        out = shutil.copytree(out, out.with_name("copy"), copy_function=shutil.copy)
    hub.reset()
    assert push(out, dest, keep=2).sent == []
    assert (hub.stats()["commits"], hub.stats()["squashes"], hub.stats()["first_xorb_at"]) == ([], 0, None)
    assert steps(dest) == [3, 2]


@pytest.mark.hub
def test_ten_saves_with_keep_two_store_two(dest, hub, out):
    for step in range(1, 11):
        push(save(out, step, size=400_000), dest, keep=2)
    assert steps(dest) == [10, 9]
    assert hub.stats()["stored"] == pytest.approx(sum(c.bytes for c in ckptsync.list_checkpoints(dest)), rel=0.05)


def test_a_backlog_sends_the_newest_first_and_only_what_is_kept(dest, out):
    for step in range(1, 11):
        save(out, step)
    assert push(out, dest, keep=2, keep_steps=[3]).sent == ["checkpoint-10", "checkpoint-3", "checkpoint-9"]


def test_older_ones_follow_until_the_rules_are_met_by_good_ones(dest, out):
    for step in range(1, 7):
        save(out, step, nan=step > 4)
    push_bad(out, dest, keep=2)
    assert listed(dest) == [(6, "rejected"), (4, "intact"), (3, "intact")]


def test_nan_saves_displace_nothing_and_are_not_sent_twice(dest, out):
    good = save(out, 1)
    push(out, dest, keep=1)
    for step in (2, 3, 4):
        save(out, step, nan=True)
        assert "layer.weight" in str(push_bad(out, dest))
    lose_local_state()
    assert push_bad(out, dest).result.sent == []
    assert listed(dest) == [(4, "rejected"), (1, "intact")]
    assert pulled(dest) == contents(good)


def test_a_rollback_keeps_the_new_line_and_the_highest_step(dest, out):
    for step in (4000, 5000):
        push(save(out, step), dest, keep=1)
    for step in (200, 300):
        newest = save(out, step)
        push(out, dest)
    assert [(c.generation, c.step) for c in ckptsync.list_checkpoints(dest)] == [(1, 300), (0, 5000)]
    assert pulled(dest) == contents(newest)


def test_a_rewritten_step_never_overwrites_its_good_copy(dest, out):
    first = contents(save(out, 5))
    push(out, dest, keep=1)
    save(out, 5, seed=6, nan=True)
    push_bad(out, dest)
    assert pulled(dest, step=5) == first
    third = contents(save(out, 5, seed=7))
    push(out, dest)
    assert listed(dest) == [(5, "intact")]
    assert pulled(dest, step=5) == third


def test_late_files_join_their_checkpoint(dest, out):
    folder = save(out, 5)
    save(out, 6)
    push(out, dest)
    tensors(folder / "ema.safetensors", 1)
    push(out, dest)
    assert [(c.generation, c.step) for c in ckptsync.list_checkpoints(dest)] == [(0, 6), (0, 5)]
    assert pulled(dest, step=5) == contents(folder)


def test_a_late_file_does_not_lift_a_bad_mark(dest, out):
    good, folder = save(out, 4), save(out, 5)
    push(out, dest)
    ckptsync.mark(dest, "checkpoint-5", "bad")
    tensors(folder / "ema.safetensors", 1)
    push_bad(out, dest)
    assert pulled(dest) == contents(good)


@pytest.mark.parametrize("gone", ["optimizer.safetensors", "trainer_state.json", "model.safetensors"])
def test_what_a_rotation_leaves_is_no_new_checkpoint(dest, out, gone):
    folder = save(out, 5)
    save(out, 6)
    push(out, dest)
    (folder / gone).unlink()
    result = push(out, dest)
    assert (result.sent, result.waiting) == ([], [])


def test_one_changed_value_is_a_new_checkpoint(dest, out):
    folder = save(out, 5, size=2_000_000)
    push(out, dest)
    with (folder / "model.safetensors").open("r+b") as file:
        file.seek(100_000)
        file.write(bytes(4))
    os.utime(folder / "trainer_state.json")
    assert push(out, dest).sent == ["checkpoint-5"]
    assert pulled(dest) == contents(folder)


def test_rules_are_stored_and_a_flag_changes_only_its_own(dest, out):
    for step in range(1, 7):
        save(out, step * 50, eval_loss=abs(step - 3) + 1)
    push(out, dest, keep=3, keep_every=100, keep_best=1, metric="eval_loss")
    assert steps(dest) == [300, 250, 200, 150, 100]
    lose_local_state()
    ckptsync.prune(dest, keep=1)
    assert steps(dest) == [300, 200, 150, 100]
    ckptsync.prune(dest, keep_every="off")
    assert steps(dest) == [300, 150]
    assert pulled(dest, best=True) == contents(out / "checkpoint-150")
    push(out, dest, keep="all")
    assert len(steps(dest)) == 6


def test_a_dry_run_is_the_real_plan_and_changes_nothing(dest, hub, out):
    for step in (1, 2, 3):
        save(out, step)
    assert push(out, dest, keep=2, dry_run=True).sent == ["checkpoint-3", "checkpoint-2"]
    assert steps(dest) == []
    push(out, dest)
    hub.reset()
    rehearsed = ckptsync.prune(dest, keep=1, dry_run=True)
    assert hub.stats()["commits"] == []
    real = ckptsync.prune(dest, keep=1)
    assert rehearsed.checkpoints == real.checkpoints
    assert [row.reasons for row in real.checkpoints] == [["last 1"], ["no rule keeps it"], ["no rule keeps it"]]
    assert (real.paths_removed, rehearsed.bytes_reclaimed) == (6, 0)
    assert real.bytes_reclaimed == pytest.approx(160_000, rel=0.05)


def test_marks_keep_and_condemn_and_never_verify(dest, out):
    for step in (1, 2, 3):
        save(out, step)
    push(out, dest)
    assert ckptsync.mark(dest, "checkpoint-1", "keep").status == "intact"
    ckptsync.mark(dest, "checkpoint-3", "bad")
    assert pulled(dest) == contents(out / "checkpoint-2")
    ckptsync.prune(dest, keep=1)
    assert steps(dest) == [2, 1]
    assert push_bad(out, dest).result.sent == []
    ckptsync.mark(dest, "checkpoint-1", "clear")
    ckptsync.prune(dest)
    assert steps(dest) == [2]


def test_the_guard_rejects_a_finite_but_diverged_save_even_in_a_backlog(dest, out):
    for step, loss in ((1, 2.0), (2, 1.0), (3, 1.04), (4, 1.5)):
        save(out, step, loss=loss)
    assert "1.05 times worse than checkpoint-2" in str(push_bad(out, dest, keep=1, guard=1.05, metric="loss"))
    assert listed(dest) == [(4, "rejected"), (3, "intact")]


def test_nan_in_the_optimizer_alone_is_good_but_not_for_resuming(dest, out, tmp_path):
    sound = save(out, 1)
    save(out, 2, nan_optimizer=True)
    save(out, 3, optimizer=False)
    push(out, dest, keep=1)
    assert [(c.step, c.resumable) for c in ckptsync.list_checkpoints(dest)] == [(3, False), (1, True)]
    assert contents(ckptsync.resume(dest, tmp_path / "new")) == contents(sound)
    assert ckptsync.resume(dest, out) == str(sound)


@pytest.mark.hub
def test_a_file_that_a_kept_checkpoint_shares_survives_and_is_not_read_back_again(dest, hub, out):
    for step in (1, 2, 3):
        tensors((folder := save(out, step)) / "frozen.safetensors", 0, size=4_000_000)
        hub.reset()
        push(folder, dest, keep=1)
    assert hub.stats()["bytes_down"] + hub.stats()["bytes_up"] < 500_000
    assert pulled(dest) == contents(folder)


@pytest.mark.hub
def test_attached_logs_travel_with_the_run_and_bring_late_metrics(dest, out):
    log = out / "train.log"
    log.write_text('warning\r\n{"step": 1, "dev": {"acc": 0.9}}\r\n{"step": 2, "dev": {"acc": NaN}}\r\n{"step": 3, "d')
    rules = {"attach": "*.log", "keep": 1, "keep_best": 1, "metric": "dev.acc", "mode": "max"}
    for step in (1, 2, 3):
        save(out, step)
    push(out, dest, **rules)
    assert steps(dest) == [3, 1]
    with log.open("a") as file:
        file.write('ev": {"acc": 0.95}}\n')
    save(out, 4)
    push(out, dest, **rules)
    assert steps(dest) == [4, 3]
    assert ckptsync.receipt(dest)["attached"]["train.log"]["sha256"] == hashlib.sha256(log.read_bytes()).hexdigest()
    assert "train.log" not in pulled(dest)


def test_an_unknown_metric_is_refused_with_those_that_exist(dest, out):
    save(out, 1, eval_loss=1.0, loss=2.0)
    with pytest.raises(ckptsync.UsageError, match="eval_loss, loss"):
        push(out, dest, keep_best=1, metric="eval_los", mode="min")
    assert steps(dest) == []


def test_thousands_of_files_land_together(dest, hub, out):
    hub.set(page=1000)
    folder = save(out, 1)
    for number in range(2100):
        (folder / f"shard{number}.bytes").write_bytes(b"\0%d" % (number % 50))
    push(out, dest)
    assert ckptsync.list_checkpoints(dest)[0].files == 2103
    assert ckptsync.compare(dest, folder).found_files == 2103


def test_local_copies_are_deleted_only_when_the_hubs_is_good_and_never_the_newest(dest, out):
    for step in (1, 2, 3, 4):
        save(out, step, nan=step == 2)
    push(out, dest, delete_local=True)
    assert sorted(path.name for path in out.iterdir()) == ["checkpoint-2", "checkpoint-4"]
    assert len(steps(dest)) == 4


def test_prefixes_do_not_see_one_another(dest, out):
    base = dest if dest.startswith("hf://") else f"hf://{dest}"
    push(save(out, 1), f"{base}/e1")
    push(save(out, 2), f"{base}/e10")
    push(save(out, 3), f"{base}/e1", keep=1)
    assert (steps(f"{base}/e1"), steps(f"{base}/e10"), steps(base)) == ([3], [2], [])
    assert pulled(f"{base}/e10") == contents(out / "checkpoint-2")


def test_requests_do_not_grow_with_the_length_of_the_run(dest, hub, out):
    counts = []
    for step in range(1, 13):
        hub.reset()
        push(save(out, step), dest, keep=2)
        counts.append(sum(" /api/" in line or "/resolve/" in line for line in hub.stats()["log"]))
        assert "buckets" in dest or len(hub.stats()["commits"]) + hub.stats()["squashes"] <= 4
    assert counts[-1] <= counts[3]
