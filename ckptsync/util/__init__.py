"""Plumbing that knows nothing of checkpoints: child processes, lanes, local state, logging and text."""
