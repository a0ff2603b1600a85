"""Plumbing that knows nothing of checkpoints: child processes, shared limits, local state, logging and text."""
