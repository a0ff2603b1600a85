"""Weights that NumPy, h5py and tensorstore wrote, torch files inside zips, and files that lack their weights."""

import io
import json
import zipfile

import h5py
import numpy as np
import pytest
import tensorstore
import torch
from safetensors.numpy import save_file

from ckptsync.checks.scan.worker import scan_here


def scanned(folder, **options):
    names = [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
    return scan_here(folder, names, part=False, **options)


def npy(folder, array):
    np.save(folder / "weights.npy", np.asfortranarray(array))


def npz(folder, array):
    np.savez(folder / "model.npz", step=3, kernel=array)


def hdf5(folder, array):
    with h5py.File(folder / "model.weights.h5", "w") as file:
        file.create_dataset("layers/dense/vars/0", data=array, compression="gzip")


def keras(folder, array):
    with h5py.File(inner := io.BytesIO(), "w") as file:
        file["layers/dense/vars/0"] = array
    with zipfile.ZipFile(folder / "model.keras", "w") as archive:
        archive.writestr("config.json", "{}")
        archive.writestr("model.weights.h5", inner.getvalue())


def zipped_torch(folder, array):
    torch.save({"actor.weight": torch.from_numpy(array)}, inner := io.BytesIO())
    with zipfile.ZipFile(folder / "model.zip", "w") as archive:
        archive.writestr("data", "{}")
        archive.writestr("policy.pth", inner.getvalue())


def orbax(folder, array):
    store = {"driver": "ocdbt", "base": f"file://{folder}/default/", "path": "params.dense.kernel"}
    options = {"create": True, "dtype": array.dtype, "shape": array.shape}
    tensorstore.open({"driver": "zarr", "kvstore": store}, **options).result().write(array).result()


@pytest.mark.parametrize("write", [npy, npz, hdf5, keras, zipped_torch, orbax])
def test_a_nan_is_found_in_each_format(tmp_path, write):
    array = np.random.default_rng(0).standard_normal((8, 16), np.float32)
    for name in ("sound", "ruined"):
        (tmp_path / name).mkdir()
        write(tmp_path / name, array)
        array[7, 15] = np.nan
    sound, ruined = scanned(tmp_path / "sound"), scanned(tmp_path / "ruined")
    assert (sound.outcome, sound.weights, sound.extent) == ("passed", 1, "all")
    assert ruined.outcome == "failed" and "holds NaN" in ruined.reason


@pytest.mark.parametrize(("write", "library"), [(keras, "h5py"), (orbax, "tensorstore")])
def test_without_its_library_a_format_is_not_scanned(tmp_path, write, library):
    write(tmp_path, np.ones((2, 2), np.float32))
    scan = scanned(tmp_path, python="false")
    assert scan.extent == "none" and library in scan.reason


def msgpack(folder, array):
    (folder / "flax_model.msgpack").write_bytes(array.tobytes())


@pytest.mark.parametrize("name", ["iou.npy", "model_predictions.npy", "class_weights.npy"])
@pytest.mark.parametrize(("write", "outcome"), [(npz, "passed"), (zipped_torch, "passed"), (msgpack, "unread")])
def test_nan_in_an_array_beside_the_weights_rejects_nothing(tmp_path, name, write, outcome):
    write(tmp_path, np.ones((2, 2)))
    np.save(tmp_path / name, np.full(4, np.nan))
    assert scanned(tmp_path).outcome == outcome


def test_an_npz_is_never_unpickled(tmp_path):
    np.savez(tmp_path / "model.npz", params=np.array({"kernel": np.full(4, np.nan)}))
    assert scanned(tmp_path).extent == "none"


@pytest.mark.parametrize("tensors", [{}, {"a.weight": np.empty(0, np.float32)}], ids=["none", "empty"])
@pytest.mark.parametrize("name", ["model.safetensors", "mylora.safetensors"])
def test_a_file_without_weights_fails(tmp_path, name, tensors):
    save_file(tensors, tmp_path / name)
    assert (scan := scanned(tmp_path)).outcome == "failed" and name in scan.reason


def test_an_index_must_name_only_tensors_that_its_shards_have(tmp_path):
    save_file({"a.weight": np.ones((2, 2))}, tmp_path / (shard := "model-00001-of-00001.safetensors"))
    (index := tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a.weight": shard}}))
    assert scanned(tmp_path).outcome == "passed"
    index.write_text(json.dumps({"weight_map": {"a.weight": shard, "b.weight": shard}}))
    assert scanned(tmp_path).reason == f"{index.name} names tensor b.weight, which {shard} lacks"
