"""The child process's side of the forward pass.

It may run in the trainer's environment, where ckptsync is not installed. So it imports nothing from the rest
of ckptsync, its own modules only relatively, and keeps to Python 3.10.
"""
