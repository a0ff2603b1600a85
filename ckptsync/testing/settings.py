"""What can be changed about a running Hub."""

from dataclasses import dataclass

TOKEN = "hf_loop"


@dataclass(frozen=True)
class HubSettings:
    rate: float = 0  # bytes a second in each direction, shared by a port's connections; 0 is unlimited
    connection_rate: float = 0  # the same for each connection by itself, as on a long path
    commit_time: float = 0  # seconds that a commit takes before its parent is checked
    commit_files: int = 0  # a commit of more operations than this times out; 0 is unlimited
    latency: float = 0  # seconds added to each request
    quota: int = 0  # stored bytes past which writes are refused; 0 is unlimited
    page: int = 50  # entries a page in listings
    squash_gap: float = 0  # seconds between a squash reading the branch head and replacing it
    xet: bool = True  # off: no Xet routes or headers, and no Xet hashes in a repo's listings
    token: str = TOKEN  # the only one accepted
    read_only: bool = False  # writes get 403
    xet_token_life: float = 900  # seconds
    shards_v2: bool = False  # uploads are registered through /v2/shards, which reports a failure with status 200
    reads_uncommitted: bool = True  # off: a file that no commit or bucket names yet gets 403 by its Xet hash
    lists_tags_by_id: bool = True  # off: the id that `refs` gives for a tag is the tag's own, and names no tree
    orgs: str = ""  # the user's organizations, each with a role other than write if need be: "acme,lab=no_access"
    oauth: bool = False  # the token is a browser login's
    scopes: str = ""  # if set, the token is fine-grained: "me=repo.content.read+repo.write,acme/model="
