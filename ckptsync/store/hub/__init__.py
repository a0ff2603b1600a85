"""Model repos and buckets on the Hugging Face Hub."""

from ckptsync.store.hub.client import endpoint, is_offline
from ckptsync.store.hub.login import current_token, why_it_will_expire

__all__ = ["current_token", "endpoint", "is_offline", "why_it_will_expire"]
