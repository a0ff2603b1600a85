"""On the path of every Python that a test starts, to spare it the imports that take most of its time."""

import atexit
import gc
import itertools
import os
import sys

# The collector takes a third of the time that importing torch does.
gc.set_threshold(500_000)
atexit.register(gc.freeze)

# Where a variable names a server of warm.py, that runs the program in this process's place. It gets no signals.
_PROGRAMS = {"WARM_SCAN": "checks.scan.worker", "WARM_FORWARD": "worker/__main__.py", "WARM_COMMAND": "bin/ckptsync"}
_command = list(itertools.dropwhile(lambda word: word.startswith("-"), sys.orig_argv[1:]))

for _variable, _program in _PROGRAMS.items():
    if _command and _command[0].endswith(_program) and os.environ.get(_variable):
        import warm

        os._exit(warm.Process(os.environ[_variable], _command, [0, 1, 2], os.environ, ".").wait())
