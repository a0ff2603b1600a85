"""What a push sends and keeps, where the kind of destination has no bearing on it."""

import os

import pytest
from support import contents, listed, lose_local_state, pulled, push, push_bad, save, steps, tensors

import ckptsync

DEST = "me/run"


def test_a_backlog_sends_the_newest_first_and_only_what_is_kept(hub, out):
    for step in range(1, 11):
        save(out, step)
    assert push(out, DEST, keep=2, keep_steps=[3]).sent == ["checkpoint-10", "checkpoint-3", "checkpoint-9"]


def test_older_ones_follow_until_the_rules_are_met_by_good_ones(hub, out):
    for step in range(1, 7):
        save(out, step, nan=step > 4)
    push_bad(out, DEST, keep=2)
    assert listed(DEST) == [(6, "rejected"), (4, "intact"), (3, "intact")]


def test_a_rollback_keeps_the_new_line_and_the_highest_step(hub, out):
    for step in (4000, 5000):
        push(save(out, step), DEST, keep=1)
    for step in (200, 300):
        newest = save(out, step)
        push(out, DEST)
    assert [(c.generation, c.step) for c in ckptsync.list_checkpoints(DEST)] == [(1, 300), (0, 5000)]
    assert pulled(DEST) == contents(newest)


def test_a_late_file_does_not_lift_a_bad_mark(hub, out):
    good, folder = save(out, 4), save(out, 5)
    push(out, DEST)
    ckptsync.mark(DEST, "checkpoint-5", "bad")
    tensors(folder / "ema.safetensors", 1)
    push_bad(out, DEST)
    assert pulled(DEST) == contents(good)


@pytest.mark.parametrize("gone", ["optimizer.safetensors", "trainer_state.json", "model.safetensors"])
def test_what_a_rotation_leaves_is_no_new_checkpoint(hub, out, gone):
    folder = save(out, 5)
    save(out, 6)
    push(out, DEST)
    (folder / gone).unlink()
    result = push(out, DEST)
    assert (result.sent, result.waiting) == ([], [])


def test_one_changed_value_is_a_new_checkpoint(hub, out):
    folder = save(out, 5, size=2_000_000)
    push(out, DEST)
    with (folder / "model.safetensors").open("r+b") as file:
        file.seek(100_000)
        file.write(bytes(4))
    os.utime(folder / "trainer_state.json")
    assert push(out, DEST).sent == ["checkpoint-5"]
    assert pulled(DEST) == contents(folder)


def test_the_guard_rejects_a_finite_but_diverged_save_even_in_a_backlog(hub, out):
    for step, loss in ((1, 2.0), (2, 1.0), (3, 1.04), (4, 1.5)):
        save(out, step, loss=loss)
    assert "1.05 times worse than checkpoint-2" in str(push_bad(out, DEST, keep=1, guard=1.05, metric="loss"))
    assert listed(DEST) == [(4, "rejected"), (3, "intact")]


def test_nan_in_the_optimizer_alone_is_good_but_not_for_resuming(hub, out, tmp_path):
    sound = save(out, 1)
    save(out, 2, nan_optimizer=True)
    save(out, 3, optimizer=False)
    push(out, DEST, keep=1)
    assert [(c.step, c.resumable) for c in ckptsync.list_checkpoints(DEST)] == [(3, False), (1, True)]
    assert contents(ckptsync.resume(DEST, tmp_path / "new")) == contents(sound)
    assert ckptsync.resume(DEST, out) == str(sound)


def test_an_unknown_metric_is_refused_with_those_that_exist(hub, out):
    save(out, 1, eval_loss=1.0, loss=2.0)
    with pytest.raises(ckptsync.UsageError, match="eval_loss, loss"):
        push(out, DEST, keep_best=1, metric="eval_los", mode="min")
    assert steps(DEST) == []


def test_nan_saves_displace_nothing_and_are_not_sent_twice(hub, out):
    good = save(out, 1)
    push(out, DEST, keep=1)
    for step in (2, 3, 4):
        save(out, step, nan=True)
        assert "layer.weight" in str(push_bad(out, DEST))
    lose_local_state()
    assert push_bad(out, DEST).result.sent == []
    assert listed(DEST) == [(4, "rejected"), (1, "intact")]
    assert pulled(DEST) == contents(good)
