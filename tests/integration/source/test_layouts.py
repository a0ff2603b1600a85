"""Any trainer's folder gives its saves, each with its step and all of its files, and nothing is lost without a word."""

import os
import shutil
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import cli, contents, pulled, push, save, steps
from writers import Watcher, as_json, layouts, tick
from writers.layouts import adam, net, own, safe, saved, write

import ckptsync

pytestmark = pytest.mark.filterwarnings("ignore")

LAYOUTS = {layout.__name__: layout for layout in layouts.ALL}


def understood(source, **given):
    """Each checkpoint's step and the paths of its files in the source, in the order of saving."""
    watcher = Watcher(source, **given)
    ready = sorted(watcher.ready(), key=lambda local: (local.save.saved_at, local.save.step or 0))
    assert watcher.held() == {}
    return [(c.save.step, sorted(str(path.relative_to(source)) for path in c.files.paths().values())) for c in ready]


def written(out, layout):
    saves = list(layout())
    for _, files in saves:
        write(out, files)
        tick()
    return saves


@pytest.mark.parametrize("name", LAYOUTS)
def test_each_save_is_found_with_its_step_and_its_files(out, name):
    saves = written(out, LAYOUTS[name])
    assert understood(out) == [(step, own(files, is_newest=files is saves[-1][1])) for step, files in saves]
    assert Watcher(out).notes().split()[:1] == ["latest_train_state.pt"] * (name == "megatron_bridge")


@pytest.mark.parametrize("name", sorted(LAYOUTS.keys() - {"batches_within_epochs"}))
def test_the_first_save_is_understood_as_it_will_be_later(out, name):
    step, files = next(LAYOUTS[name]())
    write(out, files)
    assert understood(out) == [(step, own(files, is_newest=True))]


@pytest.mark.parametrize(
    ("name", "resumable"),
    {
        "lerobot": True,
        "stable_baselines": False,
        "torchtune": True,
        "kohya": True,
        "basicsr": True,
        "flax": True,
        "speechbrain": True,
    }.items(),
)
def test_the_newest_is_kept_and_pulled_with_all_its_files(hub, out, name, resumable):
    saves = list(LAYOUTS[name]())
    for _, files in saves[-2:]:
        write(out, files)
        push(out, "me/run", keep=1, check_python="false")
    [kept], (step, files) = ckptsync.list_checkpoints("me/run"), saves[-1]
    assert (kept.step, kept.status, kept.resumable) == (step, "intact", resumable)
    assert sorted(pulled("me/run").values()) == sorted((out / path).read_bytes() for path in own(files, is_newest=True))


def test_shared_state_is_pulled_beside_the_weights_and_its_earlier_owner_is_not_sent_again(hub, out):
    for _, files in layouts.torchtune():
        write(out, files)
        assert push(out, "me/run", check_python="false").sent == [next(iter(files)).partition("/")[0]]
    assert pulled("me/run").keys() == {"config.json", "model.safetensors", "recipe_state/recipe_state.pt"}


def test_state_that_the_newest_save_has_not_written_yet_is_not_given_to_it(out):
    first, second = (files for _, files in layouts.ai_toolkit())
    write(out, first)
    for path in out.iterdir():
        os.utime(path, (path.stat().st_mtime - 10,) * 2)
    write(out, {name: second[name] for name in own(second, is_newest=False)})
    assert [files for _, files in understood(out)] == [own(files, is_newest=False) for files in (first, second)]
    assert "optimizer.pt holds training state" in Watcher(out).notes()


def test_one_of_lerobot_s_folders_may_be_named_directly(out):
    step, files = written(out, layouts.lerobot)[-1]
    for folder in ("checkpoints/060000", "checkpoints/060000/pretrained_model"):
        inside = sorted(name.removeprefix(f"{folder}/") for name in files if name.startswith(folder))
        assert understood(out / folder) == [(step if folder.endswith("0") else None, inside)]


def test_an_export_of_an_old_step_displaces_nothing(hub, out):
    for step in (100, 200, 300):
        newest = save(out, step)
    push(out, "me/run", keep=2)
    tick()
    write(out, {"checkpoint-100-merged/model.safetensors": (out / "checkpoint-100/model.safetensors").read_bytes()})
    result = push(out, "me/run")
    assert (result.sent, result.removed, steps("me/run")) == (["checkpoint-100-merged"], [], [300, 200, 100])
    assert pulled("me/run") == contents(newest) and not any("went back" in note for note in result.notes)


def test_runs_that_differ_in_their_seed_do_not_displace_one_another(hub, out):
    write(out, {f"seed{seed}_step{step}.pt": saved(net(seed + step)) for seed in (1, 2) for step in (10, 20)})
    write(out, {f"by_folder/{seed}/ckpt.pt": saved({"model": net(seed), "step": 500}) for seed in (41, 42)})
    push(out, "me/run", keep=1)
    names = sorted(checkpoint.name for checkpoint in ckptsync.list_checkpoints("me/run"))
    assert names == ["by_folder/41", "by_folder/42", "seed1_step20.pt", "seed2_step20.pt"]


def test_a_snapshot_in_a_hub_cache_is_sent_although_its_files_are_links(hub, out):
    files = {"config.json": b"{}", "model.safetensors": safe(net(1)), "onnx/notes.txt": b"text"}
    snapshot = out / "snapshots" / ("ab12" * 10)
    for number, (name, data) in enumerate(files.items()):
        write(out, {f"blobs/{number:040x}": data})
        (snapshot / name).parent.mkdir(parents=True, exist_ok=True)
        (snapshot / name).symlink_to(os.path.relpath(out / f"blobs/{number:040x}", (snapshot / name).parent))
    assert push(snapshot, "me/run", check_python="false").notes == []
    assert pulled("me/run") == files


def test_a_hand_written_loop_s_first_save_pretrained_needs_only_the_usual_quiet_time(out):
    write(out, {"checkpoint-100/config.json": b"{}", "checkpoint-100/model.safetensors": safe(net(1))})
    assert Watcher(out).steps() == {"checkpoint-100": 100}
    assert Watcher(out, settle=None).held() == {"checkpoint-100": "it must stay unchanged for 30 s"}


@pytest.mark.parametrize(
    ("name", "gone", "reason"),
    [
        (
            "lerobot",
            "checkpoints/060000/pretrained_model/policy_preprocessor_step*",
            "processor.safetensors is missing",
        ),
        ("verl_sft", "global_step_20/model*rank_1.pt", "only 1 of the 2 files"),
        ("nanotron", "2000/optimizer/*tp-0-of-2.pt", "only 1 of the 2 files"),
        ("nanochat", "d20/optim_003000_rank1.pt", "1 of the 2 files of optimizer state"),
        ("cyclegan", "maps/10_net_D_B.pth", "3 of the 4 files of weights"),
        ("keras_shards", "model_00002.weights.h5", "model_00002.weights.h5 is missing"),
    ],
)
def test_a_save_that_lacks_a_rank_or_a_part_that_it_names_is_not_complete(out, name, gone, reason):
    written(out, LAYOUTS[name])
    next(out.glob(gone)).unlink()
    assert [reason in why for why in Watcher(out).held().values()] == [True]


def test_a_gap_in_the_ranks_or_a_pipeline_without_a_component_is_not_complete(out):
    write(out, {f"a/step_5/model_rank{rank}.pt": saved(net(rank)) for rank in (0, 1, 3)})
    index = as_json(unet=["diffusers", "UNet"], vae=["diffusers", "VAE"], safety_checker=[None, None])
    write(out, {"b/unet/diffusion_pytorch_model.safetensors": safe(net(1)), "b/model_index.json": index})
    assert Watcher(out).held() == {"a/step_5": "model_rank*.pt is missing for rank 2", "b": "vae is missing"}


def test_a_pattern_settles_what_the_rules_cannot(out):
    for step in (1, 2):
        write(out, {f"{name}/v{step}x.dat": saved(net(step, name)) for name in "GD"})
    write(out, {"other.pt": saved(net(1))})
    patterns = ["G/v{step}x.*", "D/v{step}x.dat"]
    assert understood(out, checkpoints=patterns) == [(n, [f"D/v{n}x.dat", f"G/v{n}x.dat"]) for n in (1, 2)]
    assert Watcher(out, checkpoints=patterns).notes() == "other.pt is not matched by --checkpoints"
    assert len(understood(out, checkpoints="*/v{step}x.dat")) == 4
    assert "matches nothing" in Watcher(out, checkpoints="ckpt-{step}").notes()
    with pytest.raises(ckptsync.UsageError, match="is not a pattern"):
        Watcher(out, checkpoints="ckpt-{epoch}")


def test_doctor_and_a_dry_run_show_how_the_folder_was_understood(hub, out):
    written(out, layouts.nanochat)
    write(out, {"optim_final_rank0.pt": saved(adam(1)), "data/tokens.pt": saved(net(1))})
    for shown in (
        cli("push", out, "me/run", "--dry-run", "--settle", 0),
        cli("doctor", out, "--check-python", "false"),
    ):
        assert (
            "d20/model_*.pt: 3 checkpoints, steps 1000, 2000, 3000; the newest has meta_003000.json, " in shown.stdout
        )
        assert "data does not look like a model" in shown.stdout


STEP_WORDS = ["", "", "step", "step_", "iter-", "ckpt_", "epoch=", "t", "ba"]


@st.composite
def schemes(draw):
    """A function from a part, a step and a rank to a path."""
    step = draw(st.sampled_from(STEP_WORDS)) + draw(st.sampled_from(["{step}", "{step:07d}"]))
    others = draw(
        st.lists(st.sampled_from(["resnet50", "lr0.001", "bf16", "7b", "big", "ep{epoch}"]), unique=True, max_size=2)
    )
    rank = draw(st.sampled_from(["", "rank{rank}", "tp_{rank:02d}", "{rank}-of-3"]))
    separator, suffix = draw(st.sampled_from("-_")), draw(st.sampled_from([".pt", ".ckpt", ".bin", ".dat", ""]))
    if draw(st.booleans()):
        folder = separator.join(draw(st.permutations([step, *others])))
        return f"{folder}/{separator.join(filter(None, ['{part}', rank]))}{suffix}"
    return separator.join(draw(st.permutations([*filter(None, ["{part}", step, rank, *others])]))) + suffix


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(
    scheme=schemes(),
    parts=st.sampled_from([["model"], ["model", "optim"], ["gen", "disc", "opt"]]),
    steps=st.lists(st.integers(10, 10**6), min_size=2, max_size=4, unique=True).map(sorted),
    random=st.randoms(use_true_random=False),
)
def test_any_naming_scheme_in_any_order_of_writing(scheme, parts, steps, random):
    root, expected = Path(tempfile.mkdtemp()) / "out", []
    for epoch, step in enumerate(steps):
        files = {
            scheme.format(part=part, step=step, rank=rank, epoch=epoch // 2): CONTENTS[part]
            for part in parts
            for rank in range(3)
        }
        for number, name in enumerate(random.sample(sorted(files), len(files))):
            write(root, {name: files[name]})
            os.utime(root / name, (10**9 + 600 * epoch + number,) * 2)
        expected.append((step, sorted(files)))
    assert understood(root) == expected
    shutil.rmtree(root.parent)


CONTENTS = {
    name: saved(adam(1) if name.startswith("opt") else net(1, name))
    for name in ("model", "optim", "gen", "disc", "opt")
}


@pytest.mark.parametrize("name", ["e1", "sft-3epochs", "llama-3", "max_steps500"])
def test_the_number_in_the_name_of_a_run_with_a_log_is_no_step(out, name):
    write(out / name, {"model.safetensors": safe(net(1)), "train.log": b'{"step": 250}', "todo.txt": b"private"})
    assert understood(out / name, attach="train.log") == [(250, ["model.safetensors"])]


def test_cached_tensors_of_the_training_data_are_no_checkpoints(out):
    write(out, {"G_600.pth": saved(net(1))})
    for number in range(20):
        write(out, {f"wavs/0_{number}.spec.pt": saved(torch.ones(4, 4 + number)), f"wavs/0_{number}.wav": b"voice"})
        write(out, {f"photos/IMG_{number}.safetensors": safe({"latent": torch.ones(4, 4)})})
    assert understood(out) == [(600, ["G_600.pth"])]
    assert "wavs/*_*.spec.pt does not look like a model" in Watcher(out).notes()
