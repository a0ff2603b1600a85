"""What the Hub says about a token, and about what its account or an organization has."""

from collections.abc import Mapping
from typing import Any
from urllib.parse import quote

from ckptsync.model.destination import Destination
from ckptsync.store.hub.client import Client, Missing


def token_of(whoami: Mapping[str, Any]) -> Mapping[str, Any]:
    return dict(whoami.get("auth", {}).get("accessToken", {}))


def why_it_may_be_hidden(whoami: Mapping[str, Any], repo: str) -> str | None:
    """`None` if the token would see this repo or bucket even if it were private. Names ignore case."""
    owner, token = repo.partition("/")[0], token_of(whoami)
    if token.get("role") == "fineGrained":
        scopes = token.get("fineGrained", {}).get("scoped", [])
        readable = (
            s.get("entity", {}).get("name", "") for s in scopes if "repo.content.read" in s.get("permissions", ())
        )
        is_covered = {name.lower() for name in readable} & {owner.lower(), repo.lower()}
        return None if is_covered else "the token's scopes do not allow reading it"
    accounts = [whoami.get("name", ""), *(org.get("name", "") for org in whoami.get("orgs", ()))]
    if owner.lower() in map(str.lower, accounts):
        return None
    return f"the token is {whoami.get('name', 'someone')}'s, who is not a member of {owner}"


def places_of(client: Client, owner: str) -> list[Destination]:
    """Its model repos and buckets, as far as the token may see them."""
    repos = [Destination(row["id"]) for row in client.pages(f"/api/models?author={quote(owner)}")]
    try:
        return repos + [Destination(row["id"], bucket=True) for row in client.pages(f"/api/buckets/{quote(owner)}")]
    except Missing:
        return repos
