"""Lets gloo's threads tidy up before a rank exits.

The tests' scripts are written as users write them. On a busy machine torch can abort such a script
after its last line, if a thread of gloo's asks for the GIL while Python shuts down.
"""

import atexit
import os
import time

if os.environ.pop("TESTS_PYTHON", None):  # Only in the rank, and not in what it starts.
    atexit.register(time.sleep, 0.3)
