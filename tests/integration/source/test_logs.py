"""Logs that nobody has named, TensorBoard's events, and logs that are torn or damaged."""

import json
import os
import shutil

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import ROOT, push, steps
from writers import Watcher, as_json, make, pickled, play

import ckptsync
from ckptsync.source.metrics import Moment, in_logs, problem_in

EVENTS = ROOT / "tests/fixtures/tensorboard/events.out.tfevents.1"
"""Written by torch's SummaryWriter, with scalars in all three of its forms among text and histograms."""


def metrics_of(source, **settings):
    return {c.save.step: c.save.metrics for c in Watcher(source, **settings).scan().values()}


def test_the_losses_in_tensorboard_s_events_are_found_and_the_file_is_not_sent(hub, out):
    shutil.copytree(EVENTS.parent, make(out, *(f"step_{step}.pt" for step in (10, 20, 30, 40))) / "runs/today")
    assert metrics_of(out)[20] == {"Loss/train": pytest.approx(4 / 21), "Loss/val": 0.5}
    assert metrics_of(out, metric="ACC")[30]["ACC"] == 30 / 64
    push(out, "me/run", keep=1, keep_best=1, metric="loss/val", mode="min", health="off")
    assert (steps("me/run"), ckptsync.receipt("me/run")["attached"]) == ([40, 20], {})


@pytest.mark.parametrize(
    ("line", "metrics"),
    [
        ("step 20: train loss 2.5, val loss 2.75", {"train_loss": 2.5, "val_loss": 2.75}),
        ("iter 18: loss 2.5, time 10.1ms", {"loss": 2.5}),
        (" iteration       20/  500 | lm loss: 2.500000E+00 | loss scale: 1.0 |", {"lm_loss": 2.5}),
        ("[12:00] Validation at step=20 loss=0.5", {"val_loss": 0.5}),
        ("Epoch [1/10], Step [20/1000], Loss: 2.5", {"loss": 2.5}),
        ("\x1b[31mstep: 20  \x1b[32mloss:  2.5000", {"loss": 2.5}),
        ("Steps:  10%|##   | 20/200 [00:01<00:10, 3.2it/s, loss=2.5, lr=0.003]", {"loss": 2.5}),
        ("20 train 2.500000", {"train_loss": 2.5}),
        ("Loss at step 20: tensor(2.5, grad_fn=<NllLossBackward0>)", {"loss": 2.5}),
        ("iter 3: loss 2.5", {}),
        ("step 20: the loss was fine", {}),
    ],
)
def test_losses_in_a_trainer_s_own_words(out, line, metrics):
    assert metrics_of(play(make(out, "step_20.pt"), [("logs/train.log", f"{line}\n".encode())])) == {20: metrics}


def test_saves_by_epoch_get_the_last_loss_of_theirs(out):
    rows = [as_json(epoch=step // 4 + 1, step=step, loss=step) for step in range(8)]
    assert metrics_of(play(make(out, "epoch_1.pt", "epoch_2.pt"), [("log.jsonl", b"\n".join(rows))])) == {
        1: {"loss": 3},
        2: {"loss": 7},
    }


def test_saves_that_are_only_counted_get_the_loss_at_their_optimizer_s_step(out):
    play(out, [(f"checkpoint_{n}.pt", pickled(n, optimizer={"state": {0: {"step": 50 * n}}})) for n in (1, 2)])
    play(out, [("log.jsonl", b"\n".join(as_json(step=step, loss=step) for step in range(1, 105)))])
    assert [found["loss"] for found in metrics_of(out).values()] == [50, 100]


def test_validation_rows_whose_step_counts_epochs(out):
    rows = [
        r for e in (1, 2, 3) for r in ({"loss": 3 / e, "epoch": e, "step": 109 * e - 9}, {"top1": e * 10, "step": e})
    ]
    play(out, [(f"epoch_{e}.pth", pickled(e, meta={"epoch": e, "iter": 109 * e})) for e in (1, 2, 3)])
    play(out, [("today/vis_data/scalars.json", "".join(json.dumps(row) + "\n" for row in rows).encode())])
    found = metrics_of(out, metric="top1")
    assert [(found[109 * e]["top1"], found[109 * e]["loss"]) for e in (1, 2, 3)] == [(10, 3), (20, 1.5), (30, 1)]


def test_a_log_that_may_be_of_either_of_two_runs_is_of_neither(out):
    play(make(out, "wide_step5.pt", "deep_step6.pt"), [("train.log", as_json(step=5, loss=1.0))])
    assert metrics_of(out) == {5: {}, 6: {}}


def test_of_two_starts_of_a_job_the_log_that_was_being_written_counts(out):
    for name, loss, age in (("first.log", 9.0, 5000), ("second.log", 1.0, -50), ("third.log", 5.0, -5000)):
        play(make(out, "step_5.pt"), [(name, as_json(step=5, loss=loss))])
        os.utime(out / name, ((out / name).stat().st_mtime - age,) * 2)
    assert metrics_of(out) == {5: {"loss": 1.0}}


def test_a_metric_s_letter_case_counts_only_where_it_tells_two_apart(hub, out):
    play(out, [(f"step_{n}.pt", pickled(n, Val_Loss=loss, f1=n, F1=-n)) for n, loss in enumerate((3.0, 1.0, 2.0), 1)])
    push(out, "me/run", health="off")
    with pytest.raises(ckptsync.UsageError, match="choose one of"):
        ckptsync.prune("me/run", keep_best=1, metric="val-loss", mode="min")
    assert ckptsync.pull("me/run", out / ".best", best=True, metric="F1", mode="max").checkpoint.step == 1
    ckptsync.prune("me/run", keep=1, keep_best=1, metric="val_loss")
    assert steps("me/run") == [3, 2]


@pytest.mark.parametrize(
    ("name", "data", "words"),
    [
        ("a.csv", b"# run 7\nsep=,\n\nStep,acc\n1,0.5\n", None),
        ("a.csv", b"1,0.5\n2,0.75\n", "has no header"),
        ("a.csv", "step,acc\n1,0.5\n".encode("utf-16"), "has no header in UTF-8"),
        ("a.csv", b"step,acc\n1,0.5\n2,0.3,0.75\n4,0.8\n", "does not parse, on line 3"),
        ("a.csv", b"step,acc\r\n1,0.5\r\n2,0.6?\r\n", "does not parse, on line 3"),
        (
            "a.jsonl",
            b'{"step": 1, "acc": 0.5}\n{"step": 2, "ac\n{"step": 3, "acc": 0.5}\n',
            "does not parse, on line 2",
        ),
        ("a.jsonl", b'{"step": 1, "acc": 0.5}\n{"step": 2, "ac', None),
    ],
)
def test_what_is_wrong_with_a_log_is_named(tmp_path, name, data, words):
    (log := tmp_path / name).write_bytes(data)
    assert words in problem_in(log) if words else problem_in(log) is None
    assert in_logs([log], [Moment(1)])[Moment(1)].get("acc") == (None if "header" in (words or "") else 0.5)


def test_a_missing_metric_is_blamed_on_its_log(hub, out):
    play(make(out, "step_1.pt"), [("log.csv", b"1,0.5\n")])
    with pytest.raises(ckptsync.UsageError, match=r"log\.csv has no header"):
        push(out, "me/run", keep_best=1, metric="acc", mode="max")


def accuracy(step):
    return step / 64


LOGS = {
    EVENTS.name: EVENTS.read_bytes(),
    "log.csv": b"step,acc\n" + b"".join(b"%d,%f\n" % (step, accuracy(step)) for step in range(0, 41, 10)),
    "log.jsonl": b"".join(as_json(step=step, acc=accuracy(step)) + b"\n" for step in range(0, 41, 10)),
    "train.log": b"".join(b"step %d: loss %f\n" % (step, accuracy(step)) for step in range(0, 41, 10)),
}
MOMENTS = [Moment(step) for step in (10, 20, 30, 40)]
quick = settings(
    max_examples=150, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)


@pytest.mark.parametrize("name", [EVENTS.name, "log.jsonl"])
@quick
@given(data=st.data())
def test_a_torn_log_never_gives_a_wrong_value(tmp_path, name, data):
    (log := tmp_path / name).write_bytes(LOGS[name][: data.draw(st.integers(0, len(LOGS[name])))])
    assert all(found.get("acc") in (None, accuracy(at.step)) for at, found in in_logs([log], MOMENTS).items())


@pytest.mark.parametrize("name", LOGS)
@quick
@given(data=st.data())
def test_damage_in_one_place_costs_only_the_rows_there(tmp_path, name, data):
    at, junk = data.draw(st.integers(9, len(LOGS[name]))), data.draw(st.binary(max_size=8))
    (log := tmp_path / name).write_bytes(LOGS[name][:at] + junk + LOGS[name][at + data.draw(st.integers(0, 8)) :])
    found = {moment.step: one.get("acc", one.get("loss")) for moment, one in in_logs([log], MOMENTS).items()}
    problem_in(log)
    assert sum(value == accuracy(step) for step, value in found.items()) >= 2
    assert name != EVENTS.name or all(value in (None, accuracy(step)) for step, value in found.items())
