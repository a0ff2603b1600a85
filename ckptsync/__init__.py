"""Checkpoints on the Hugging Face Hub that you can trust."""
