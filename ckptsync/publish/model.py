"""Which of a checkpoint's files are its model, and those that must be made or changed for it."""

import dataclasses
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from ckptsync import formats
from ckptsync.checks.forward.converting import convert
from ckptsync.errors import UsageError
from ckptsync.model.entry import Entry
from ckptsync.model.ledger import MAX_IN_A_COMMIT
from ckptsync.model.manifest import MAY_BE_WEIGHTS, Manifest, Payload
from ckptsync.model.verdict import Verdict
from ckptsync.publish import base_models
from ckptsync.report import model_card
from ckptsync.run import Run, Task, download, screening, verdicts
from ckptsync.store.backend import LARGEST_BLOB

DTYPES = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}
CARD = "README.md"

_NOT_THE_MODELS = re.compile(
    r"README\.md|trainer_state\.json|latest|zero_to_fp32\.py|(.*/)?\.git[^/]*|(global_step\d+|pytorch_model)/.*"
)
_OF_THE_OLD_WEIGHTS = re.compile(r"(.*/)?(.*\.index\.json|config\.json|fsdp_config\.json|ckptsync-reference.*)")
_ADAPTER = "adapter_config.json"


@dataclass(frozen=True)
class Wishes:
    """What the user has asked of the model."""

    dtype: str | None = None
    base_model: str | None = None

    def __post_init__(self) -> None:
        full_name = next((name for name, short in DTYPES.items() if self.dtype in (name, short)), None)
        if self.dtype and not full_name:
            raise UsageError(f"{self.dtype!r} is not a type for weights", f"give --dtype {', '.join(DTYPES)}")
        object.__setattr__(self, "dtype", full_name)
        if self.base_model and not base_models.has_a_repos_form(self.base_model):
            raise UsageError(f"{self.base_model!r} is not a model on the Hub", "give --base-model as owner/name")


@dataclass
class Model:
    """By their paths in the model."""

    stored: dict[str, Payload] = field(default_factory=dict)
    """The checkpoint's own files that have not been fetched."""
    local: dict[str, Path] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @property
    def sizes(self) -> dict[str, int]:
        return {n: file.bytes for n, file in self.stored.items()} | {n: p.stat().st_size for n, p in self.local.items()}


def prepare(run: Run, there: Run, task: Task, entry: Entry, wishes: Wishes, fetched: Path, made: Path) -> Model:
    """`fetched` may hold the checkpoint's files already, and `made` is empty. Nothing is written to the target."""
    manifest = run.store.manifest(entry)
    files = _usable_as_they_are(run, entry, manifest)
    if files and not wishes.dtype:
        # Only large files are spared the search for secrets, and only if they were searched on their way up.
        needed = {name: file for name, file in files.items() if file.bytes <= LARGEST_BLOB or not manifest.was_searched}
        download.fetch(run, task, entry, needed, fetched)
        stored = {name: file for name, file in files.items() if name not in needed}
        model, folder = Model(stored, {name: fetched / name for name in needed}), fetched
    else:
        model, folder = _converted(run, task, entry, manifest, wishes.dtype, fetched, made, is_whole=bool(files)), made
    base = _with_its_base(
        model, entry, wishes.base_model or _named_base(run, fetched), made, is_given=bool(wishes.base_model)
    )
    _leave_out_secrets(model, there, manifest if folder == fetched else None)
    if not (loader := formats.loader_in(folder, model.sizes)):
        model.notes.append(f"{entry.name} has no config that from_pretrained knows, so load it with your own code")
    title = there.dest.id or Path(there.dest.prefix).name
    (made / CARD).write_bytes(model_card.render(title, there.dest.id or ".", entry, loader, base))
    return dataclasses.replace(model, local=model.local | {CARD: made / CARD})


def _usable_as_they_are(run: Run, entry: Entry, manifest: Manifest) -> dict[str, Payload]:
    """All but the state of training, and the shards that only the trainer can read. None if that is no model."""
    files = manifest.files_with("weights", "unknown", None)
    files = {path: file for path, file in files.items() if not _NOT_THE_MODELS.fullmatch(path)}
    roles = {manifest.role_of(path) for path in files}
    # A file that might be weights will do only if none that is known to be is left behind.
    leaves_weights = manifest.files_with("weights", "shard").keys() - files.keys()
    is_a_librarys = any(re.match(r"(adapter_|diffusion_pytorch_|pytorch_)?model[-.]", path) for path in files)
    has_weights = "weights" in roles or ("unknown" in roles and (is_a_librarys or not leaves_weights))
    if not has_weights or run.store.document(Verdict, entry.verdict_path).scan.hollow or len(files) > MAX_IN_A_COMMIT:
        return {}
    return files


def _converted(
    run: Run,
    task: Task,
    entry: Entry,
    manifest: Manifest,
    dtype: str | None,
    fetched: Path,
    made: Path,
    *,
    is_whole: bool,
) -> Model:
    """Beside ZeRO-3's shards, the weights at the top are only stubs."""
    going = manifest.optimizer_files.keys() | manifest.files_with("shard" if is_whole else "weights").keys()
    needed = {
        p: file
        for p, file in manifest.payloads.items()
        if p not in going or (not is_whole and "/" in p and manifest.role_of(p) == "weights")
    }
    download.fetch(run, task, entry, needed, fetched)
    plain = (path for path in manifest.files_with(None) if path in needed)
    companions = [p for p in plain if not (_NOT_THE_MODELS.fullmatch(p) or _OF_THE_OLD_WEIGHTS.fullmatch(p))]
    task.begin("checking", entry.name)
    try:
        notes = convert(fetched, [*needed], companions, made, dtype, verdicts.options(run.settings), task.cancel)
    except UsageError as error:
        raise UsageError(f"{entry.name} is not exported. {error}") from None
    return Model({}, {path.relative_to(made).as_posix(): path for path in made.rglob("*") if path.is_file()}, notes)


def _named_base(run: Run, fetched: Path) -> str | None:
    """As the checkpoint's configs or --model-config have it. It may be a local path."""
    for name, key in ((_ADAPTER, "base_model_name_or_path"), ("config.json", "_name_or_path")):
        if isinstance(base := _fields_of(fetched / name).get(key), str) and base:
            return base
    return run.settings.config_for_shards


def _with_its_base(model: Model, entry: Entry, base: str | None, made: Path, *, is_given: bool) -> str | None:
    """Returns the base model for the card. An adapter cannot be loaded without one that others can fetch."""
    if is_given and _ADAPTER in model.local:
        fields = {**_fields_of(model.local[_ADAPTER]), "base_model_name_or_path": base}
        (made / _ADAPTER).write_text(json.dumps(fields, indent=2) + "\n")
        model.local[_ADAPTER] = made / _ADAPTER
    if is_given or (base and not base_models.is_local(base)):
        return base
    if _ADAPTER in model.local:
        what = f"{base}, which is a path on the trainer's disk" if base else "a model that it does not name"
        raise UsageError(f"{entry.name} is an adapter for {what}", f"add --base-model {base_models.guess(base)}")
    return None


def _leave_out_secrets(model: Model, there: Run, manifest: Manifest | None) -> None:
    for name, path in dict(model.local).items():
        if secret := screening.forbidden_in(there, path, name):
            if manifest and manifest.role_of(name) in MAY_BE_WEIGHTS:
                # A `BadCheckpoint` would have an older checkpoint exported in its place.
                raise UsageError(str(screening.refusal(name, secret)))
            model.notes.append(screening.left_out(name, secret))
            del model.local[name]


def _fields_of(config: Path) -> Mapping[str, object]:
    try:
        return formats.read_fields(config)
    except (OSError, formats.Torn):
        return {}
