import pytest
from support import ROOT

from ckptsync import UsageError, config
from ckptsync.model.destination import Destination


def load(tmp_path, data, **flags):
    (file := tmp_path / "c.toml").write_bytes(data if isinstance(data, bytes) else data.encode())
    return config.load(file, flags)


def test_runs_share_the_top_and_flags_override_both(tmp_path, monkeypatch):
    monkeypatch.setenv("RUN", "e1")
    monkeypatch.setenv("HOME", "/home/ada")
    text = """keep = 3
        spool_max = "20GB"
        settle = "1m30s"
        [[run]]
        source = "~/out"
        dest = "me/$RUN"
        [[run]]
        source = "out/${RUN}$$"
        dest = "me/other"
        keep = 5
        keep_every = 10"""
    first, second = load(tmp_path, b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode(), keep_every="20").runs
    assert (str(first.source), str(first.dest), first.keep, first.spool_max) == ("/home/ada/out", "hf://me/e1", 3, 20e9)
    assert (second.source, second.keep, second.keep_every, second.settle) == (tmp_path / "out/e1$", 5, 20, 90)


def test_every_mistake_is_reported_at_once_with_its_key(tmp_path):
    text = """kepp = 2
        webhook = "s3cret"
        [[run]]
        dest = "nope"
        keep = 0
        [[run]]
        source = "$UNSET_"
        settle = "soon"
        grace = 1"""
    with pytest.raises(UsageError) as caught:
        load(tmp_path, text)
    lines = [line.partition("c.toml: ")[2] for line in str(caught.value).splitlines()]
    assert sorted(line.rpartition(": ")[0] for line in lines) == sorted(
        [
            "kepp",
            "webhook",
            "run 1: dest",
            "run 1: keep",
            "run 2: source",
            "run 2: settle",
            "run 2: dest",
            "run 2: grace",
        ]
    )
    assert "the nearest is keep." in str(caught.value) and "s3cret" not in str(caught.value)


@pytest.mark.parametrize(
    "text",
    [
        "dest = ",
        b"\xff\xfe",
        "run = 3",
        "x" * 1_000_001,
        "a = " + "[" * 5000,
        'dest = "a/b"\nhf_token = "x"',
        'dest = "a/b"\nkeep = true',
        'dest = "a/b"\nkeep = -1',
        'dest = "a/b"\nkeep = 1.5',
        'dest = "a/b"\nguard = nan',
        'dest = "a/b"\nguard = 0.9',
        'dest = "a/b"\nexclude = [[]]',
        'dest = "a/b"\nnode = "2/2"',
        'dest = "a/b"\nloader = "missing.py:f"',
        'dest = "a/b"\nloader = "load.py"',
        'dest = "a/b"\nloader = "c.toml:f"',
        'dest = "a/b"\ndevice = "gpu"',
        'dest = "a/b"\ndevice = "cuda:"',
        '[[run]]\ndest = "a/b"\n[[run]]\ndest = "hf://a/b/"',
    ],
    ids=lambda text: str(text)[-20:],
)
def test_a_bad_file_gets_one_sentence_with_a_remedy(tmp_path, text):
    with pytest.raises(UsageError, match=r"\A[^\n]*c\.toml[^\n]*; [^\n]*\.\Z"):
        load(tmp_path, text)


@pytest.mark.parametrize("key", ["check_timeout", "check_memory"])
def test_a_check_cannot_be_given_nothing(tmp_path, key):
    with pytest.raises(UsageError, match=key):
        load(tmp_path, f'dest = "a/b"\n{key} = 0')


@pytest.mark.parametrize(
    ("text", "parsed"),
    [
        ("me/run", "hf://me/run"),
        ("hf://me/run/a/b/", "hf://me/run/a/b"),
        ("hf://models/me/run", "hf://me/run"),
        ("hf://buckets/me/store/e 1", "hf://buckets/me/store/e 1"),
        ("https://huggingface.co/me/run?x=1#top", "hf://me/run"),
        ("https://huggingface.co/me/run/tree/main/e%201", "hf://me/run/e 1"),
        ("huggingface.co/buckets/me/store/tree/runs/e1", "hf://buckets/me/store/runs/e1"),
    ],
)
def test_destinations(text, parsed):
    assert str(Destination.parse(text)) == parsed


@pytest.mark.parametrize(
    "text",
    ["", "run", "a/b/../c", "s3://a/b", "hf://datasets/a/b", "https://hf.co/a/b/tree/dev", "a/b@v"],
)
def test_what_is_not_a_destination(text):
    with pytest.raises(UsageError):
        Destination.parse(text)


def test_a_prefix_names_a_branch_that_git_accepts():
    assert Destination.parse("hf://a/b/runs/e 1:x..lock").branch == "verified-runs-e-1-x--lock"


def test_the_example_config_names_every_setting_and_each_line_works(tmp_path, monkeypatch):
    monkeypatch.setenv("SLACK_WEBHOOK", "https://example.com/hook")
    monkeypatch.setenv("SLURM_NODEID", "0")
    monkeypatch.setenv("SLURM_NNODES", "2")
    (tmp_path / "loader.py").touch()
    (tmp_path / "probe.txt").write_text("A few words.")
    text = (ROOT / "config.example.toml").read_text()
    assert load(tmp_path, "\n".join(text.splitlines()[:10])).runs[0].keep == 2
    everything = "\n".join(line.removeprefix("#") if line[1:2] != " " else line for line in text.splitlines())
    loaded = load(tmp_path, everything)
    assert loaded.runs[0].model_fields_set == config.Settings.model_fields.keys()
    assert loaded.service.model_fields_set == config.Service.model_fields.keys()
