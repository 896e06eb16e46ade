"""Python runs this at the start of each process of the tests, since it is on their PYTHONPATH.

Importing torch, fastai and transformers makes about a million objects that last. At its usual pace
the garbage collector goes through them again and again, for a third of the import's time.
"""

import gc

gc.set_threshold(200_000)
