"""The jobs: push, prune, pull and verify."""
