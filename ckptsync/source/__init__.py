"""The trainer's disk: which checkpoints are on it, whether they are complete, and how they are kept from rotation."""
