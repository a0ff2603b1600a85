"""A checkpoint's metrics, from each place that a trainer leaves them."""

import json
import shutil

import pytest
from support import push, save, steps
from writers import Watcher, as_json, make, pickled, play, real, rebuilt

import ckptsync
from ckptsync.source.metrics import Moment, in_logs

pytestmark = pytest.mark.filterwarnings("ignore")


def scores(source, metric, **settings):
    """By step. `None` is NaN, and a step that lacks the metric is absent."""
    saves = [candidate.save for candidate in Watcher(source, metric=metric, **settings).scan().values()]
    return {save.step: save.metrics[metric] for save in saves if metric in save.metrics}


@pytest.mark.parametrize("file", ["state.json", "eval/scores.json"])
def test_json_in_the_checkpoint_by_dotted_name(out, file):
    noise = {f"loss_{number}": number for number in range(100)}
    for step, value in ((1, 0.5), (2, float("nan"))):
        play(make(out, f"step_{step}/model.pt"), [(f"step_{step}/{file}", as_json(**noise, a={"b": {"c": value}}))])
    assert scores(out, "a.b.c") == {1: 0.5, 2: None}


def test_trainer_s_history_gives_this_step_s_value_and_not_the_best_so_far(out):
    history = [{"step": 5, "eval_loss": 0.1}, {"step": 9, "loss": 2.0}, {"step": 10, "eval_loss": 0.7}]
    for step in (10, 11):
        state = as_json(global_step=step, best_metric=0.1, log_history=history)
        play(save(out, step), [("trainer_state.json", state)])
    assert scores(out, "eval_loss") == {10: 0.7}
    assert scores(out, "loss") == {10: 2.0, 11: 2.0}


@pytest.mark.parametrize(
    ("writer", "metric", "value"),
    [
        (rebuilt.nanogpt, "best_val_loss", 1.5),
        (rebuilt.timm, "metric", 71.5),
        (rebuilt.nemo, "val_loss", 0.12),
        (rebuilt.orbax, "loss", 0.5),
    ],
)
def test_what_each_trainer_records(out, writer, metric, value):
    assert scores(play(out, writer().steps), metric) == {writer().step: value}


def test_the_real_trainer_s_evaluation(out):
    state = json.loads((play(out, real.trainer().steps) / "checkpoint-2/trainer_state.json").read_text())
    assert scores(out, "eval_loss") == {2: state["log_history"][-1]["eval_loss"]}


def test_a_torch_file_beside_its_optimizer(out):
    play(out, [("last/model.pt", pickled(state={"step": 7}, dev={"f1": 0.5})), ("last/optim.pt", pickled(step=1))])
    assert scores(out, "dev.f1") == {7: 0.5}


def test_lightning_s_state_counts_only_in_the_file_that_it_ranked(out):
    shutil.copytree(real.lightning_run() / "ranked", out, dirs_exist_ok=True)
    shutil.copy(real.lightning_run() / "all/last.ckpt", out)
    assert sorted(Watcher(out).steps().values()) == [2, 4, 6]
    assert scores(out, "val/loss") == {2: 0.5, 4: 0.25}


def test_lightning_s_names(out):
    shutil.copytree(real.lightning_run() / "slashed", out / "real")
    assert Watcher(out).steps() == {"real/step=4-val/loss=0.2.ckpt": 4}
    make(out, "a/step=1-val/acc=1.5e+01.ckpt", "a/val/acc=-0.5-step=2.ckpt", "a/step=3-val/acc=nan.ckpt")
    assert scores(out, "val/acc") == {1: 15, 2: -0.5, 3: None}


def test_lightning_s_csv_log():
    attached = {"attach": "../lightning_logs/*/metrics.csv"}
    assert scores(real.lightning_run() / "all", "val_acc", **attached) == {2: 0, 4: 0.25, 6: 0.5}
    assert scores(real.lightning_run() / "all", "train_loss", **attached) == {2: 2, 4: 4, 6: 6}


def test_timm_s_csv_log_with_a_repeated_header_and_a_cut_line(out):
    for epoch in range(4):
        play(out, rebuilt.timm(epoch).steps + rebuilt.timm_links(epoch))
    header = b"epoch,train_loss,eval_top1\r\n"
    play(out, [("summary.csv", header + b"0,2.0,50.5\r\n" + header + b"1,1.5,nan\r\n2,1.2,70.25\r\n3,1.1,7")])
    assert scores(out, "eval_top1", attach="summary.csv") == {0: 50.5, 1: None, 2: 70.25}


LOG = (
    b'\xef\xbb\xbf{"step": 1, "K1": {"acc": 0.25}}\r\n'
    b"UserWarning: {not json} \xff\r\n"
    b'12:00 [{rank}] INFO {"event": "dev", "step": 2, "K1": {"acc": 0.5}} (3 s)\r\n'
    b' 50%|#  |\r{"step": 3, "K1": {"acc": NaN}}\n'
    b'{"step": 4, "K1": {"acc": 0.9'
)


def test_a_log_that_mixes_json_with_other_text(out):
    play(make(out, *(f"step_{step}.pt" for step in range(1, 5))), [("train.log", LOG)])
    assert scores(out, "K1.acc", attach="*.log") == {1: 0.25, 2: 0.5, 3: None}


@pytest.mark.parametrize(("name", "delimiter"), [("log.CSV", ","), ("log.csv", ";"), ("log.tsv", "\t")])
def test_a_table_as_other_tools_write_it(tmp_path, name, delimiter):
    (log := tmp_path / name).write_text("Step,Val Acc\n2,0.5\n3,0.75\n".replace(",", delimiter))
    assert in_logs([log], [Moment(3)])[Moment(3)]["Val Acc"] == 0.75


def test_a_log_by_epoch(out):
    play(make(out, "epoch_1.pt"), [("log.txt", as_json(epoch=1, test_acc1=70.0) + b"\n")])
    assert scores(out, "test_acc1", attach="log.txt") == {1: 70}


def test_a_model_with_no_step_takes_that_of_the_save_in_its_log(out):
    lines = [as_json(step=250, K1={"acc": 0.8}), as_json(event="saved"), as_json(step=260, K1={"acc": 0.1})]
    play(make(out, "model.safetensors"), [("train.log", b"\n".join(lines))])
    assert scores(out, "K1.acc", attach="train.log") == {250: 0.8}


def test_each_nested_run_has_the_metrics_of_its_own_log(out):
    for run, value in (("a", 0.1), ("b", 0.9)):
        play(make(out, f"{run}/ckpts/step_5.pt"), [(f"{run}/train.log", as_json(step=5, acc=value))])
    found = {name: c.save.metrics["acc"] for name, c in Watcher(out, attach="*/train.log").scan().items()}
    assert found == {"a/ckpts/step_5.pt": 0.1, "b/ckpts/step_5.pt": 0.9}


def test_the_best_by_a_log_is_kept_and_a_misspelt_metric_lists_those_that_exist(hub, out):
    play(make(out, *(f"step_{step}.pt" for step in range(1, 5))), [("train.log", LOG)])
    rules = {"attach": "*.log", "keep": 1, "keep_best": 1, "mode": "max"}
    with pytest.raises(ckptsync.UsageError, match=r"one of: K1\.acc"):
        push(out, "me/run", metric="acc", **rules)
    push(out, "me/run", metric="K1.acc", **rules)
    assert steps("me/run") == [4, 2]


def test_a_late_metric_does_not_come_from_another_run_s_log(hub, out):
    play(make(out, "a/step_5.pt", "b/step_5.pt"), [("a/train.log", as_json(step=5, acc=0.1)), ("b/train.log", b"")])
    push(out, "me/run", attach="*/train.log", metric="acc", mode="max")
    found = {c.name: c.metrics.get("acc") for c in ckptsync.list_checkpoints("me/run")}
    assert found == {"a/step_5.pt": 0.1, "b/step_5.pt": None}
