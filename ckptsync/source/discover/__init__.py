"""Which folders and files under a source are checkpoints. `discovery.py` has the rules."""
