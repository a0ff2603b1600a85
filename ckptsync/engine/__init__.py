"""The core: keeps one source and one destination in step. docs/code.md follows a checkpoint through it."""
