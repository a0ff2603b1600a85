"""Truncated and mutated files get an answer or a refusal: never a crash, a hang or a huge allocation."""

import contextlib
import json
import pickle
import tracemalloc

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file

from ckptsync.checks.scan.worker import scan_here
from ckptsync.formats import Torn, inspect, values

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled", "ignore:invalid .*escape")

PROVABLE = ["a.safetensors", "zip.pt", "legacy.pt", "a.pkl", "a.npz", ".metadata", "a.index.json"]
quick = settings(max_examples=60, derandomize=True, database=None, deadline=None)


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    folder = tmp_path_factory.mktemp("samples")
    weights = {"w": torch.ones(3, 4), "b": torch.ones(2, dtype=torch.float8_e5m2)}
    state = {"model": weights, "view": weights["w"][:, :2], "loss": torch.tensor(1.0), "f": np.float32(2), "step": 3}
    save_file(weights, folder / "a.safetensors")
    torch.save(state, folder / "zip.pt")
    torch.save(state, folder / "legacy.pt", _use_new_zipfile_serialization=False)
    (folder / "a.pkl").write_bytes(pickle.dumps({"a": np.ones(3), "b": {1, 2}}))
    np.savez(folder / "a.npz", w=np.ones(3))
    dcp.save({"model": weights, "step": 3}, checkpoint_id=folder)
    (folder / "a.index.json").write_text(json.dumps({"weight_map": {"w": "a.safetensors"}}))
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("damaged")


def read_every_way(path):
    """The most memory that any reader took."""
    tracemalloc.start()
    try:
        with contextlib.suppress(Torn):
            inspect(path)
        values(path)
        result = scan_here(path.parent, [path.name], part=False)
        assert result.outcome != "skipped"
        assert result.model_dump_json()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", PROVABLE)
def test_every_truncation_is_torn(samples, folder, name):
    with (folder / name).open("wb", buffering=0) as file:
        for byte in samples[name]:
            with pytest.raises(Torn):
                inspect(folder / name)
            file.write(bytes([byte]))
    assert inspect(folder / name).proved


@pytest.mark.parametrize("name", [*PROVABLE, "__0_0.distcp"])
@quick
@given(data=st.data())
def test_mutations(samples, folder, name, data):
    content = bytearray(samples[name])
    patches = st.binary(min_size=1, max_size=4) | st.sampled_from([b"\xff" * 4, b"\xff" * 8, bytes(8)])
    for position, patch in data.draw(
        st.lists(st.tuples(st.integers(0, len(content)), patches), min_size=1, max_size=4)
    ):
        content[position : position + len(patch)] = patch
    (folder / name).write_bytes(content)
    assert read_every_way(folder / name) < 5e6


@pytest.mark.parametrize(
    "body",
    [
        pytest.param(b"Nr\xff\xff\xff\x7f", id="a memo slot in the billions"),
        pytest.param(b"\x8e\xff\xff\xff\xff\xff\x00\x00\x00", id="a terabyte of bytes"),
        pytest.param(b"})" + b"q\x00h\x00\x86" * 100 + b"Ns", id="a key that doubles a hundred times"),
        pytest.param(b"})" + b"\x85" * 10_000 + b"Ns", id="a deeply nested key"),
        pytest.param(b")" + b"q\x00h\x00\x86" * 100, id="a value that doubles a hundred times"),
        pytest.param(b"]q\x00h\x00a", id="a list that holds itself"),
    ],
)
def test_pickles_that_would_exhaust_the_standard_unpickler(samples, folder, body):
    header = samples["legacy.pt"][: samples["legacy.pt"].index(b"uu.") + 3]
    (folder / "odd.pt").write_bytes(header + b"\x80\x04" + body + b"." + pickle.dumps([]))
    assert read_every_way(folder / "odd.pt") < 20e6
