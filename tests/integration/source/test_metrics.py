"""A checkpoint's metrics, from each place that a trainer leaves them."""

import json
import os
import shutil
from pathlib import Path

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


def numbered(out, *numbers):
    return make(out, *(f"model_{number}.pt" for number in numbers))


def test_a_checkpoint_s_own_value_wins_over_a_log_whose_epochs_count_from_one(out):
    values = (0.3, 0.9, 0.5)
    log = "epoch,mAP,recall\n" + "".join(f"{epoch + 1},0.1,{value}\n" for epoch, value in enumerate(values))
    files = [(f"epoch{e}.pt", pickled(e, epoch=e, train_metrics={"mAP": value})) for e, value in enumerate(values)]
    play(out, [*files, ("results.csv", log.encode())])
    for metric in ("mAP", "recall"):
        assert scores(out, metric, attach="results.csv") == dict(enumerate(values))


def test_trainer_s_console_lines(out):
    for step, epoch in ((10, 0.5), (20, 1.0)):
        play(save(out, step), [("trainer_state.json", as_json(global_step=step, epoch=epoch, log_history=[]))])
    lines = " 50%|#| 10/20\r{'eval_loss': 0.25, 'epoch': 0.5}\n{'eval_loss': '0.125', 'epoch': '1'}\n"
    assert scores(play(out, [("train.log", lines.encode())]), "eval_loss", attach="train.log") == {10: 0.25, 20: 0.125}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("log.json", '[\n {\n  "step": 10,\n  "acc": 0.5\n },\n {"step": 20, "acc": 0.75}\n]'),
        ("log.csv", "step,acc\n10,0.5\n20,0.75"),
        ("log.txt", "INFO {'step': 10, 'acc': np.float32(0.5)}\r\nINFO {'step': '20', 'acc': '0.75'}"),
    ],
)
def test_other_shapes_of_log(out, name, text):
    assert scores(play(numbered(out, 10, 20), [(name, text.encode())]), "acc", attach=name) == {10: 0.5, 20: 0.75}


def test_a_log_with_no_rows_and_an_attach_with_no_match_get_a_warning(out):
    (numbered(out, 10) / "train.log").write_text("training goes well\n")
    first, second = Watcher(out, attach=["train.log", "*.csv"]).notes().splitlines()
    assert first.startswith("--attach *.csv matches no file") and second.startswith("train.log has no row")


def test_a_misspelt_metric_is_refused_before_a_mode_is_asked_for(hub, out):
    save(out, 1, accuracy=0.5)
    with pytest.raises(ckptsync.UsageError, match="choose one of: accuracy"):
        push(out, "me/run", metric="acuracy", keep_best=1)
    with pytest.raises(ckptsync.UsageError, match="add --mode"):
        push(out, "me/run", metric="accuracy", keep_best=1)


def test_settings_are_not_metrics(out):
    state = pickled(loss=0.5, ds_config={"fp16": {"loss_scale": 0}}, args={"eval_interval": 5})
    [checkpoint] = Watcher(play(out, [("model_10.pt", state)])).scan().values()
    assert checkpoint.save.metrics == {"loss": 0.5}


def test_a_long_log_costs_only_what_was_added(hub, out):
    def bytes_read():
        return int(Path("/proc/thread-self/io").read_text().split()[1])

    def grow(steps):
        with (out / "train.jsonl").open("a") as log:
            log.writelines(json.dumps({"step": n, "loss": 1 / n, "id": os.urandom(50).hex()}) + "\n" for n in steps)
        save(out, steps[-1], size=400)

    grow(range(1, 60_000))
    push(out, "me/run", attach="train.jsonl")
    grow(range(60_000, 60_101))
    before = bytes_read()
    assert in_logs([out / "train.jsonl"], [Moment(60_100)])[Moment(60_100)]["loss"] == 1 / 60_100
    assert bytes_read() - before < 2e6 < (out / "train.jsonl").stat().st_size / 4
    hub.reset()
    push(out, "me/run", attach="train.jsonl")
    assert hub.stats()["bytes_up"] < 500_000


@pytest.mark.parametrize(("name", "epochs"), [("model_{:02}.pt", (1, 2, 3)), ("model_{:02}.weights.h5", (2,))])
def test_a_log_whose_epochs_count_from_zero_where_the_files_count_from_one(out, name, epochs):
    data = rebuilt.keras_weights().steps[0][1] if name.endswith(".h5") else pickled()
    play(out, [*((name.format(epoch), data) for epoch in epochs), ("log.csv", b"epoch,loss\n0,1\n1,2\n2,3\n")])
    assert scores(out, "loss", attach="log.csv") == {epoch: epoch for epoch in epochs}


def test_ignite_s_names(out):
    assert scores(make(out, "best_model_2_accuracy=0.9300.pt", "best_model_4_accuracy=0.9500.pt"), "accuracy") == {
        2: 0.93,
        4: 0.95,
    }
