"""Which checkpoints belong together. The rules apply to each group by itself, so unrelated ones displace nothing."""

from collections import defaultdict
from collections.abc import Iterable

from ckptsync.model.ledger import Entry, Rules, newest_first
from ckptsync.model.manifest import Save
from ckptsync.util import text


def group_of(save: Save, rules: Rules) -> str:
    """Its group's name: the folder inside the source, and the id of the model. Exports are kept apart."""
    group_by = rules.group_by or "folder,model"
    folder = (save.subfolder or ".") if "folder" in group_by else "*"
    if save.is_export and group_by != "none":
        folder = f"{folder}/{save.series}"
    return f"{folder}:{save.model_id}" if "model" in group_by and save.model_id else folder


def groups(entries: Iterable[Entry], rules: Rules) -> dict[str, list[Entry]]:
    """Newest first, both the groups and the checkpoints in each."""
    by_name: dict[str, list[Entry]] = defaultdict(list)
    for entry in newest_first(entries):
        by_name[group_of(entry, rules)].append(entry)
    return dict(by_name)


def note_on(entries: Iterable[Entry], rules: Rules) -> str | None:
    """Says that there is more than one group, if there is."""
    newest = [members[0].name for members in groups(entries, rules).values()]
    if len(newest) < 2:
        return None
    names = ", ".join(newest[:3]) + ", …" * (len(newest) > 3)
    return (
        f"there are {text.count(len(newest), 'group')} of checkpoints from different folders or models, which end "
        f"with {names}; the rules apply to each by itself, and --group-by none treats them as one"
    )


def likely_model(save: Save, known: Iterable[Entry]) -> str:
    """The id of the model that it seems to be of, going by its tensors' names. Its checks may give it another."""
    alike = [
        entry
        for entry in known
        if entry.subfolder == save.subfolder
        if entry.names_hash == save.names_hash or None in (entry.names_hash, save.names_hash)
    ]
    likeliest = max(
        alike, key=lambda e: (e.names_hash == save.names_hash, e.writer == save.writer, e.order), default=None
    )
    return likeliest.model_id if likeliest else save.names_hash or ""
