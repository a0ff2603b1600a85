"""On the path of every Python that a test starts. The collector takes a third of the time that importing torch does."""

import atexit
import gc

gc.set_threshold(500_000)
atexit.register(gc.freeze)
