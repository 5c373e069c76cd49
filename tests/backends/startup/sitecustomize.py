"""Python runs this as it starts, in every process of `make test` and `make test-backends`.

At its usual pace, the garbage collector walks the whole heap again and again while torch and an engine are imported.
"""

import gc

gc.set_threshold(100_000, 50, 100)
