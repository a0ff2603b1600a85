"""The manifest: what one checkpoint is made of. Only a repair or slimming changes it once it is published."""

import hashlib
import json
import posixpath
import re
from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import AfterValidator, Field, model_validator

from ckptsync.model.destination import storable
from ckptsync.model.record import Document, Record, Time, fingerprint

MAX_FILES = 20_000
"""More would use up the Hub's limits on commits and requests."""

PACK = ".pack"
"""What a packed file's path ends with, so that nothing takes it for the file itself."""

_ROLES_BY_NAME: dict["FileRole", str] = {
    "optimizer": r"optim(izer)?(_\d+)?(\.(pt|bin|safetensors)|/.*)|[^/]*_optim_states\.pt|optim_world_size_[^/]*",
    "shard": r"[^/]*\.distcp|(__\d+)?\.metadata|zero_pp_rank_[^/]*|pytorch_model_fsdp[^/]*",
    "state": r"(training_args|(rng|random|dl)_state\w*|scheduler|scaler|sampler)[_\d]*\.(pth?|bin|pkl|json)",
    "unknown": r"[^/]*\.(safetensors|bin|pth?|tar|ckpt|keras|h5|hdf5|np[yz]|nemo|msgpack|gguf|onnx|pdparams|eqx|pkl)",
}


def _contained(path: str) -> str:
    if not all(map(storable, path.split("/"))):
        raise ValueError(f"{path!r} could lead outside its folder")
    return path


SafePath = Annotated[str, AfterValidator(_contained)]
Hash = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]


class Base(Record):
    """A packed file of an earlier checkpoint. It stays in that one's folder for as long as a manifest names it."""

    folder: SafePath
    name: SafePath
    file: "Payload"

    @property
    def objects(self) -> dict[str, "Payload"]:
        return self.file.objects(self.folder, self.name)


class Placed(NamedTuple):
    """Where an object was put in a folder or in S3. A file that still has this version has not been replaced."""

    path: SafePath
    version: str


class Payload(Record):
    """One stored file: its size, and its hashes. They are those of the trainer's own bytes, packed or not."""

    bytes: int = Field(ge=0)
    sha256: Hash
    git_blob: str | None = None
    xet_hash: Hash | None = None
    placed: Placed | None = None
    pack: "Payload | None" = None
    """What is stored in its place."""
    base: Base | None = None
    """The file from which that pack holds the differences."""

    @model_validator(mode="after")
    def _has_no_chain(self) -> Self:
        stands_alone = not self.base or (self.pack and self.base.file.pack and not self.base.file.base)
        if not stands_alone or (self.pack and self.pack.pack):
            raise ValueError("a base must be a pack that stands alone")
        return self

    @property
    def stored(self) -> "Payload":
        """The object that the store has for it."""
        return self.pack or self

    def stored_name(self, name: str) -> str:
        return name + PACK if self.pack else name

    def objects(self, folder: str, name: str) -> dict[str, "Payload"]:
        """By path, all that is needed to restore it."""
        return {posixpath.join(folder, self.stored_name(name)): self.stored} | (self.base.objects if self.base else {})


FileRole = Literal["weights", "shard", "optimizer", "state", "unknown"]
"""What a file holds, going by its content. One that is none of these, such as a config, has no role.

`weights` may have optimizer state beside them. A `shard` is a piece of weights that only its trainer can put together.
`state` is of schedulers, random generators and counters. `unknown` may be weights, and is never left out.
"""
MAY_BE_WEIGHTS: tuple[FileRole, ...] = ("weights", "shard", "unknown")


class Order(NamedTuple):
    """A checkpoint's place in its line. Going back to an earlier step begins a new generation."""

    generation: int
    step: int
    """For a checkpoint that has no step, that of the one saved before it."""
    sequence: int


class Pointer(Record):
    """A small file or a link that names a run's latest save."""

    text: str
    """With `<<name>>`, `<<stem>>`, `<<step>>` and `<<folder>>` where it has those of the save."""
    is_link: bool = False


class Loader(Record):
    """The class whose `from_pretrained` gives the whole model, with its head."""

    library: Literal["transformers", "peft", "diffusers"]
    name: Annotated[str, Field(pattern=r"^[A-Z][A-Za-z0-9_]{0,100}$")]
    runs_its_code: bool = False


class Save(Record):
    """What is known about a checkpoint from the trainer's disk alone."""

    name: str
    step: int | None = None
    counts: Literal["steps", "epochs"] | None = None
    """What its name or its content says that `step` counts, if either does."""
    last_step: int | None = None
    """At which its trainer means to end, if it says so."""
    series: str = ""
    """What its name has in common with those of the saves before and after it."""
    line: str = ""
    """The sequence of saves that it continues or begins. Only saves of one line replace one another."""
    sources: tuple[str, ...] = ()
    """A hash of the folder that it was saved in, for each node. A folder that is made anew has another."""
    sites: tuple[str, ...] = ()
    """A hash of that folder's machine and path, for each node."""
    run_id: str | None = None
    """A hash of how the history in it begins, if it has one. Saves that differ in this are of two runs."""
    tag: str | None = None
    """What in its name may be the run's or the save's: a time, a long number or a hash. A run's stays the same."""
    weights_id: str | None = None
    """A hash of samples of its weights, which is the same in any file and format."""
    is_alias: bool = False
    """It has the weights of another save of its line, as a final model has, and is not counted."""
    also_named: tuple[SafePath, ...] = ()
    """The other files in the source that held this same save, such as `last.ckpt`."""
    pointers: dict[SafePath, Pointer] | None = None
    """By path in the source, those by which the trainer finds a save of this series."""
    bytes: int
    files: int
    file_kinds: dict[str, int] | None = None
    """By name with `#` for each number, how many files it has of those that a trainer may need."""
    is_finished: bool = False
    """A marker, or the trainer's own success, shows that no more files were to come."""
    has_optimizer: bool = False
    saved_at: Time
    found_at: Time
    order: Order = Order(0, 0, 0)
    generation_began_at: Time = 0
    stat_hashes: tuple[str, ...] = Field((), alias="stamps")
    """Hashes of the local files' sizes, times and inodes, one for each node. An equal one saves reading the files."""
    sample_hash: str = Field("", alias="sketch")
    """A hash of samples of the files. Another one means other bytes; the same one calls for a full hash."""
    marker_hash: str | None = Field(None, alias="seal")
    """A hash of the sizes, times and inodes of the trainer's markers, which may vouch for one save only."""
    metrics: dict[str, float | None] = Field(default_factory=dict)
    """`None` stands for NaN or infinity."""
    loss_noise: float | None = None
    """By what share the training loss differs from one row of its log to the next."""
    replaces: str | None = None
    """The folder of the same checkpoint, as it was before more files arrived."""

    names_hash: str | None = None
    """Of its tensors' names or, where the headers do not give those, of its files' types. A node's part has none."""
    written_at: Time | None = None
    """Its files' own time, where that lay in the future and `saved_at` is the time when it was found."""
    seen_until: Time | None = None
    """The latest file time in its source when it was found."""

    source_folder: Literal["."] | SafePath | None = Field(None, alias="lay_in")
    """The folder of the source in which its files lay, unless that was a folder of its own with its name."""
    source_paths: dict[SafePath, SafePath] | None = Field(None, alias="lay_apart")
    """Where in the source those of its files lay that were outside that folder."""

    loader: Loader | None = None

    packed_bytes: int | None = None
    """If any of its files are packed: what it takes in storage, without its bases."""
    bases: dict[str, int] | None = None
    """The folders that hold its bases, each with the bytes that it needs from there."""

    @property
    def stored_bytes(self) -> int:
        return self.packed_bytes or self.bytes

    @property
    def file_time(self) -> float:
        """When it was saved, by the clock of its disk."""
        return self.written_at or self.saved_at

    @property
    def horizon(self) -> float:
        """When it was found, by the clock of its disk. A file with an earlier time may have been there already."""
        return self.seen_until or self.found_at

    def save_fields(self) -> dict[str, Any]:
        """Returns the fields of `Save` alone, from which to build a manifest, an entry or a part."""
        return {key: getattr(self, key) for key in Save.model_fields}


class StoredSave(Save):
    """What a manifest and the ledger both say about a stored checkpoint."""

    folder: SafePath
    """It names its records and, unless it was adopted elsewhere, holds its files."""
    digest: Hash
    lies_in: Literal[""] | SafePath | None = None
    """For one that was adopted, the folder that its files' paths start from, if that is not its own."""

    @property
    def place(self) -> str:
        return self.folder if self.lies_in is None else self.lies_in

    def path_of(self, name: str) -> str:
        return posixpath.join(self.place, name)


class Manifest(Document, StoredSave):
    """A stored checkpoint's files."""

    payloads: dict[SafePath, Payload]
    slimmed: dict[SafePath, Payload] | None = None
    """The optimizer's files, once they have been removed. They still count for its digest."""
    roles: dict[SafePath, FileRole] | None = None
    """Formats 1 and 2 have none. Read them through `role_of`."""
    parts: tuple[tuple[str, ...], ...] | None = None
    """For a checkpoint that several nodes sent, the paths that each one held."""
    was_searched: bool | None = None
    """All its files were searched for secrets, and none was let through."""

    @property
    def objects(self) -> dict[str, Payload]:
        return objects_of(self.place, self.payloads)

    @property
    def as_saved(self) -> dict[str, Payload]:
        """All the files that the trainer wrote, be they stored or not."""
        return self.payloads | (self.slimmed or {})

    @property
    def optimizer_files(self) -> dict[str, Payload]:
        """Those that slimming would remove. A name is too little to go by, so it has none without stored roles."""
        return self.files_with("optimizer") if self.roles and self.files_with(*MAY_BE_WEIGHTS) else {}

    def slim(self) -> Self:
        return self if self.slimmed else self.without(self.optimizer_files)

    def without(self, going: Mapping[str, Payload]) -> Self:
        left = {path: file for path, file in self.payloads.items() if path not in going}
        return self.replace(payloads=left, slimmed=dict(going), **totals(left)) if going else self

    def whole(self) -> Self:
        """As it was before it was slimmed."""
        return self.replace(payloads=self.as_saved, slimmed=None, **totals(self.as_saved)) if self.slimmed else self

    def role_of(self, path: str) -> FileRole | None:
        return role_by_name(path, self.payloads) if self.roles is None else self.roles.get(path)

    def files_with(self, *roles: FileRole | None) -> dict[str, Payload]:
        return {path: file for path, file in self.payloads.items() if self.role_of(path) in roles}

    @property
    def libraries(self) -> tuple[str, ...]:
        """Those that can resume from it as it is."""
        return ("trainer",) * ("trainer_state.json" in self.payloads)

    @property
    def files_hash(self) -> str:
        """Leaves out the times and versions, which differ between two writers that publish one checkpoint at once."""

        def unplaced(fields: dict[str, Any]) -> dict[str, Any]:
            return {k: unplaced(v) if isinstance(v, dict) else v for k, v in fields.items() if k != "placed"}

        return fingerprint([{path: unplaced(file.as_json()) for path, file in self.as_saved.items()}, self.parts])[:16]


def role_by_name(path: str, paths: Collection[str]) -> FileRole | None:
    """For a checkpoint that was stored with no roles. Only a name that a known trainer gives is trusted."""
    is_zero_3 = "optim_states" in path and any(re.search("zero_pp_rank.*model_states", other) for other in paths)
    if is_zero_3:
        return "shard"
    return next((role for role, pattern in _ROLES_BY_NAME.items() if re.fullmatch(f"(.*/)?({pattern})", path)), None)


def digest(payloads: Mapping[str, Payload]) -> str:
    """A checkpoint's identity."""
    rows = [[path, payloads[path].bytes, payloads[path].sha256] for path in sorted(payloads)]
    return hashlib.sha256(json.dumps(rows, separators=(",", ":")).encode()).hexdigest()


def objects_of(folder: str, payloads: Mapping[str, Payload]) -> dict[str, Payload]:
    """By path, all that is needed to restore these files of a folder."""
    return {path: stored for name, file in payloads.items() for path, stored in file.objects(folder, name).items()}


def bases_of(payloads: Mapping[str, Payload]) -> dict[str, Payload]:
    """By path, the objects that these files need from other folders."""
    return {path: stored for file in payloads.values() if file.base for path, stored in file.base.objects.items()}


def totals(payloads: Mapping[str, Payload]) -> dict[str, Any]:
    """The fields of a `Save` that follow from its files."""
    files, bases = payloads.values(), Counter[str]()
    for path, stored in bases_of(payloads).items():
        bases[path.partition("/")[0]] += stored.bytes
    return {
        "bytes": sum(file.bytes for file in files),
        "files": len(files),
        "packed_bytes": sum(file.stored.bytes for file in files) if any(file.pack for file in files) else None,
        "bases": dict(bases) or None,
    }


def carried(file: Path, payload: Payload) -> Payload | bytes:
    """What a commit must carry for a file that was uploaded. A blob has not been sent yet."""
    return file.read_bytes() if payload.git_blob else payload.stored


def blob_payload(data: bytes) -> Payload:
    """How a repo stores a small file."""
    blob = hashlib.sha1(b"blob %d\0%b" % (len(data), data), usedforsecurity=False).hexdigest()
    return Payload(bytes=len(data), sha256=hashlib.sha256(data).hexdigest(), git_blob=blob)
