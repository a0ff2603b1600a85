"""`watch`: the long-running form of `push`."""
