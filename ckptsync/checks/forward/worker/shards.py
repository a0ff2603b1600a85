"""Puts the tensors of DCP, FSDP and ZeRO checkpoints together, one at a time and only when asked."""

import io
import json
import math
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import torch

from . import inert
from .protocol import USE_LOADER, Skipped

Makers = dict[str, Callable[[], torch.Tensor]]
"""By name, a function that returns the whole tensor."""


def in_dcp(folder: Path, names: Sequence[str]) -> Makers:
    """There is one metadata file, or one for each rank if they saved without talking to one another."""
    pieces: dict[str, dict[tuple[int, ...], Any]] = defaultdict(dict)
    shapes = {}
    for path in _by_rank(folder, names, r"(?:__(\d+))?\.metadata"):
        with path.open("rb") as file:
            metadata = inert.unpickled(file).state
        for index, place in metadata["storage_data"].items():
            if index.state.get("offset") is not None:
                name = index.state["fqn"]
                pieces[name].setdefault(tuple(index.state["offset"]), place.state)
                shapes[name] = metadata["state_dict_metadata"][name].state["size"]

    def whole(name: str) -> torch.Tensor:
        tensor, filled = None, 0
        for offsets, place in pieces[name].items():
            if place["relative_path"] not in names:
                raise Skipped("some of its shards are on other machines; `ckptsync verify` runs it on all of them")
            piece = _dcp_piece(folder / place["relative_path"], place, name)
            if tensor is None:
                tensor = torch.empty(shapes[name], dtype=piece.dtype)
            tensor[tuple(slice(start, start + size) for start, size in zip(offsets, piece.shape, strict=True))] = piece
            filled += piece.numel()
        if tensor is None or filled < tensor.numel():
            raise Skipped(f"its shards do not cover all of {name}; {USE_LOADER}")
        return tensor

    return {name: partial(whole, name) for name in pieces}


def _dcp_piece(shard: Path, place: dict[str, Any], name: str) -> Any:
    with shard.open("rb") as file:
        file.seek(place["offset"])
        if (head := file.read(10))[4:] == b'\0\0\0\0{"':
            return _from_safetensors(file, head, name)
        data = (head + file.read(place["length"]))[: place["length"]]
    if place.get("transform_descriptors"):
        import zstandard

        data = zstandard.ZstdDecompressor().decompressobj().decompress(data)
    return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)


def _from_safetensors(file: BinaryIO, head: bytes, name: str) -> Any:
    """The library reads only a whole file, and this one starts inside the shard. So it is given one of that tensor."""
    import safetensors.torch

    entry = json.loads(head[8:] + file.read(int.from_bytes(head[:8], "little") - 2))[name]
    start, end = entry["data_offsets"]
    header = json.dumps({name: entry | {"data_offsets": [0, end - start]}}).encode()
    file.seek(start, io.SEEK_CUR)
    return safetensors.torch.load(len(header).to_bytes(8, "little") + header + file.read(end - start))[name]


def in_zero(folder: Path, names: Sequence[str]) -> Makers:
    if any(re.search(r"mp_rank_(?!00)\d+_model|expert|layer_", name) for name in names):
        raise Skipped(f"its model is split by tensor, pipeline or expert parallelism; {USE_LOADER}")
    models = [
        inert.torch_file(path)
        for path in _by_rank(folder, names, r"(?:zero_pp_rank_(\d+)_)?mp_rank_00_model_states\.pt")
    ]
    first = models[0]
    makers: Makers = {name: partial(torch.Tensor.detach, t) for name, t in first["module"].items() if t.numel()}
    # Before stage 3, rank 0 has the whole model.
    if not any(name.startswith("zero_pp_rank") and name.endswith("model_states.pt") for name in names):
        return makers
    states = map(inert.torch_file, _by_rank(folder, names, r"(?:bf16_)?zero_pp_rank_(\d+)_mp_rank_00_optim_states\.pt"))
    flat = [state["optimizer_state_dict"]["fp32_flat_groups"] for state in states]
    if len(flat) != first["dp_world_size"] or len(models) != len(flat):
        raise Skipped("some of its ranks' files are not here; `ckptsync verify` runs it on all of them")
    start = 0
    for name, shape in (item for group in first["param_shapes"] for item in group.items()):
        # Each rank has an equal share of each tensor, the last one padded.
        share = math.ceil(math.prod(shape) / len(flat))
        makers[name] = partial(_joined, [span for groups in flat for span in _spans(groups, start, share)], shape)
        start += share
    for name, shape in (first.get("frozen_param_shapes") or {}).items():
        makers[name] = partial(_joined, [model["frozen_param_fragments"][name].flatten() for model in models], shape)
    return makers | {alias: makers[name] for alias, name in first.get("shared_params", {}).items() if name in makers}


def in_rank_files(folder: Path, names: Sequence[str]) -> Makers:
    """FSDP's full state dict, or verl's file of DTensors for each rank."""
    ranks = [
        inert.torch_file(path)
        for path in _by_rank(folder, names, r"model_world_size_\d+_rank_(\d+)\.pt|pytorch_model_fsdp(?:_0)?\.bin")
    ]
    return {name: partial(_from_ranks, name, [rank[name] for rank in ranks]) for name in ranks[0]}


def _from_ranks(name: str, values: Sequence[Any]) -> torch.Tensor:
    """`values` are whole tensors, or each a `StoragePiece`."""
    if isinstance(values[0], torch.Tensor):
        return values[0]
    shape, pieces = values[0].whole_shape, [value.tensor for value in values]
    if pieces[0].shape == shape:
        return torch.Tensor.detach(pieces[0])
    if sum(piece.numel() for piece in pieces) != math.prod(shape) or pieces[0].shape[1:] != shape[1:]:
        raise Skipped(f"{name} is not split by rows among these files; {USE_LOADER}")
    return _joined([piece.flatten() for piece in pieces], shape)


def _by_rank(folder: Path, names: Sequence[str], pattern: str) -> list[Path]:
    matches = filter(None, (re.fullmatch(pattern, name) for name in names))
    return [folder / match[0] for match in sorted(matches, key=lambda match: int(match[1] or 0))]


def _spans(groups: Sequence[torch.Tensor], start: int, count: int) -> list[torch.Tensor]:
    """Views of `count` elements from `start` on, as if the groups were laid end to end."""
    spans = []
    for group in groups:
        spans.append(group[max(start, 0) : max(start + count, 0)])
        start -= group.numel()
    return spans


def _joined(pieces: Sequence[torch.Tensor], shape: Sequence[int]) -> torch.Tensor:
    return torch.cat(list(pieces)).detach()[: math.prod(shape)].view(tuple(shape))
