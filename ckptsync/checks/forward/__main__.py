"""What `--check-launcher` is given to run."""

from ckptsync.checks.forward.elsewhere import serve

serve()
