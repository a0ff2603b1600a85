"""Run by path, this imports its folder as a package and serves one request."""

import importlib.util
import sys
from pathlib import Path

if __name__ == "__main__":
    here = Path(__file__).resolve().parent
    # Neither this folder nor the site-packages above it may shadow the modules of the trainer's environment.
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != here]
    spec = importlib.util.spec_from_file_location("ckptsync_worker", here / "__init__.py")
    assert spec
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    importlib.import_module("ckptsync_worker.serve").serve()
