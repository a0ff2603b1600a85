"""What is left out of a checkpoint, and what travels beside it."""

import json
import pickle
import shutil
import threading

import pytest
from support import contents, pulled, push, push_bad, save, steps
from writers import Watcher, as_json, make, pickled, play, real, rebuilt

import ckptsync
from ckptsync.source import attachments
from ckptsync.source.attachments import snapshot

pytestmark = pytest.mark.filterwarnings("ignore")

MODEL, OPTIMIZER, STATE = "model.safetensors", "optimizer.safetensors", "trainer_state.json"


@pytest.mark.parametrize(
    ("globs", "expected"),
    [
        (["optim*", "tmp"], [MODEL, STATE]),
        (["checkpoint-5/optim*", "./checkpoint-5/tmp/"], [MODEL, STATE]),
        ([STATE, "tmp/*"], [MODEL, OPTIMIZER]),
        (["checkpoint-5"], None),
        (["checkpoint-5/*"], None),
    ],
)
def test_exclude(out, globs, expected):
    make(save(out, 5), "tmp/scratch.json")
    watcher = Watcher(out, exclude=globs)
    assert (watcher.files().get("checkpoint-5"), watcher.held(), watcher.notes()) == (expected, {}, "")


def test_what_is_excluded_is_neither_missed_nor_sent_in_the_weights_place(out):
    make(out, "model_100.pt", "meta_100.json", f"step_5/{MODEL}", "step_5/big/state.pt")
    play(out, [("step_5/meta.json", as_json(files={"all": [MODEL, "big/state.pt"]}))])
    assert Watcher(out, exclude=["big", "model_100.pt"]).files() == {"step_5": ["meta.json", MODEL]}


def test_a_checkpoint_with_a_folder_left_out_is_not_deleted_here(hub, out):
    before = contents(make(save(out, 1), "big/state.pt"))
    save(out, 2)
    assert "not deleted here" in push(out, "me/run", exclude="big", delete_local=True).notes[0]
    assert contents(out / "checkpoint-1") == before


@pytest.mark.parametrize(
    ("writer", "dropped"),
    [
        (real.trainer, 1),
        (real.accelerate, 1),
        (rebuilt.deepspeed, 2),
        (rebuilt.megatron_by_rank, 2),
        (rebuilt.verl, 4),
        (rebuilt.zero3, 0),
        (rebuilt.olmo_core, 0),
    ],
)
def test_weights_only_drops_only_what_holds_no_weights(out, writer, dropped):
    (everything,) = Watcher(play(out, writer().steps)).files().values()
    watcher = Watcher(out, weights_only=True)
    (kept,) = watcher.files().values()
    assert ["optim" in name and "model" not in name for name in {*everything} - {*kept}] == [True] * dropped
    assert ("ZeRO-3" in watcher.notes()) == (writer is rebuilt.zero3)


def test_the_token_that_trainer_saves_is_left_out_and_reported(hub, out):
    files = contents(play(out, real.trainer().steps) / "checkpoint-2")
    assert real.TOKEN.encode() in files.pop("training_args.bin")
    (out / "launch.sh").write_text(f"HF_TOKEN={real.TOKEN} python train.py")
    result = push(out, "me/run", attach="*.sh", check_python="false")
    assert [note.split()[0] for note in result.notes] == ["checkpoint-2/training_args.bin", "launch.sh"]
    assert pulled("me/run") == files
    assert ckptsync.receipt("me/run")["attached"] == {}


def test_small_weights_that_hold_a_token_are_refused_and_not_sent_as_a_husk(hub, out):
    play(out, [("step_5/model.pt", pickled(token=real.TOKEN)), ("step_5/config.json", b"{}")])
    assert "model.pt holds a Hub token" in str(push_bad(out, "me/run"))
    assert steps("me/run") == []


def test_attached_files_are_named_by_their_place(out, tmp_path):
    make(tmp_path, "out/train.log", "out/tb/a/events", "a/job.out", "b/job.out")
    assert attachments.find(out, ["./*.log", "tb", "../*/job.out", "missing"]).files == {
        "train.log": out / "train.log",
        "tb/a/events": out / "tb/a/events",
        "job.out": tmp_path / "a/job.out",
        "b/job.out": tmp_path / "b/job.out",
    }


def test_a_wide_attach_takes_no_file_from_a_numbered_checkpoint(out):
    shutil.copytree(save(out, 5), out / "final", ignore=shutil.ignore_patterns(STATE), copy_function=shutil.copy)
    make(out, "final/launch.json")
    expected = {"checkpoint-5": [MODEL, OPTIMIZER, STATE], "final": [MODEL, OPTIMIZER]}
    assert Watcher(out, attach="**/*.json").files() == expected


def test_a_snapshot_of_a_growing_log_is_a_prefix_of_it(out):
    log, done = out / "train.log", threading.Event()
    log.write_text("")

    def write():
        with log.open("ab", buffering=0) as file:
            for step in range(50_000):
                file.write(b'{"step": %d}\n' % step)
        done.set()

    threading.Thread(target=write).start()
    copies = []
    while not (copies and done.is_set()):
        snapshot(log, out / "copy")
        copies = [*copies[-20:], (out / "copy").read_bytes()]
    assert all(log.read_bytes().startswith(copy) for copy in copies)
    snapshot(log, out / "copy")
    assert json.loads((out / "copy").read_bytes().splitlines()[-1]) == {"step": 49_999}


PRIVATE = {
    ".env": b"A=1",
    ".ssh/id_rsa": b"key",
    ".aws/credentials": b"key",
    "deploy.pem": b"-----BEGIN OPENSSH " + b"PRIVATE KEY-----\nb3Blbg\n",
}


def test_of_a_project_folder_only_the_model_is_sent(hub, out):
    model = ["config.json", "model.safetensors", "tokenizer.json", "generation_config.json"]
    make(out, *model, "train.py", "notes.txt", "taxes/2026.pdf", "customers.json", "README.md", "db_config.json")
    play(out, [("customers.pkl", pickle.dumps(["a"])), ("run_config.yaml", b"wandb:\n  api_key: abc123\n")])
    notes = push(play(out, PRIVATE.items()), "me/run", check_python="false").notes
    assert pulled("me/run").keys() == set(model)
    assert ".env holds credentials, so it is left out" in notes and any("no part of the model" in n for n in notes)


def test_a_home_folder_with_a_bin_that_is_no_model_has_no_checkpoint(hub, out):
    play(make(out, "Documents/cv.pdf"), [*PRIVATE.items(), ("firmware.bin", bytes(range(256)))])
    with pytest.raises(ckptsync.NoCheckpoint):
        push(out, "me/run")


def test_keys_and_credentials_are_left_out_of_a_numbered_checkpoint_and_of_attached_files(hub, out):
    own = contents(folder := save(out, 1))
    play(folder, PRIVATE.items())
    notes = "\n".join(push(play(out, PRIVATE.items()), "me/run", attach=["*.pem", ".env", ".ssh"]).notes)
    assert (pulled("me/run"), ckptsync.receipt("me/run")["attached"]) == (own, {})
    assert all(f"checkpoint-1/{name} holds" in notes for name in PRIVATE)
