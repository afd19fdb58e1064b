"""A stand-in for a supplier's API. It takes too long for the title `Slow`."""

import time

import seawall


@seawall.protect("supplier")
def copies_in_stock(title: str) -> int:
    time.sleep(5 if title == "Slow" else 0)
    return 3
