"""Each form in which torch's own writer can save a distributed checkpoint."""

import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from support import contents, listed, pulled, push, push_bad
from torch.distributed.checkpoint._extension import ZStandard
from torch.distributed.checkpoint.filesystem import SerializationFormat

from .test_forward import UP, llama

pytestmark = pytest.mark.filterwarnings("ignore")

FORMS = {
    "safetensors": ({"serialization_format": SerializationFormat.SAFETENSORS}, {}),
    "two files": ({"serialization_format": SerializationFormat.SAFETENSORS, "thread_count": 2}, {}),
    "compressed": ({"_extensions": [ZStandard()]}, {}),
    "by rank": ({}, {"use_collectives": False}),
}


@pytest.fixture(params=FORMS)
def write(request, out, tmp_path):
    writer, options = FORMS[request.param]
    model = llama(tmp_path / "model")
    model.config.save_pretrained(out)

    def write(step, nan=False):
        state = {name: tensor + step / 1e4 for name, tensor in model.state_dict().items()}
        state[UP][0, 0] = torch.nan if nan else 0
        folder = out / f"step-{step}"
        dcp.save({"model": state, "step": step}, storage_writer=dcp.FileSystemWriter(folder, **writer), **options)
        return folder

    return write


@pytest.mark.parametrize("pack", [False, True])
def test_it_is_stored_scanned_and_run(hub, out, write, warm_forward, pack):
    folder = write(1)
    push(out, "me/run", pack=pack)
    assert (listed("me/run"), pulled("me/run")) == ([(1, "verified")], contents(folder))


def test_a_nan_is_found(hub, out, write):
    write(1, nan=True)
    assert f"tensor model.{UP}" in str(push_bad(out, "me/run", device="none"))
    assert listed("me/run") == [(1, "rejected")]


def test_a_torn_shard_is_held_back(hub, out, write):
    shard = write(1) / "__0_0.distcp"
    shard.write_bytes(shard.read_bytes()[:-100])
    (marker,) = shard.parent.glob("*.metadata")
    marker.touch()
    assert "__0_0.distcp" in str(push_bad(out, "me/run", device="none")) and listed("me/run") == []


def test_a_save_by_rank_waits_for_a_rank_that_has_written_nothing(hub, out):
    state = {"weight": torch.randn(8, 8)}
    dcp.save(state, checkpoint_id=(folder := out / "step-1"), use_collectives=False)
    metadata = pickle.loads((folder / "__0.metadata").read_bytes())
    # As rank 0 of two sees it.
    metadata.state_dict_metadata["weight"].size = torch.Size([16, 8])
    (folder / "__0.metadata").write_bytes(pickle.dumps(metadata))
    assert "__1.metadata" in str(push_bad(out, "me/run")) and listed("me/run") == []
