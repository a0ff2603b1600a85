"""The child process that moves bytes.

hf_xet can hang where no timeout reaches and cannot be stopped from outside, so it runs where it can be killed. It
imports little, so that it starts at once. Packing and unpacking happen here too, as the bytes pass.
"""
