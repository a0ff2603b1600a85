"""`resume` brings back what a trainer needs beside its checkpoint."""

import json

import pytest
import torch
from support import cli, contents, push, save
from writers import tick

import ckptsync


def write(path, step):
    path.parent.mkdir(parents=True, exist_ok=True)
    weights = torch.arange(64.0).reshape(8, 8) + step / 1e4
    torch.save({"model": {"w": weights}, "optimizer": {"state": {0: {"exp_avg": weights / 9}}}, "step": step}, path)
    tick()


@pytest.mark.parametrize(
    ("save_name", "pointer", "text"),
    [
        ("model_{step:07d}.pth", "last_checkpoint", "model_{step:07d}.pth"),
        ("iter_{step}.pth", "last_checkpoint", "{root}/iter_{step}.pth\n"),
        ("checkpoints/step_{step}/state.pt", "current.txt", "checkpoints/step_{step}"),
        ("ckpt-{step}.pt", "checkpoint", 'model_checkpoint_path: "ckpt-{step}"\n'),
        ("net_{step}.pt", "latest.json", '{{"path": "net_{step}.pt", "step": {step}}}'),
        ("net_{step}.pt", "latest_step.txt", "{step}\n"),
    ],
)
def test_a_pointer_names_whichever_save_is_resumed(hub, out, tmp_path, save_name, pointer, text):
    for step in (100, 200):
        write(out / save_name.format(step=step), step)
        (out / pointer).write_text(text.format(step=step, root=out))
    push(out, "me/run", device="none")
    assert str(tmp_path) not in json.dumps(ckptsync.receipt("me/run"))
    for step, flags in ((200, ()), (100, ("--step", 100))):
        cli("resume", "me/run", new := tmp_path / "new", *flags)
        assert (new / pointer).read_text() == text.format(step=step, root=new)


def test_a_link_to_the_latest_folder_comes_back_and_best_does_not(hub, out, tmp_path):
    for step in (100, 200):
        write(out / f"checkpoints/{step:06d}/state.pt", step)
    (out / "checkpoints/last").symlink_to("000200")
    (out / "checkpoints/best.txt").write_text("000100")
    (out / "notes.txt").write_text("checkpoints/000100 was good")
    push(out, "me/run", device="none")
    cli("resume", "me/run", new := tmp_path / "new")
    assert sorted(str(path.relative_to(new)) for path in new.glob("*/*")) == ["checkpoints/000200", "checkpoints/last"]
    assert (new / "checkpoints/last").resolve() == new / "checkpoints/000200" and not (new / "notes.txt").exists()


def test_a_pointer_that_comes_after_the_upload_is_stored_too(hub, out, tmp_path):
    write(out / "model_100.pth", 100)
    push(out, "me/run", device="none")
    (out / "last_checkpoint").write_text("model_100.pth")
    push(out, "me/run", device="none")
    cli("resume", "me/run", tmp_path / "new")
    assert contents(tmp_path / "new") == contents(out)


def test_a_save_that_is_pushed_by_name_takes_its_pointer_along(hub, out, tmp_path):
    write(out / "model_100.pth", 100)
    (out / "last_checkpoint").write_text("model_100.pth")
    push(out / "model_100.pth", "me/run", device="none")
    cli("resume", "me/run", tmp_path / "new")
    assert contents(tmp_path / "new") == contents(out)


def test_a_pointer_to_a_torn_save_is_put_right(hub, out):
    write(out / "model_100.pth", 100)
    (out / "model_200.pth").write_bytes((out / "model_100.pth").read_bytes()[:-100])
    (out / "last_checkpoint").write_text("model_200.pth")
    cli("resume", "me/run", out)
    assert (out / "last_checkpoint").read_text() == "model_100.pth"


def test_going_back_to_the_best_file_makes_it_the_last_too(hub, out, tmp_path):
    write(out / "best.pt", 100)
    write(out / "last.pt", 200)
    push(out, "me/run", device="none")
    cli("resume", "me/run", new := tmp_path / "new", "--step", 100)
    assert contents(new) == dict.fromkeys(["best.pt", "last.pt"], (out / "best.pt").read_bytes())


@pytest.mark.anywhere
def test_attached_files_come_back_where_they_are_missing(hub, dest, out, tmp_path):
    save(out, 1)
    files = {"wandb_id.txt": "run0001", "logs/train.log": "a line\n" * 50_000, "../job.sh": "srun train"}
    for name, text in files.items():
        (out / name).parent.mkdir(exist_ok=True)
        (out / name).write_text(text)
    push(out, dest, attach=list(files))
    cli("resume", dest, new := tmp_path / "new")
    assert contents(new) == contents(out)
    (new / "wandb_id.txt").write_text("the user's own")
    cli("resume", dest, new)
    assert (new / "wandb_id.txt").read_text() == "the user's own"
