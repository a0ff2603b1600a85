"""What the commands do in every kind of destination."""

import hashlib
import shutil

import pytest
from places import billed, kind_of, sizes
from support import contents, listed, lose_local_state, pulled, push, push_bad, save, steps, tensors

import ckptsync


@pytest.mark.hub
@pytest.mark.anywhere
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
    assert all(len(payload.keys() & {"git_blob", "xet_hash", "placed"}) == 1 for payload in payloads.values())


@pytest.mark.parametrize("change", ["nothing", "state lost", "copied"])
@pytest.mark.anywhere
def test_a_repeated_push_sends_and_commits_nothing(dest, hub, out, change):
    for step in (1, 2, 3):
        save(out, step)
        push(out, dest, keep=2)
    if change != "nothing":
        lose_local_state()
    if change == "copied":
        out = shutil.copytree(out, out.with_name("copy"), copy_function=shutil.copy)
    hub.reset()
    before = sizes(dest)
    assert push(out, dest, keep=2).sent == [] and sizes(dest) == before
    assert (hub.stats()["commits"], hub.stats()["squashes"], hub.stats()["first_xorb_at"]) == ([], 0, None)
    assert steps(dest) == [3, 2]


@pytest.mark.hub
@pytest.mark.anywhere
def test_ten_saves_with_keep_two_store_two(dest, hub, out):
    for step in range(1, 11):
        push(save(out, step, size=400_000), dest, keep=2)
    assert steps(dest) == [10, 9]
    assert billed(hub, dest) == pytest.approx(sum(c.bytes for c in ckptsync.list_checkpoints(dest)), rel=0.05)


@pytest.mark.anywhere
def test_a_rewritten_step_never_overwrites_its_good_copy(dest, out):
    first = contents(save(out, 5))
    push(out, dest, keep=1)
    save(out, 5, seed=6, nan=True)
    push_bad(out, dest)
    assert pulled(dest, step=5) == first
    third = contents(save(out, 5, seed=7))
    push(out, dest)
    assert listed(dest) == [(5, "intact"), (5, "intact")]
    assert pulled(dest, step=5) == third


@pytest.mark.anywhere
def test_late_files_join_their_checkpoint(dest, out):
    folder = save(out, 5)
    save(out, 6)
    push(out, dest)
    tensors(folder / "ema.safetensors", 1)
    push(out, dest)
    assert [(c.generation, c.step) for c in ckptsync.list_checkpoints(dest)] == [(0, 6), (0, 5)]
    assert pulled(dest, step=5) == contents(folder)


@pytest.mark.anywhere
def test_rules_are_stored_and_a_flag_changes_only_its_own(dest, out):
    for step in range(1, 7):
        save(out, step * 50, eval_loss=abs(step - 3) / 100 + 1)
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


@pytest.mark.anywhere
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


@pytest.mark.anywhere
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


@pytest.mark.hub
def test_a_file_that_a_kept_checkpoint_shares_survives_and_is_not_read_back_again(dest, hub, out):
    for step in (1, 2, 3):
        tensors((folder := save(out, step)) / "frozen.safetensors", 0, size=4_000_000)
        hub.reset()
        push(folder, dest, keep=1)
    assert hub.stats()["bytes_down"] + hub.stats()["bytes_up"] < 500_000
    assert pulled(dest) == contents(folder)


@pytest.mark.hub
@pytest.mark.anywhere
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


@pytest.mark.anywhere
def test_thousands_of_files_land_together(dest, hub, out):
    hub.set(page=1000)
    folder = save(out, 1)
    for number in range(2100):
        (folder / f"shard{number}.bytes").write_bytes(b"\0%d" % (number % 50))
    push(out, dest)
    assert ckptsync.list_checkpoints(dest)[0].files == 2103
    assert ckptsync.compare(dest, folder).found_files == 2103


@pytest.mark.anywhere
def test_local_copies_are_deleted_only_when_the_stored_one_is_good_and_never_the_newest(dest, out):
    for step in (1, 2, 3, 4):
        save(out, step, nan=step == 2)
    push(out, dest, delete_local=True)
    assert sorted(path.name for path in out.iterdir()) == ["checkpoint-2", "checkpoint-4"]
    assert len(steps(dest)) == 4


@pytest.mark.anywhere
def test_prefixes_do_not_see_one_another(dest, out):
    base = f"hf://{dest}" if kind_of(dest) == "repo" else dest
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
