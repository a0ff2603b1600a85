"""Whether the name of a base model means anything on another machine."""

import os
import re

_REPO = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_USUAL_FOLDERS = re.compile(
    r"(models?|base(_model)?|checkpoints?|ckpts?|out(puts?)?|data|weights|pretrained|runs?|tmp)(/|$)"
)


def has_a_repos_form(name: str) -> bool:
    return bool(_REPO.fullmatch(name))


def is_local(name: str) -> bool:
    """A relative path can have a repo's form. Then it counts as one if it is there, or begins as such paths do."""
    return not has_a_repos_form(name) or os.path.lexists(name) or bool(_USUAL_FOLDERS.match(name))


def guess(path: str | None) -> str:
    """A path in the Hub's cache has the repo's name in it."""
    cached = re.search(r"models--([\w.-]+?)--([\w.-]+)/snapshots/", path or "")
    return f"{cached[1]}/{cached[2]}" if cached else "OWNER/NAME"
