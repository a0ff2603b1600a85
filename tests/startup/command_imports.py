"""What the `ckptsync` command imports and builds before it does anything, for the server of warm.py."""

import importlib

from ckptsync.config import Service, Settings
from ckptsync.model.entry import Entry, Unsent
from ckptsync.model.ledger import Ledger
from ckptsync.model.manifest import Manifest, Payload, Save
from ckptsync.model.verdict import Verdict

for module in ("api", "cli.commands", "util.log_lines", "cli.tables", "daemon.supervisor"):
    importlib.import_module(f"ckptsync.{module}")
for model in (Service, Settings, Entry, Ledger, Unsent, Manifest, Payload, Save, Verdict):
    model.model_rebuild()
importlib.import_module("httpx2").Client()
