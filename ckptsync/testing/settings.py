"""What can be changed about a running Hub."""

from dataclasses import dataclass

TOKEN = "hf_loop"


@dataclass(frozen=True)
class Settings:
    rate: float = 0  # bytes a second in each direction, shared by a port's connections; 0 is unlimited
    latency: float = 0  # seconds added to each request
    quota: int = 0  # stored bytes past which writes are refused; 0 is unlimited
    page: int = 50  # entries a page in listings
    squash_gap: float = 0  # seconds between a squash reading the branch head and replacing it
    xet: bool = True  # off: no Xet routes or headers, and no Xet hashes in a repo's listings
    token: str = TOKEN  # the only one accepted
    read_only: bool = False  # writes get 403
    xet_token_life: float = 900  # seconds
