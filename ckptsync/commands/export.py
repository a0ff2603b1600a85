"""`export`: one checkpoint's model at the root of a repo of its own, ready for `from_pretrained`."""

import itertools
import re
from collections.abc import Mapping
from pathlib import Path

from ckptsync.errors import Error, UsageError
from ckptsync.model.destination import Destination
from ckptsync.model.entry import Entry
from ckptsync.model.ledger import MAX_IN_A_COMMIT
from ckptsync.model.manifest import MAY_BE_WEIGHTS, Manifest, Payload, blob_payload, carried
from ckptsync.model.verdict import Verdict
from ckptsync.report import rows
from ckptsync.restore.selection import Choice
from ckptsync.results import Exported
from ckptsync.run import Run, Task, auditing, download, screening
from ckptsync.run.readback import Proof
from ckptsync.store.hub.lease import without_tags
from ckptsync.store.hub.model_repo import ModelRepo
from ckptsync.util import scratch, state

# The card is left out since PEFT's names a local path, for which the Hub refuses the commit.
_NOT_THE_MODELS = re.compile(
    r"README\.md|trainer_state\.json|latest|zero_to_fp32\.py|(.*/)?\.git[^/]*|(global_step\d+|pytorch_model)/.*"
)
_LARGEST_BLOB = 10_000_000


def export(run: Run, task: Task, target: Destination, choice: Choice) -> Exported:
    if target.kind != "repo" or target.prefix or target.is_sweep:
        raise UsageError(f"{target} is not the root of a repo; give TARGET as user/repo.")
    there = Run(run.settings.model_copy(update={"dest": target}), movers=run.movers)

    def use(entry: Entry, notes: list[str]) -> Exported:
        with scratch.download_folder(run.settings.spool or state.home()) as home:
            (folder := home / "files").mkdir()
            entry = choice.checked(run, task, entry, folder)
            if bad := auditing.bad_copy(run.store, entry):
                raise bad
            files = _model_files(run, entry, manifest := run.store.manifest(entry))
            found = _secrets_in(run, there, task, entry, files, folder)
            files = {name: file for name, file in files.items() if name not in found}
            notes = [*notes, *itertools.starmap(screening.left_out, found.items())]
            sent = _fill(run, there, task, entry, files, folder)
        if not _can_be_loaded(manifest):
            notes = [*notes, f"{entry.name} has no config that from_pretrained knows, so load it with your own code"]
        if (is_public := there.backend.is_public()) != run.settings.public:
            notes = [*notes, f"{target.id} was there already, and stays {'public' if is_public else 'private'}"]
        run.log.info("exported", checkpoint=entry.name, target=str(target))
        checkpoint, size = rows.checkpoint(run.dest, entry, run.rules), sum(file.bytes for file in files.values())
        return Exported(checkpoint, target.id, ModelRepo(there.store).revision(), sorted(files), size, sent, notes)

    return choice.use_first_good(run, task, use)


def _model_files(run: Run, entry: Entry, manifest: Manifest) -> dict[str, Payload]:
    """All but the state of training, and the shards that only the trainer can read. Raises if that is no model."""
    files = manifest.files_with("weights", "unknown", None)
    files = {path: file for path, file in files.items() if not _NOT_THE_MODELS.fullmatch(path)}
    roles = {manifest.role_of(path) for path in files}
    # A file that might be weights will do only if none that is known to be is left behind.
    leaves_weights = manifest.files_with("weights", "shard").keys() - files.keys()
    has_weights = "weights" in roles or ("unknown" in roles and (_can_be_loaded(manifest) or not leaves_weights))
    if not has_weights or run.store.document(Verdict, entry.verdict_path).scan.hollow or len(files) > MAX_IN_A_COMMIT:
        raise UsageError(f"{manifest.name} has its weights only in the trainer's own form; pull it, and convert it.")
    return files


def _can_be_loaded(manifest: Manifest) -> bool:
    return not {"transformers", "peft", "diffusers"}.isdisjoint(manifest.libraries)


def _secrets_in(
    run: Run, there: Run, task: Task, entry: Entry, files: Mapping[str, Payload], folder: Path
) -> dict[str, str]:
    """Fetches and searches the files, and returns what each holds that may not go. Raises if that is in the weights.

    Only large files are spared that, and only if they are known to have been searched on their way up.
    """
    manifest = run.store.manifest(entry)
    doubtful = {name: file for name, file in files.items() if file.bytes <= _LARGEST_BLOB or not manifest.was_searched}
    download.fetch(run, task, entry, doubtful, folder)
    there.journal.read()
    found = {name: secret for name in doubtful if (secret := screening.forbidden_in(there, folder / name, name))}
    for name, secret in found.items():
        if manifest.role_of(name) in MAY_BE_WEIGHTS:
            # A `BadCheckpoint` would have an older checkpoint exported in its place.
            raise UsageError(str(screening.refusal(name, secret)))
    return found


def _fill(run: Run, there: Run, task: Task, entry: Entry, files: Mapping[str, Payload], folder: Path) -> int:
    """`folder` has the small files. Returns how many bytes were uploaded."""
    repo = ModelRepo(there.store)
    # Whether the target holds a small file already shows only from its bytes.
    plain = run.store.manifest(entry).files_with(None)
    small = {name: file for name, file in files.items() if file.bytes <= _LARGEST_BLOB and name in plain}
    blobs = {name: blob_payload((folder / name).read_bytes()).git_blob for name in small}
    if not (lacking := {name: files[name] for name in repo.lacks(files, blobs)}):
        return 0
    there.backend.create(run.settings.public)
    large = {f"{entry.folder}/{name}": file for name, file in lacking.items() if name not in small}
    copied = {path.partition("/")[2] for path in repo.copy_from(run.backend, large)}
    if run.settings.read_back == "full":
        _read_again(run, task, entry, {name: files[name] for name in copied})
    passing = {name: file for name, file in lacking.items() if name not in copied}
    download.fetch(run, task, entry, passing, folder)
    size, proof = sum(file.bytes for file in passing.values()), Proof(there, task, entry.name, None)
    sent = there.backend.upload({name: folder / name for name in passing}, "", task.begin("sending", entry.name, size))
    put = {name: carried(folder / name, file) for name, file in sent.items()} | {name: files[name] for name in copied}
    repo.commit(without_tags(f"Add the model of {entry.name[-80:]} ({entry.digest[:12]})"), put)
    for name in copied:
        proof.accept(files[name])
    wrong = [name for name, file in sent.items() if file.sha256 != files[name].sha256]
    if wrong := wrong or proof.finish("", sent | {name: files[name] for name in copied}):
        raise Error(f"{wrong[0]} did not arrive in {there.dest} as it was sent; delete that repo, and export again.")
    return size


def _read_again(run: Run, task: Task, entry: Entry, files: Mapping[str, Payload]) -> None:
    """The Hub copies damaged bytes as readily as sound ones, and the run may be deleted next."""
    if files and (bad := Proof(run, task, entry.name, None).finish(entry.folder, files)):
        raise download.BadCopy(entry.name, bad[0], files[bad[0]].sha256)
