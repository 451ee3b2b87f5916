"""Python runs this in each process that a test starts.

Those processes are short, and would spend a fifth of their time looking for garbage among modules.
"""

import atexit
import gc

gc.set_threshold(100_000)
atexit.register(gc.freeze)
