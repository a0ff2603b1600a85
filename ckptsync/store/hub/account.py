"""What the Hub says about a token, and about what its account or an organization has."""

import threading
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote

from ckptsync.model.destination import Destination
from ckptsync.store.failures import Missing
from ckptsync.store.hub.client import Client
from ckptsync.store.throttle import Throttle


def token_of(whoami: Mapping[str, Any]) -> Mapping[str, Any]:
    """Empty unless it is an access token. A browser login is an OAuth token, whose scopes the Hub does not tell."""
    auth = whoami.get("auth") or {}
    return dict(auth.get("accessToken") or {}) if auth.get("type") == "access_token" else {}


def why_it_may_be_hidden(whoami: Mapping[str, Any], repo: str) -> str | None:
    """`None` only if the token is known to see this repo or bucket even if it is private. Names ignore case."""
    owner, token, user = repo.partition("/")[0], token_of(whoami), whoami.get("name", "someone")
    if token.get("role") not in ("read", "write", "admin", "fineGrained"):
        return "the token is a login that may not see private repos"
    org: Mapping[str, Any] = next((o for o in whoami.get("orgs", ()) if o.get("name", "").lower() == owner.lower()), {})
    if (role := org.get("roleInOrg")) == "no_access":
        return f"the token is {user}'s, who has no access to the repos of {owner}"
    if (org.get("isEnterprise") or org.get("plan")) and role != "admin":
        return f"{owner} may keep it in a resource group that {user} is not in"
    if token["role"] != "fineGrained":
        may_read = owner.lower() == user.lower() or role in ("read", "contributor", "write", "admin")
        return None if may_read else f"the token is {user}'s, who is not a member of {owner} that may read"
    scopes = token.get("fineGrained", {}).get("scoped", [])
    readable = (s.get("entity", {}).get("name", "") for s in scopes if "repo.content.read" in s.get("permissions", ()))
    is_covered = {name.lower() for name in readable} & {owner.lower(), repo.lower()}
    return None if is_covered else "the token's scopes do not allow reading it"


def places_of(owner: str | None) -> list[Destination]:
    """Its model repos and buckets, as far as the token may see them. With no `owner`, the token's own."""
    client = Client(owner or "your account", threading.Event(), Throttle())
    owner = owner or str(client.json("GET", "/api/whoami-v2")["name"])
    repos = [Destination(row["id"]) for row in client.pages(f"/api/models?author={quote(owner)}")]
    try:
        return repos + [Destination(row["id"], "bucket") for row in client.pages(f"/api/buckets/{quote(owner)}")]
    except Missing:
        return repos
