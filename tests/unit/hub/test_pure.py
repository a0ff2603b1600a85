"""`.gitattributes`, and what a token can see."""

import subprocess

import pytest

from ckptsync.store.hub import account, attributes

FILES = [
    "__{n}_0.distcp",
    ".metadata",
    "tokenizer.json",
    "d/{n:032x}",
    "rank {n}",
    "a[{n}].txt",
    "#{n}",
    "é{n}",
    "0.{n}",
]


def test_the_first_checkpoint_s_patterns_cover_later_ones_by_git_s_own_reading(tmp_path):
    first, later = ([f"run/step-{n}/{name.format(n=n)}" for name in FILES] for n in (1, 2500))
    covering = attributes.covering(b"*.bin filter=lfs", first)
    assert covering.startswith(b"*.bin filter=lfs\n") and attributes.covering(covering, later) == covering
    (tmp_path / ".gitattributes").write_bytes(covering)
    subprocess.run(["git", "init", "-q"], cwd=tmp_path, check=True)
    others = ["config.json", "notes.txt", "README.md", ".ckptsync/run.json"]
    said = subprocess.check_output(["git", "check-attr", "filter", *later, *others], cwd=tmp_path, text=True)
    assert [line.endswith("lfs") for line in said.splitlines()] == [True] * len(later) + [False] * len(others)


def whoami(*scopes):
    scoped = [{"entity": {"name": name}, "permissions": [right]} for name, right in scopes]
    token = {"role": "fineGrained", "fineGrained": {"scoped": scoped}} if scopes else {"role": "write"}
    return {
        "name": "Me",
        "orgs": [{"name": "Acme", "roleInOrg": "read"}],
        "auth": {"type": "access_token", "accessToken": token},
    }


@pytest.mark.parametrize(
    ("token", "visible"),
    [
        (whoami(), {"me/run", "ACME/run"}),
        (whoami(("acme", "repo.content.read")), {"ACME/run"}),
        (whoami(("Other/Run", "repo.content.read"), ("me", "inference.serverless.write")), {"other/run"}),
    ],
)
def test_what_a_token_would_see(token, visible):
    repos = ("me/run", "ACME/run", "other/run")
    assert {repo for repo in repos if not account.why_it_may_be_hidden(token, repo)} == visible
