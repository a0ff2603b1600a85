"""The card of an exported model. It says nothing of where the run is stored."""

import json

from ckptsync.model.entry import Entry
from ckptsync.model.manifest import Loader
from ckptsync.report.card import as_text, snippet
from ckptsync.util import secrets, text

_CHECKS = {
    "verified": "Its checkpoint was read back and scanned, and ran a forward pass.",
    "intact": "Its checkpoint was read back, and had no forward pass.",
}


def render(title: str, place: str, entry: Entry, loader: Loader | None, base_model: str | None) -> bytes:
    """`place` is what `from_pretrained` is given."""
    metadata = {"library_name": loader and loader.library, "base_model": base_model}
    lines = ["---", *(f"{key}: {json.dumps(value)}" for key, value in metadata.items() if value)]
    lines += ["tags:", "- ckptsync", "---", "", f"# {as_text(title)}", ""]
    facts = {"Checkpoint": entry.name.rpartition("/")[2], "Step": entry.step, "Base model": base_model}
    metrics = {
        name: value for name, value in entry.metrics.items() if text.looks_like_a_metric(name) or name == "epoch"
    }
    facts |= {name: "NaN" if value is None else f"{value:.5g}" for name, value in metrics.items()}
    lines += ["| | |", "|---|---|"]
    lines += [f"| {_plain(name)} | {_plain(str(value))} |" for name, value in facts.items() if value is not None]
    if loader:
        # The block is indented, since a name could close a fenced one.
        lines += ["", "Load it with:", "", *(f"    {line}" for line in snippet(loader, place))]
    checks = _CHECKS.get(entry.status, f"Its checkpoint is {entry.status}.")
    lines += ["", f"Exported by ckptsync. {checks} That checkpoint's digest is `{entry.digest}`.", ""]
    return "\n".join(lines).encode()


def _plain(words: str) -> str:
    return as_text(secrets.redacted(words))
