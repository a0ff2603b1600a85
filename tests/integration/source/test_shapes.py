"""Which folders and files are taken for checkpoints, and with which steps."""

import os
import shutil

import pytest
from support import contents, pulled, push, push_bad, save, steps
from writers import Watcher, as_json, make, pickled, play, real, rebuilt, tick

import ckptsync
from ckptsync.source.ready.readiness import Training

pytestmark = pytest.mark.filterwarnings("ignore")

MODEL = "model.safetensors"


@pytest.mark.parametrize(
    ("name", "step"),
    {
        "step_00001000": 1000,
        "step75080": 75080,
        "Step 0042 (good)": 42,
        "step_100k": 100_000,
        "step_20250101": 20250101,
        "000500": 500,
        "epoch-3": 3,
        "epoch_2_iter_700": 700,
        "检查点500": 500,
        "шаг 0007": 7,
        "model_1000_steps": 1000,
        "ckpt_{a}_%s #1?-12": 12,
        "seed-1": None,
        "lr1e-4": None,
        "20260301": None,
        "run_20260301_123000": None,
        "2026-03-01/12-30-00": None,
        "ckpt_1772368200": None,
    }.items(),
)
def test_the_step_comes_from_the_name(out, name, step):
    assert Watcher(make(out, f"{name}/{MODEL}")).steps() == {name: step}


def test_the_step_inside_beats_an_epoch_or_a_bare_suffix_and_not_a_step(out):
    for name in ("epoch_3.pt", "model_4.pt", "step_5.pt", "last.pt"):
        play(out, [(name, pickled(len(name) + ord(name[-4]), global_step=900))])
    assert Watcher(out).steps() == {"epoch_3.pt": 900, "model_4.pt": 900, "step_5.pt": 5, "last.pt": 900}


SHAPES = {
    "nested runs": {"a/42/step_5": [MODEL], "b/seed-1/step_5": [MODEL], "b/lr_steps7/step_7": [MODEL]},
    "a default Trainer folder, and a temperature": {"tmp_trainer/step_5": [MODEL], "temp_0.7/step_5": [MODEL]},
    "folders that also hold logs": {"runs/e1": [MODEL], "logs/2026-03-01/step_5": [MODEL]},
    "a folder that also holds data": {"base": [MODEL], "data/checkpoints/step_5": [MODEL]},
    "a home-made trainer with Trainer's names": {"checkpoint-5": ["model.pt", "optimizer.pt"]},
    "numbered pieces": {"step_5": ["0.pt", "1.pt"], "6": ["model_0.pt", "model_1.pt"]},
    "an export inside a checkpoint": {"step_5": ["hf_step4/" + MODEL, MODEL]},
    "outputs inside a checkpoint": {"step_5": ["eval/step_4/scores.json", "model.pt", "train.log"]},
    "a model and its optimizer": {"state": ["ckpt.pt", "optimizer.pt"], "last": ["model_0.pt", "model_1.pt"]},
    "a subfolder for each": {"state": ["model/" + MODEL, "optimizer/state.pt"]},
    "Megatron's release": {"release": ["mp_rank_00/model_optim_rng.pt", "mp_rank_01/model_optim_rng.pt"]},
    "Lightning over DeepSpeed": {"last.ckpt": ["checkpoint/mp_rank_00_model_states.pt", "latest"]},
    "other formats": {"step_1": ["params.pkl"], "step_2": ["ckpt.data-00000-of-00001", "ckpt.index"]},
    "a checksum": {"step_5": [MODEL, MODEL + ".sha256"]},
}


@pytest.mark.parametrize("shape", SHAPES)
def test_folders(out, shape):
    make(out, *(f"{name}/{file}" for name, files in SHAPES[shape].items() for file in files))
    assert (Watcher(out).files(), Watcher(out).held()) == (SHAPES[shape], {})


@pytest.mark.parametrize(
    "expected",
    [
        {"model_1.pt": 1, "model_2.pt": 2, "model_10.pt": 10},
        {"last.pt": None, "best.pt": None, "ckpt_100.pt": 100},
        {"lora-000005.safetensors": 5, "model050000.pt": 50000},
        {"epoch=0-step=2.ckpt": 2, "epoch=0-step=2-v1.ckpt": 2},
        {"4711/model_100.pt": 100, "4711/model_200.pt": 200},
        {"model_20260301_1200.pt": None, "model_20260301_1300.pt": None},
        {"mlruns/0/5f3a/checkpoints/epoch=0-step=2.ckpt": 2},
    ],
    ids=lambda expected: next(iter(expected)),
)
def test_single_files(out, expected):
    assert Watcher(make(out, *expected, "config.json", "optimizer.py")).steps() == expected


def test_files_of_one_number_are_one_checkpoint_and_wait_longer_if_one_is_missing(out):
    make(out, "model_100.pt", "optim_100.pt", "meta_100.json", "model_200.pt", "optim_300.pt")
    expected = {"model_100.pt": ["meta_100.json", "model_100.pt", "optim_100.pt"], "model_200.pt": ["model_200.pt"]}
    assert Watcher(out).files() == expected
    assert "30 s" in Watcher(out, settle=None).held()["model_200.pt"]


CLUTTER = [
    "runs/Mar01_12-00-00_node1/events.out.tfevents.1772368200.node1.7.0",
    "wandb/run-20260301_120000-ab12cd34/files/media/images/step_100/a.png",
    "wandb/run-20260301_120000-ab12cd34/files/model.pt",
    "mlruns/0/meta.yaml",
    "eval/step_900/results.json",
    "eval/step_900/embeddings.pt",
    "eval_step900/results.json",
    "harness/checkpoint-900/results.json",
    "optimizer/adam.yaml",
    "images/900/0.png",
    "data/train.bin",
    "shakespeare/val.bin",
    "outputs/preds_step900.pt",
    ".ipynb_checkpoints/step_900/model.pt",
    "train.log",
    "slurm-4711.out",
    "trainer_log.jsonl",
]


def test_what_else_a_run_folder_holds_is_not_sent_and_holds_nothing_up(hub, out):
    save(out, 5)
    (make(out, *CLUTTER) / "wandb/debug-core.log").symlink_to("/var/log/wandb.log")
    result = push(out, "me/run")
    assert (result.sent, result.waiting) == (["checkpoint-5"], [])
    suspects = ["data", "eval", "outputs/preds_step900.pt", "shakespeare/val.bin", "wandb"]
    assert [note.split()[0] for note in result.notes] == suspects


def test_a_final_model_in_the_run_folder_is_the_newest_and_leaves_the_rest_alone(hub, tmp_path):
    save(out := tmp_path / "gpt-2", 5)
    own = [MODEL, "training_args.bin", "additional_chat_templates/tools.jinja"]
    play(make(out, *own, *CLUTTER), [("all_results.json", as_json(epoch=3.0, train_loss=0.5))])
    push(out, "me/run")
    assert [(c.name, c.step) for c in ckptsync.list_checkpoints("me/run")] == [("gpt-2", None), ("checkpoint-5", 5)]
    assert pulled("me/run").keys() == {*own, "all_results.json"}


def test_growing_logs_do_not_make_a_folder_that_is_overwritten_a_new_checkpoint(out):
    logs = ["train.jsonl", "results.csv", "stdout", "samples/1.png", "tb_logs/events.out.tfevents.1", "beat.txt"]
    watcher = Watcher(make(out, MODEL, *logs), exclude="beat.txt")
    (before,) = watcher.scan().values()
    tick()
    make(out, *logs, "samples/2.png")
    assert [(c.stat_hash, [*c.files.stats]) for c in watcher.scan().values()] == [(before.stat_hash, [MODEL])]
    assert watcher.snapshot.found[before.stat_hash].changed_at == pytest.approx(before.save.saved_at, abs=1e-5)
    assert "train.jsonl is a log" in watcher.notes()


@pytest.mark.parametrize("beside_checkpoints", [False, True])
@pytest.mark.parametrize(
    "files",
    [
        ["vae/diffusion_pytorch_model.safetensors", "text_encoder/" + MODEL, "scheduler/a.json", "model_index.json"],
        ["config_sentence_transformers.json", MODEL, "1_Pooling/config.json", "2_Dense/" + MODEL, "modules.json"],
        ["adapter_model.safetensors", "adapter_config.json"],
    ],
    ids=["diffusers", "sentence-transformers", "PEFT"],
)
def test_a_final_model_of_several_parts_is_one_checkpoint_once_its_index_is_there(out, files, beside_checkpoints):
    others = {save(out, 5).name} if beside_checkpoints else set()
    for file in files:
        assert Watcher(out).scan().keys() == others, file
        make(out, file)
    assert Watcher(out).files().keys() == {*others, "out"}
    assert Watcher(out).files()["out"] == sorted(files)


def test_links_to_a_checkpoint_are_not_a_second_one(out):
    folder = save(out, 5)
    (out / "last").symlink_to(folder.name)
    (out / "dangling.ckpt").symlink_to("gone.ckpt")
    (out / "loop").symlink_to("loop")
    shutil.copytree(folder, out / "best", copy_function=os.link)
    shutil.copytree(folder, out / "final", copy_function=os.symlink)
    (make(out, "ckpt_7.pt") / "latest.pt").symlink_to("ckpt_7.pt")
    watcher = Watcher(out)
    assert (watcher.steps(), watcher.held(), watcher.notes()) == ({"checkpoint-5": 5, "ckpt_7.pt": 7}, {}, "")


def test_timm_s_three_names_are_one_checkpoint_under_the_numbered_one(out):
    watcher = Watcher(play(out, rebuilt.timm().steps), settle=1000)
    assert watcher.held().keys() == {"last.pth.tar"}
    play(out, rebuilt.timm_links()).joinpath("recovery_tmp.pth.tar").touch()
    watcher.training = Training.SUCCEEDED
    assert watcher.steps() == {"checkpoint-3.pth.tar": 3}


def test_a_second_save_of_the_same_step_is_not_a_second_checkpoint(out):
    folder = shutil.copytree(real.lightning_run() / "ranked", out / "lightning")
    shutil.copy(real.lightning_run() / "all/epoch=1-step=4.ckpt", folder / "last.ckpt")
    assert (folder / "last.ckpt").read_bytes() != (folder / "epoch=1-step=4.ckpt").read_bytes()
    assert sorted(Watcher(folder).steps().values()) == [2, 4]
    (folder / "epoch=1-step=4.ckpt").unlink()
    assert Watcher(folder).steps()["last.ckpt"] == 4
    nemo = rebuilt.nemo()
    shutil.copytree(play(out / "nemo", nemo.steps) / nemo.name, out / "nemo" / nemo.name.removesuffix("-last"))
    assert Watcher(out / "nemo").steps() == {nemo.name.removesuffix("-last"): 500}


@pytest.mark.parametrize("when", ["with it", "after it"])
@pytest.mark.parametrize("states_its_step", [True, False])
def test_a_copy_named_best_is_not_stored_again(hub, out, when, states_its_step):
    folder = save(out, 5) if states_its_step else make(out, f"step_5/{MODEL}") / "step_5"
    if when == "after it":
        push(out, "me/run")
    tick()
    shutil.copytree(folder, out / "best", copy_function=shutil.copy)
    push(out, "me/run")
    assert [(c.name, c.step) for c in ckptsync.list_checkpoints("me/run")] == [(folder.name, 5)]


def test_a_link_that_leads_outside_is_reported_and_not_followed(out, tmp_path):
    outside = make(tmp_path / "outside", f"step_9/{MODEL}", "private.txt")
    (out / "step_9").symlink_to(outside / "step_9")
    (save(out, 5) / "notes.txt").symlink_to(outside / "private.txt")
    (out / "checkpoint-5/tokenizer.json").symlink_to(make(out, "tokenizer.json") / "tokenizer.json")
    watcher = Watcher(out, attach="**/*.txt")
    assert watcher.files() == {"checkpoint-5": [MODEL, "optimizer.safetensors", "tokenizer.json", "trainer_state.json"]}
    assert watcher.snapshot.attached == ()
    for link in ("step_9", "checkpoint-5/notes.txt"):
        assert f"{link} is a link that leads outside" in watcher.notes()


def test_the_source_may_be_a_file_or_a_link(hub, out, tmp_path):
    play(out, rebuilt.nanogpt().steps)
    assert push(out / "ckpt.pt", "me/file", settle=1000).sent == ["ckpt.pt"]
    assert (steps("me/file"), pulled("me/file")) == ([250], contents(out))
    (tmp_path / "last").symlink_to(save(out, 5))
    watcher = Watcher(tmp_path / "last")
    assert watcher.steps() == {"checkpoint-5": 5}
    (tmp_path / "last").unlink()
    (tmp_path / "last").symlink_to(save(out, 6))
    assert watcher.steps() == {"checkpoint-6": 6}


def test_names_in_any_script_reach_the_hub_and_one_that_cannot_is_named(hub, out):
    for name in (os.fsdecode(b"\xff step 1"), "a\nstep 2", "模型 шаг 0007"):
        tick()
        make(out, f"{name}/{MODEL}")
    result = push_bad(out, "me/run").result
    assert ["name cannot be stored" in row.reason for row in result.waiting] == [True, True]
    assert pulled("me/run", step=7) == contents(out / "模型 шаг 0007")


def test_each_overwrite_of_one_file_is_a_checkpoint_of_its_own(hub, out):
    for step in (250, 500):
        push(play(out, rebuilt.nanogpt(step).steps), "me/run")
    assert steps("me/run") == [500, 250]
    assert pulled("me/run", step=250) == dict(rebuilt.nanogpt(250).steps)
