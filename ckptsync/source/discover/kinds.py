"""What a file holds: weights, training state or neither. Its content decides, and its name only where that cannot."""

import functools
import math
import re
from collections.abc import Collection, Mapping, Sequence
from enum import IntEnum, auto
from pathlib import Path
from typing import NamedTuple

from ckptsync.formats import contents, dcp, hdf5, zips
from ckptsync.formats.file import File, Tensor, Torn, Unsupported
from ckptsync.formats.roles import TensorRole, is_a_layers, is_moment, role_of, second_guess
from ckptsync.model import naming
from ckptsync.model.manifest import FileRole
from ckptsync.model.record import fingerprint
from ckptsync.model.summary import plain_name
from ckptsync.source.discover import names


class Kind(IntEnum):
    """The later, the more it is like a model."""

    OTHER = auto()
    DATA = auto()
    STATE = auto()
    """Of schedulers, random generators and counters."""
    OPTIMIZER = auto()
    PRESUMED = auto()
    """It may be the weights, if nothing beside it is likelier: an average, or a file that cannot be read here."""
    WEIGHTS = auto()


class Content(NamedTuple):
    """What a look at a file's headers has shown."""

    kind: Kind
    has_optimizer: bool = False
    tensor_names: str | None = None
    """A hash of the weights' names."""
    model: str | None = None
    """A hash of their names and shapes."""
    is_like_data: bool = False
    """It is one tensor, with no name or a name like `latent`."""
    role: FileRole | None = None
    """What is stored of all this. Discovery may guess, but a file that might hold weights is at least `unknown`."""


NOTHING = Content(Kind.OTHER)
Known = Mapping[str, Mapping[int, Content]]
"""By a path's pattern and the file's size."""

_ENOUGH = 16
"""So many files of one pattern and one kind speak for the rest, so that a folder of data is not read file by file."""
_LARGE = 1 << 20
_IN_A_PICKLE = re.compile(rb"torch\._utils|flax|haiku|[./](weight|kernel)\b|\x06(params|kernel)|state_dict")
_DATA_TENSOR = re.compile(r"|\w*(latent|spec|mel|feature|embed|logit|image|audio|input|target)\w*")
_STATE_PICKLE = re.compile(r"state|opt|sched|rng|random|scaler|normali|buffer|vocab|args|meta|stats|encoder|ema")
"""Any other pickle without tensors may be anything, such as a table of customers."""
_SHARD = re.compile(r".*\.distcp|.*zero_pp_rank_.*|pytorch_model_fsdp.*|model_world_size_.*")
_ROLES: dict[Kind, FileRole] = {
    Kind.STATE: "state",
    Kind.OPTIMIZER: "optimizer",
    Kind.PRESUMED: "unknown",
    Kind.WEIGHTS: "weights",
}
_OPTIMIZER_FOLDER = re.compile(r"(optim|optimizer|opt_state)s?([-_]?\d+)?")


class Kinds:
    """Looks into the files of one scan. A run's saves repeat their names and sizes, so few are ever opened."""

    def __init__(self, earlier: Known) -> None:
        self._earlier = earlier
        self.known: dict[str, dict[int, Content]] = {}
        """For the next scan."""

    def of(self, path: str) -> Content:
        folder, _, name = path.rpartition("/")
        parent = folder.rpartition("/")[2]
        hint = f"{parent}/{name}" if _OPTIMIZER_FOLDER.fullmatch(parent) else name
        if certain := _without_opening(hint):
            return _with_role(certain, name)
        pattern = f"{names.pattern(folder)}/{naming.parse(name).pattern}"
        if pattern not in self.known:
            self.known[pattern] = dict(self._earlier.get(pattern, {}))
        by_size = self.known[pattern]
        try:
            size = Path(path).stat().st_size
            if size not in by_size:
                if (
                    len(by_size) >= _ENOUGH
                    and len(kinds := {c._replace(tensor_names=None, model=None) for c in by_size.values()}) == 1
                ):
                    return kinds.pop()
                with File(Path(path)) as file:
                    by_size[size] = _with_role(_read(file, hint), name)
        except Torn:
            return _with_role(_by_name(hint, Kind.STATE if names.is_small_state(name) else Kind.PRESUMED), name)
        except OSError:
            return _with_role(_by_name(hint, Kind.PRESUMED if names.is_weights(name) else Kind.OTHER), name)
        return by_size[size]


@functools.lru_cache(maxsize=4096)
def _without_opening(hint: str) -> Content | None:
    name = hint.rpartition("/")[2]
    if names.is_piece_of_a_format(name):
        return _by_name(hint, Kind.WEIGHTS)
    if dcp.METADATA.fullmatch(name):
        return Content(Kind.STATE, role="shard")
    if names.is_small_state(name) and name.endswith(".json") and not name.endswith("_config.json"):
        return Content(Kind.OTHER, role="state")
    if names.is_document(name) or names.is_temporary(name):
        return NOTHING
    if name.startswith("ckptsync-reference"):
        return Content(Kind.STATE)
    return Content(Kind.DATA) if names.is_data(name) else None


def _with_role(content: Content, name: str) -> Content:
    is_a_shard = content.kind >= Kind.PRESUMED and _SHARD.fullmatch(name)
    return content._replace(role=content.role or ("shard" if is_a_shard else _ROLES.get(content.kind)))


def _by_name(hint: str, kind: Kind) -> Content:
    if kind >= Kind.STATE and names.is_only_optimizer(hint):
        return Content(Kind.OPTIMIZER, has_optimizer=True)
    return Content(kind, has_optimizer=kind >= Kind.STATE and names.is_optimizer(hint))


def _read(file: File, hint: str) -> Content:
    """Raises `Torn` for a file of tensors that is not complete."""
    name, head = file.path.name, file.head(1 << 16)
    if contents.is_text(head) and not names.is_small_state(name):
        return _by_name(hint, Kind.PRESUMED if names.is_weights(name) and names.says_model(name) else Kind.OTHER)
    try:
        return _of_tensors(contents.tensors(file), hint, file.size)
    except Unsupported:
        if names.is_small_state(name):
            return Content(Kind.STATE, role="unknown" if file.size > _LARGE else None)
        return _by_name(hint, _of_another_format(file, head))


def _of_tensors(tensors: Sequence[Tensor], hint: str, size: int) -> Content:
    roles = [role_of(hint, tensor.name, tensor.shape) for tensor in tensors]
    has_optimizer = TensorRole.OPTIMIZER in roles
    # `optimizer.pt` may hold the model too.
    if any(is_moment(tensor.name) for tensor in tensors):
        roles = [
            second_guess(r, t.name) if r is TensorRole.OPTIMIZER else r for r, t in zip(roles, tensors, strict=True)
        ]
    for role in (TensorRole.WEIGHT, TensorRole.AVERAGE):
        weights = [t for t, its_role in zip(tensors, roles, strict=True) if its_role is role and _may_be_learned(t)]
        if weights:
            shapes = sorted((plain_name(tensor.name), tensor.shape) for tensor in weights)
            is_sure = (role is TensorRole.WEIGHT or has_optimizer) and any(tensor.name for tensor in weights)
            hashes = fingerprint([name for name, _ in shapes]), fingerprint(shapes)
            return Content(
                Kind.WEIGHTS if is_sure else Kind.PRESUMED,
                has_optimizer,
                *hashes,
                len(tensors) == 1 and bool(_DATA_TENSOR.fullmatch(weights[0].name)),
            )
    return _without_weights(tensors, hint, size, has_optimizer=has_optimizer)


def _without_weights(tensors: Sequence[Tensor], hint: str, size: int, *, has_optimizer: bool) -> Content:
    name = hint.rpartition("/")[2]
    # Training state has no matrices that look learned, so the file's name may have misled.
    matrices = [tensor.name for tensor in tensors if len(tensor.shape) > 1 and "float" in tensor.dtype]
    is_doubtful = any(map(is_a_layers, matrices)) if has_optimizer else bool(matrices)
    if names.is_small_state(name):
        return Content(Kind.STATE, role="unknown" if is_doubtful else None)
    # A model that has lost its tensors must be found, so that its checks can say so.
    if names.says_model(name) or (not tensors and (size > _LARGE or name.endswith(".safetensors"))):
        by_name = _by_name(hint, Kind.PRESUMED)
        role: FileRole | None = "unknown" if is_doubtful else "optimizer" if _are_moments(matrices, name) else None
        return by_name._replace(has_optimizer=has_optimizer or by_name.has_optimizer, role=role)
    if has_optimizer:
        return Content(Kind.OPTIMIZER, has_optimizer=True, role="unknown" if is_doubtful else None)
    return _by_name(hint, Kind.STATE)._replace(role="unknown" if is_doubtful else None)


def _are_moments(matrices: Sequence[str], name: str) -> bool:
    """ZeRO's files hold the weights too, as flat vectors."""
    return bool(matrices) and all(map(is_moment, matrices)) and not _SHARD.fullmatch(name)


def _may_be_learned(tensor: Tensor) -> bool:
    """Quantised weights are integers, and so are a generator's state and a list of indices, which are flat."""
    return math.prod(tensor.shape) > 1 and (
        "float" in tensor.dtype or "complex" in tensor.dtype or len(tensor.shape) > 1
    )


def _of_another_format(file: File, head: bytes) -> Kind:
    name = file.path.name
    if head.startswith(b"GGUF"):
        return Kind.WEIGHTS
    if head.startswith(zips.MAGIC):
        members = zips.complete(file).members
        if any(member.endswith((*contents.TORCH_SUFFIXES, "/data.pkl", ".safetensors", ".h5")) for member in members):
            return Kind.WEIGHTS
        return Kind.PRESUMED if any(m.endswith(".npy") for m in members) or names.is_weights(name) else Kind.OTHER
    if head.startswith(b"\x93NUMPY"):
        return Kind.PRESUMED if names.says_model(name) else Kind.DATA
    if head.startswith(contents.PICKLE_STARTS):
        if names.is_weights(name) or names.says_model(name) or _IN_A_PICKLE.search(head):
            return Kind.PRESUMED
        return Kind.STATE if _STATE_PICKLE.search(name) else Kind.OTHER
    # Firmware and datasets are called `.bin` too.
    is_named = names.says_model(name) or (names.is_weights(name) and not name.endswith(".bin"))
    if is_named or head.startswith(hdf5.MAGIC):
        return Kind.PRESUMED
    return Kind.STATE if names.is_optimizer(name) or "state" in name else Kind.OTHER


def in_company(contents: Mapping[str, Content], paths: Collection[str]) -> dict[str, Content]:
    """Returns them with the roles that only a checkpoint's other files show. `paths` has all of its files."""
    is_zero_3 = any(re.search(r"zero_pp_rank[^/]*model_states\.pt$", path) for path in paths)
    folders = {path: path.rpartition("/")[0] for path in paths}
    of_the_optimizer = {folder for folder in set(folders.values()) if names.is_only_optimizer(folder)}
    found = dict(contents)
    for path in paths if is_zero_3 or of_the_optimizer else ():
        content = contents.get(path, NOTHING)
        if is_zero_3 and "zero_pp_rank" in path:
            found[path] = content._replace(role="shard")
        elif folders[path] in of_the_optimizer and not (content.role == "weights" or _is_doubtful(content)):
            found[path] = content._replace(role="optimizer")
    return found


def _is_doubtful(content: Content) -> bool:
    """Whether its tensors were read, and look like a model's although its name says otherwise."""
    return content.role == "unknown" and content.kind is Kind.OPTIMIZER
