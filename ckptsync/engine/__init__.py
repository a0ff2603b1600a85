"""The core: keeps one source and one destination in step. docs/internals/code.md follows a checkpoint through it.

Which thread owns what:

- The main thread has the signals, the config, the workers, the trainer, systemd and the status files. It tells a worker
  to finish or stop. In `push` it is the engine's thread too.
- Each run's engine thread has the `Engine`: records, pins, retry state and lanes. It hands an `Assignment` to a job,
  and a `RunState` to anyone.
- Each busy lane has a job thread, with its `Task`, and the `Pipeline` while that is in its lane. It hands a `Report` to
  the engine and events to the listeners. Its checks and its early read-back wait for their children beside it.
- A run has at most one head start, which uploads in the quiet time, and one copy into the spool's `copying/` folder.
- Each `--on-good` command, the webhook, the metrics and each source's file events have a thread, and hand on only a
  wake-up. Under `--max-rate` each connection has two.

What is handed on is immutable, apart from the `Pipeline`, which one thread has at a time. The two lanes of a run share
its `Run`, where reads and writes of the ledger take turns. So an upload's commit can wait for the other lane's commit
and squash, but its bytes do not, and nothing waits for a check.

The runs of a daemon share transfers (`store/movers.py`), two tensor scans and one forward pass. Each is a
`util.limit.Limit`, which serves them in order of arrival.

In a source of over 50 checkpoints, a turn that follows a job's success does not scan, and plans only the front of the
last full plan. A file event, a failure, or any change by another writer brings a full turn. Small checkpoints of such a
backlog share their commits (`batches.py`).
"""
