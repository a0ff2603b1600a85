"""Any bytes come back from a pack as they were, and no pack can make the reader do more than fail."""

import hashlib
import io
import struct
import tempfile
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file

from ckptsync.packing import codec, recipe, unpack
from ckptsync.packing.codec import BLOCK, MAGIC, BadPack, Block, BlockKind
from ckptsync.packing.layout import layouts
from ckptsync.packing.streams import Packer, Unpacker

FLOATS = [torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2]
DTYPES = [*FLOATS, torch.complex64, torch.int64, torch.uint8]
seeded = settings(derandomize=True, deadline=None, max_examples=60, database=None)


def packed(path, stretches, base=None):
    with Packer(base and str(base), 2) as packer, path.open("rb") as file:
        return b"".join(packer.pack(file, stretches))


def unpacked(pack, size, base=None, piece=70_001):
    with Unpacker(size, base and str(base), out := io.BytesIO(), 2) as unpacker:
        for at in range(0, len(pack), piece):
            unpacker.feed(pack[at : at + piece])
        assert unpacker.finish() == hashlib.sha256(out.getvalue()).hexdigest()
    return out.getvalue()


def layout_of(path):
    return layouts(path.parent, [path.name], [other.name for other in path.parent.iterdir()])[path.name]


def share(path, *bases):
    """Packs it, unpacks it with ckptsync and with the script, and returns the pack's share of its size."""
    chosen, original = recipe.choose(layout_of(path), [layout_of(base) for base in bases]), path.read_bytes()
    base = chosen.base and chosen.base.path
    pack = packed(path, chosen.stretches, base)
    assert unpacked(pack, len(original), base) == original
    unpack.unpack(io.BytesIO(pack), len(original), out := io.BytesIO(), io.BytesIO(base and base.read_bytes()))
    assert out.getvalue() == original
    return len(pack) / len(original)


def odd_values(dtype, shape, dice):
    """Random bits, which have NaNs of every payload, and among them both zeros and the extremes."""
    bits = dice.integers(0, 256, (int(np.prod(shape)), dtype.itemsize), np.uint8)
    for rest, top in ((0, 0), (0, 0x80), (0xFF, 0xFF), (0xFF, 0x7F)):
        bits[dice.random(len(bits)) < 0.1] = [rest] * (dtype.itemsize - 1) + [top]
    return torch.from_numpy(bits.ravel()).view(dtype).reshape(shape) if len(bits) else torch.empty(shape, dtype=dtype)


@seeded
@given(st.sampled_from([1, 2, 4, 8]), st.binary(min_size=16, max_size=200), st.sampled_from([1, 2]))
def test_every_bit_pattern_survives_against_every_other(width, bits, kind):
    length = len(bits) // 2 // width * width
    block, data, earlier = Block(kind, width, length), bits[:length], bits[-length:] if kind == 2 else b""
    record = bytearray(codec.encode(block, data, earlier))
    parsed, body = codec.next_record(record, 0)
    assert codec.decode(parsed, bytes(record[body]), earlier) == data


@seeded
@given(
    st.lists(
        st.tuples(st.sampled_from(DTYPES), st.lists(st.integers(0, 37), max_size=3), st.integers(0, 3)), max_size=5
    ),
    st.sampled_from([save_file, torch.save, lambda s, p: torch.save(s, p, _use_new_zipfile_serialization=False)]),
    st.integers(0, 99),
)
def test_files_of_any_types_and_shapes_come_back_the_same(described, save, seed):
    dice = np.random.default_rng(seed)
    before = {f"t{n}": odd_values(dtype, shape, dice) for n, (dtype, shape, _) in enumerate(described)}
    after = {}
    for (name, old), (dtype, shape, change) in zip(before.items(), described, strict=True):
        shapes = [shape, shape, [size + 1 for size in shape[:1]] + shape[1:], [*shape, 2]]
        after[name] = odd_values(dtype, shapes[change], dice) if change else old
    steady = {"steady": odd_values(torch.float16, [BLOCK // 2 + seed if seed < 9 else 200_001], dice)}
    with tempfile.TemporaryDirectory() as scratch:
        save(before | steady, base := Path(scratch, "base"))
        save({"a new one": torch.ones(seed)} | after | steady, path := Path(scratch, "later"))
        assert share(path) > 0.8
        assert share(path, base) < 0.75


def trained(dtype, steps, rows=400):
    dice = torch.Generator().manual_seed(0)
    weights = {name: torch.randn(400, 200, generator=dice) * 0.02 for name in "abcd"}
    return {
        name: (w + torch.randn(400, 200, generator=dice) * 1e-6 * steps).to(dtype)[:rows] for name, w in weights.items()
    }


@pytest.mark.parametrize("dtype", FLOATS)
def test_each_float_type_gains_alone_and_more_against_a_base(dtype, tmp_path):
    for name, steps in (("base", 0), ("later", 10)):
        save_file(trained(dtype, steps), tmp_path / name)
    assert share(tmp_path / "later", tmp_path / "base") < 0.85 * share(tmp_path / "later") < 0.85 * 0.92


def test_tensors_are_found_by_name_in_another_file_format_order_or_size(tmp_path):
    old, new = trained(torch.bfloat16, 0, rows=390), trained(torch.bfloat16, 10)
    save_file({"a": old["a"]}, first := tmp_path / "model-1-of-2.safetensors")
    save_file({name: old[name] for name in "bcd"}, second := tmp_path / "model-2-of-2.safetensors")
    torch.save({"d": new["d"], "tied": new["d"], "view": new["d"][5:9, 3:], "c": new["c"]}, path := tmp_path / "m.pt")
    assert share(path, first, second) < 0.2


def test_a_base_that_gains_nothing_is_not_used(tmp_path):
    for name in ("base", "later"):
        save_file({"w": torch.randn(50_000)}, tmp_path / name)
    assert recipe.choose(layout_of(tmp_path / "later"), [layout_of(tmp_path / "base")]).base is None


def test_what_holds_no_float_tensors_is_not_packed(tmp_path):
    torch.save({"rng": torch.zeros(50_000, dtype=torch.uint8)}, tmp_path / "rng.pth")
    (tmp_path / "text.json").write_text("[" + "1," * 50_000 + "1]")
    (tmp_path / "torn.safetensors").write_bytes(b"\xff" * 50_000)
    for name in ("taken", "taken.pack"):
        save_file({"w": torch.ones(50_000)}, tmp_path / name)
    names = [path.name for path in tmp_path.iterdir()]
    assert list(layouts(tmp_path, names, names)) == ["taken.pack"]


@seeded
@given(st.integers(0, 10**6), st.binary(max_size=9), st.integers(0, 9))
def test_a_damaged_pack_is_refused_or_gives_other_bytes_of_the_right_size(at, inserted, removed):
    data = np.arange(300, dtype="<u2").tobytes()
    pack = MAGIC + b"".join(codec.encode(Block(kind, max(kind, 1), 600), data, data * (kind == 2)) for kind in range(3))
    at %= len(pack)
    with tempfile.NamedTemporaryFile(buffering=0) as base:
        base.write(data)
        try:
            assert len(unpacked(pack[:at] + inserted + pack[at + removed :], 1800, base.name, piece=7)) == 1800
        except BadPack as error:
            assert str(error).startswith(("has ", "is ", "needs ", "holds ", "does "))


def record(kind, width, length, *frames, base_at=0):
    body = b"".join(struct.pack("<I", len(frame)) + frame for frame in frames)
    return struct.pack("<BBIQI", kind, width, length, base_at, len(body)) + body


def bomb(size, **options):
    return zstandard.ZstdCompressor(**options).compress(bytes(size))


@pytest.mark.parametrize(
    ("pack", "says"),
    [
        (lambda: record(0, 1, BLOCK, bomb(10**8)), "wrong size"),
        (lambda: record(0, 1, BLOCK, bomb(10**8, write_content_size=False)), "wrong size"),
        (lambda: record(0, 1, 10**8, bomb(10**8)), "unknown kind or size"),
        (lambda: record(0, 1, BLOCK, bomb(BLOCK)) * 10**4, "more bytes than its file"),
        (lambda: record(0, 1, 0) * 10**4, "unknown kind or size"),
        (lambda: struct.pack("<BBIQI", 0, 1, 9, 0, 2**32 - 1) + bytes(10**5), "larger than its block"),
        (lambda: record(2, 1, 2, bomb(1), bomb(1), base_at=2**64 - 1), "more of its base"),
        (lambda: b"", "does not end"),
    ],
)
def test_a_hostile_pack_is_refused_in_little_memory(pack, says):
    pack = MAGIC + pack()
    tracemalloc.start()
    try:
        with pytest.raises(BadPack, match=says):
            unpacked(pack, 4 * BLOCK, __file__)
        assert tracemalloc.get_traced_memory()[1] < 20_000_000
    finally:
        tracemalloc.stop()


def test_a_record_has_the_bytes_that_the_docs_describe():
    data, earlier = struct.pack("<3H", 5, 0x8000, 0x120), struct.pack("<3H", 6, 0x8000, 0x100)
    plain = zstandard.ZstdCompressor().compress
    body = record(2, 2, 6, plain(b"\x01\x00"), plain(b"\x40\x00"), plain(bytes(3)))[18:]
    assert codec.decode(Block(BlockKind.DIFFERENCES, 2, 6), body, earlier) == data
