"""Python runs this as it starts each process of the tests, as conftest.py puts it on PYTHONPATH.

Looking through torch's objects for garbage would take a third of a short process's time.
"""

import atexit
import gc
import sys

gc.set_threshold(100_000)


@atexit.register
def spare_the_last_collection():
    if "triton" not in sys.modules:  # which would list its frozen objects as leaks
        gc.freeze()
