"""The settings of a run and of the daemon."""

from ckptsync.config.loading import load, load_for, local_settings, settings
from ckptsync.config.schema import Config, Service, Settings

__all__ = ["Config", "Service", "Settings", "load", "load_for", "local_settings", "settings"]
