"""Where a run is kept.

A `Backend` holds named bytes and knows nothing of checkpoints. Above it, a `Journal` reads and commits the run's
ledger, and the `Store` reads its records and says whether their objects are there. The mover imports this package, so
it imports nothing itself.
"""
