"""Every trainer, with no setting: a save that is stopped anywhere is not published, and a whole one is, once."""

import pytest
from support import contents, push, until
from writers import Watcher, play, real, rebuilt, stops

import ckptsync

pytestmark = pytest.mark.filterwarnings("ignore")

WRITERS = {writer.__name__: writer for writer in real.ALL + rebuilt.ALL}
# The others differ from one of these only in what the scanner sees.
ON_THE_HUB = "trainer peft accelerate diffusers dcp lightning torch_save torchtitan deepspeed megatron nemo olmo_core"
ON_THE_HUB = [*ON_THE_HUB.split(), "orbax", "verl", "nanogpt", "timm", "keras"]
NO_FORWARD_PASS = {"check_python": "false"}


def files_of(out, save):
    return save.files or set(contents(out / save.name) or [save.name])


def at_last_stop(out, save):
    """What is left of the save."""
    saving = stops(out, save.steps)
    for _ in range(sum(3 if isinstance(what, bytes) else 1 for _, what in save.steps)):
        next(saving)
    return saving


def assert_stored_once(dest, out, save):
    files = files_of(out, save) - (
        {"training_args.bin"} if any(real.TOKEN.encode() in data for data in contents(out).values()) else set()
    )
    stored = [(c.name, c.step, c.status, c.files) for c in ckptsync.list_checkpoints(dest)]
    assert stored == [(save.name, save.step, "intact", len(files))]


# A run's first save has only the model until then, and nothing yet shows which trainer writes it.
AS_A_HAND_WRITTEN_LOOP_LEAVES_IT = {
    ("trainer", "before checkpoint-2/training_args.bin"),
    ("peft", "before checkpoint-2/training_args.bin"),
    ("trainer_over_deepspeed", "before checkpoint-500/training_args.bin"),
    ("accelerate", "before checkpoints/checkpoint_3/optimizer.bin"),
    ("diffusers", "before checkpoint-500/unet/config.json"),
}


@pytest.mark.parametrize("writer", WRITERS)
def test_a_save_is_ready_only_once_it_is_complete(out, writer):
    save, watcher = WRITERS[writer](), Watcher(out)
    for stop in stops(out, save.steps):
        if (writer, stop) in AS_A_HAND_WRITTEN_LOOP_LEAVES_IT:
            assert Watcher(out, settle=None).held() == {save.name: "it must stay unchanged for 30 s"}
            continue
        assert watcher.steps() == {}, stop
        assert Watcher(out).steps() == {}, f"{stop}, for a scanner that has only just started"
    assert (watcher.steps(), watcher.held()) == ({save.name: save.step}, {})
    assert watcher.files() == {save.name: sorted(files_of(out, save))}


@pytest.mark.parametrize("writer", WRITERS)
def test_a_marker_or_a_format_earns_the_short_quiet_time(out, writer):
    save = WRITERS[writer]()
    seconds = 30 if writer in ("pipeline", "torchtitan_export") else 5
    held = Watcher(play(out, save.steps), settle=None).held()
    assert held == {save.name: f"it must stay unchanged for {seconds} s"}


@pytest.mark.parametrize("writer", ON_THE_HUB)
def test_push(hub, out, writer):
    save = WRITERS[writer]()
    saving = at_last_stop(out, save)
    with pytest.raises((ckptsync.BadCheckpoint, ckptsync.NoCheckpoint)):
        push(out, "me/run")
    assert ckptsync.list_checkpoints("me/run") == []
    assert list(saving) == []
    assert push(out, "me/run", **NO_FORWARD_PASS).sent == [save.name]
    assert_stored_once("me/run", out, save)
    assert push(out, "me/run", **NO_FORWARD_PASS).sent == []


def test_watch(watch, out):
    saves = {name: WRITERS[name]() for name in ON_THE_HUB}
    runs = "".join(f'[[run]]\nsource = "{out / name}"\ndest = "me/{name}"\n' for name in saves)
    (config := out.with_name("config.toml")).write_text(f'settle = 0\ncheck_python = "false"\n{runs}')
    saving = {name: at_last_stop(out / name, save) for name, save in saves.items()}
    daemon = watch("--config", config)
    # Orbax and timm write under a temporary name, so there is nothing yet to hold back.
    visible = {f"hf://me/{name}" for name in saves.keys() - {"orbax", "timm"}}
    until(lambda: {event["run"] for event in daemon.seen("held back")} == visible)
    assert daemon.seen("sending") == []
    assert [stop for rest in saving.values() for stop in rest] == []
    until(lambda: len(daemon.seen("published")) == len(saves), 120)
    assert daemon.stop() == 0
    assert len(daemon.seen("sending")) == len(saves)
    for name, save in saves.items():
        assert_stored_once(f"me/{name}", out / name, save)
