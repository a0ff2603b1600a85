"""What each reader says of whole files and of the damage that trainers leave."""

import argparse
import json
import math
import os
import pickle
import struct
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file

from ckptsync.formats import Contents, Torn, inspect, read_json, values

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

WHOLE = Contents(proved=True)
UNPROVED = Contents(proved=False)
# The first bytes of files of 802,048 bytes that h5py wrote, with libver "earliest" and "latest".
HDF5_V0 = "894844460d0a1a0a000000000008080004001000000000000000000000000000ffffffffffffffff003d0c0000000000"
HDF5_V3 = "894844460d0a1a0a030808000000000000000000ffffffffffffffff003d0c0000000000"


class Größe:
    pass


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def write(path, data):
    path.write_bytes(data if isinstance(data, bytes) else json.dumps(data).encode())
    return path


def cut(path, count):
    os.truncate(path, path.stat().st_size - count)
    return path


def test_safetensors_must_be_exactly_as_long_as_its_header_says(tmp_path):
    path = tmp_path / "model.safetensors"
    save_file({"a": torch.ones(100), "empty": torch.ones(0), "b": torch.ones(3, dtype=torch.bfloat16)}, path)
    assert inspect(path) == WHOLE
    with pytest.raises(Torn, match=r"^has 2 bytes after its last tensor$"):
        inspect(write(path, path.read_bytes() + b"xx"))
    with pytest.raises(Torn, match=r"^ends 120 bytes before the end of its last tensor$"):
        inspect(cut(path, 122))


def test_a_safetensors_entry_must_fit_its_shape(tmp_path):
    header = json.dumps({"w": {"dtype": "F32", "shape": [3], "data_offsets": [0, 8]}}).encode()
    with pytest.raises(Torn, match="entry for tensor w"):
        inspect(write(tmp_path / "model.safetensors", struct.pack("<Q", len(header)) + header + bytes(8)))


@pytest.mark.parametrize("name", ["a.pt", "a.bin", "a.ckpt", "a.pth.tar", "a.pkl", "snapshot"])
@pytest.mark.parametrize("zipped", [True, False])
def test_a_torch_file_is_known_by_its_content(tmp_path, name, zipped):
    state = {"module": torch.nn.Linear(2, 2), "args": argparse.Namespace(out=Path("x")), "seen": {(1, 2): {3}}}
    torch.save(state, tmp_path / name, _use_new_zipfile_serialization=zipped)
    assert inspect(tmp_path / name) == WHOLE
    with pytest.raises(Torn):
        inspect(cut(tmp_path / name, 1))


def test_a_save_that_an_exception_ended_leaves_a_valid_zip_that_is_torn(tmp_path):
    path = tmp_path / "ckpt.pt"
    with pytest.raises(Exception, match="pickle"):
        torch.save({"f": lambda: 0}, path)
    assert zipfile.is_zipfile(path)
    with pytest.raises(Torn, match="lacks its pickle"):
        inspect(path)

    torch.save([torch.ones(2), torch.ones(2)], tmp_path / "whole.pt")
    with zipfile.ZipFile(tmp_path / "whole.pt") as whole, zipfile.ZipFile(path, "w") as partial:
        for name in ("whole/data.pkl", "whole/data/0", "whole/version"):
            partial.writestr(name, whole.read(name))
    with pytest.raises(Torn, match="lacks storage 1"):
        inspect(path)


def test_a_zip_of_over_four_gigabytes(tmp_path):
    path = tmp_path / "big.pt"
    # Neither the memory nor the disk is touched: the file is sparse.
    with torch.serialization.skip_data():
        torch.save({"a": torch.empty(2**32 + 64, dtype=torch.uint8), "b": torch.empty(4), "step": 7}, path)
    assert inspect(path) == WHOLE
    assert values(path) == {"step": 7}


def test_a_file_s_code_is_not_run(tmp_path):
    torch.save({"step": 1, "hook": Touch(tmp_path / "ran")}, tmp_path / "a.pt")
    write(tmp_path / "a.pkl", pickle.dumps(Touch(tmp_path / "ran")))
    assert inspect(tmp_path / "a.pt") == inspect(tmp_path / "a.pkl") == WHOLE
    assert values(tmp_path / "a.pt") == {"step": 1}
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_plain_pickles(tmp_path, protocol):
    loop = [np.arange(3), {1.5: frozenset("ab")}, bytearray(b"x"), 2**80, Path("x")]
    loop.append(loop)
    data = pickle.dumps(loop, protocol)
    assert inspect(write(tmp_path / "a.pkl", data)) == WHOLE
    assert inspect(write(tmp_path / "two.pkl", data + data)) == UNPROVED
    with pytest.raises(Torn, match="middle of a pickle"):
        inspect(cut(tmp_path / "a.pkl", 1))


def test_other_zips(tmp_path):
    np.savez_compressed(tmp_path / "a.npz", w=np.ones(100))
    inner = (tmp_path / "a.npz").read_bytes()
    with zipfile.ZipFile(tmp_path / "a.keras", "w") as archive:
        archive.writestr("weights.npz", inner)
        archive.comment = b"a comment"
    assert inspect(tmp_path / "a.npz") == inspect(tmp_path / "a.keras") == WHOLE
    outer = (tmp_path / "a.keras").read_bytes()
    with pytest.raises(Torn, match="before its zip directory"):
        inspect(write(tmp_path / "a.keras", outer[: outer.index(inner) + len(inner)]))


@pytest.mark.parametrize("superblock", [HDF5_V0, HDF5_V3])
def test_hdf5_ends_where_its_superblock_says(tmp_path, superblock):
    path = write(tmp_path / "a.weights.h5", bytes.fromhex(superblock).ljust(802_049, b"\0"))
    assert inspect(path) == UNPROVED
    assert inspect(cut(path, 1)) == WHOLE
    with pytest.raises(Torn, match="ends 1 byte before"):
        inspect(cut(path, 1))


def test_hdf5_that_its_writer_has_not_closed(tmp_path):
    old, new = (bytearray.fromhex(superblock).ljust(802_048, b"\0") for superblock in (HDF5_V0, HDF5_V3))
    old[20] = new[11] = 1
    assert inspect(write(tmp_path / "old.h5", bytes(old))) == UNPROVED
    with pytest.raises(Torn, match="still open"):
        inspect(write(tmp_path / "new.h5", bytes(new)))


@pytest.mark.parametrize(("options", "name"), [({}, ".metadata"), ({"use_collectives": False}, "__0.metadata")])
def test_dcp_metadata_needs_each_shard_at_its_size(tmp_path, options, name):
    writer = dcp.FileSystemWriter(tmp_path, thread_count=2)
    dcp.save(
        {"a": torch.ones(9), "c": torch.ones(9), "b": torch.ones(500), "step": 3}, storage_writer=writer, **options
    )
    shards = {path.name: path.stat().st_size for path in tmp_path.glob("*.distcp")}
    assert len(shards) == 2
    assert inspect(tmp_path / name) == Contents(proved=True, needs=shards)
    assert inspect(tmp_path / "__0_0.distcp") == UNPROVED
    for name in shards:
        with pytest.raises(Torn):
            inspect(cut(tmp_path / name, 100))


@pytest.mark.parametrize(
    ("name", "document", "expected"),
    [
        ("model.safetensors.index.json", {"weight_map": {"a": "1", "b": "2", "c": "1"}}, (True, ["1", "2"])),
        ("meta.json", {"step": 877, "files": {"model": ["m", "n"], "optim": ["./o"]}}, (True, ["m", "n", "o"])),
        ("config.json", {"files": {"train": ["corpus.txt"]}}, (True, [])),
        ("meta.json", {"files": {"data": ["/data/corpus.txt", "../x"], "model": ["m"]}}, (False, ["m"])),
    ],
)
def test_json_that_names_other_files(tmp_path, name, document, expected):
    assert inspect(write(tmp_path / name, document)) == Contents(expected[0], dict.fromkeys(expected[1]))


def test_json_as_trainers_write_it(tmp_path):
    path = write(tmp_path / "trainer_state.json", b'\xef\xbb\xbf{"loss": NaN, "best": -Infinity}')
    assert inspect(path) == WHOLE
    assert math.isnan(read_json(path)["loss"])
    with pytest.raises(Torn, match="not complete JSON"):
        read_json(cut(path, 1))


@pytest.mark.parametrize("name", ["a.safetensors", "a.pt", "a.bin", "a.pth.tar", "a.h5", "a.keras", ".metadata"])
@pytest.mark.parametrize("data", [b"", b"PK"])
def test_a_tensor_file_that_has_barely_begun_is_torn(tmp_path, name, data):
    with pytest.raises(Torn):
        inspect(write(tmp_path / name, data))


@pytest.mark.parametrize("name", ["a.safetensors", "a.pt"])
def test_a_file_that_is_only_allocated_is_torn(tmp_path, name):
    with pytest.raises(Torn):
        inspect(write(tmp_path / name, bytes(4096)))


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("done", b""),
        ("__3_0.distcp", b""),
        ("tokens.bin", bytes(4096)),
        ("tokenizer.model", b"\x80\x02 by chance"),
        ("log.json", b'{"step": 1}\r\n{"step": 2}\r\n{"st'),
        ("deep.json", b"[" * 100_000 + b"]" * 100_000),
        ("joblib.pkl", b"\x80\x04}\x94\x03\xff\xff\xff raw array."),
        ("class.pkl", pickle.dumps(Größe(), 3)),
        (".metadata", pickle.dumps({"not": "DCP"})),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_understood_is_not_called_torn(tmp_path, name, data):
    assert inspect(write(tmp_path / name, data)) == UNPROVED


def test_a_healthy_file_past_the_limit_is_unproved(tmp_path):
    text = "x" * (65 << 20)
    assert inspect(write(tmp_path / "a.pkl", pickle.dumps(text))) == UNPROVED
    assert inspect(write(tmp_path / "a.json", f'"{text}"'.encode())) == UNPROVED
    assert read_json(tmp_path / "a.json") is None


def test_what_cannot_be_read(tmp_path):
    with pytest.raises(FileNotFoundError):
        inspect(tmp_path / "gone.pt")
    os.mkfifo(tmp_path / "pipe")
    assert inspect(tmp_path / "pipe") == UNPROVED
    assert values(tmp_path / "gone.pt") == values(write(tmp_path / "cut.json", b'{"step": 1')) == {}


@pytest.mark.parametrize("zipped", [True, False])
def test_values_of_a_torch_file(tmp_path, zipped):
    state = {
        "model": torch.nn.Linear(2, 2).state_dict(),
        "iter_num": 2000,
        "best_val_loss": torch.tensor([9.0, 1.5])[1],
        "half": torch.tensor(-0.25, dtype=torch.bfloat16),
        "metric": np.float64(71.5),
        "args": argparse.Namespace(arch="resnet", amp=True),
    }
    torch.save(state, tmp_path / "ckpt.pt", _use_new_zipfile_serialization=zipped)
    assert values(tmp_path / "ckpt.pt") == {
        "iter_num": 2000,
        "best_val_loss": 1.5,
        "half": -0.25,
        "metric": 71.5,
        "args.arch": "resnet",
        "args.amp": True,
    }


def test_values_of_json_are_bounded_and_keep_the_shallowest(tmp_path):
    state = {"guard": {"last": {"loss": 0.5}}, "log": [{"loss": 1.0}] * 50_000, "step": 7}
    found = values(write(tmp_path / "state.json", state))
    assert len(found) == 10_000
    assert (found["step"], found["guard.last.loss"], found["log.0.loss"]) == (7, 0.5, 1.0)


def test_the_package_needs_only_the_standard_library():
    code = "import sys, ckptsync.formats; print({'numpy', 'torch', 'safetensors'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
