"""A benchmark that ends as it is told to. Its process imports this, so it stays free of torch."""

import os
import time

from benchmarks.figures import Figure


def scripted(end):
    yield Figure("speed", 2.0, at_least=3)
    if end == "raises":
        raise ZeroDivisionError
    if end == "dies":
        os._exit(9)
    if end == "hangs":
        time.sleep(600)
