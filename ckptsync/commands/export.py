"""`export`: one checkpoint's model in a repo or folder of its own, ready for `from_pretrained`."""

from pathlib import Path

from ckptsync.errors import UsageError
from ckptsync.model.destination import Destination
from ckptsync.model.entry import Entry
from ckptsync.publish import targets
from ckptsync.publish.model import Wishes, prepare
from ckptsync.report import rows
from ckptsync.restore.selection import Choice
from ckptsync.results import Exported
from ckptsync.run import Run, Task, auditing


def export(run: Run, task: Task, target: Destination, choice: Choice, wishes: Wishes) -> Exported:
    is_a_repo = target.kind == "repo" and not target.prefix
    if target.is_sweep or not (is_a_repo or target.kind == "folder"):
        raise UsageError(f"{target} is not the root of a repo; give TARGET as user/repo, or as ./folder.")
    there = Run(run.settings.model_copy(update={"dest": target}), movers=run.movers)

    def use(entry: Entry, notes: list[str]) -> Exported:
        with run.scratch_folder() as home:
            fetched, made, passing = folders = [home / name for name in ("fetched", "made", "passing")]
            for folder in folders:
                folder.mkdir()
            entry = choice.checked(run, task, entry, fetched)
            if bad := auditing.bad_copy(run.store, entry):
                raise bad
            if is_a_repo:
                there.journal.read()
            model = prepare(run, there, task, entry, wishes, fetched, made)
            sizes = model.sizes
            if is_a_repo:
                sent, revision = targets.to_a_repo(run, there, task, entry, model, passing)
            else:
                sent, revision = targets.to_a_folder(run, Path(target.prefix), task, entry, model)
        notes = [*notes, *model.notes]
        if (is_public := there.backend.is_public()) != run.settings.public:
            notes.append(f"{target.id} was there already, and stays {'public' if is_public else 'private'}")
        run.log.info("exported", checkpoint=entry.name, target=str(target))
        checkpoint = rows.checkpoint(run.dest, entry, run.rules)
        return Exported(checkpoint, target.id or str(target), revision, sorted(sizes), sum(sizes.values()), sent, notes)

    return choice.use_first_good(run, task, use)
