"""Speed and memory targets, each measured beside a peer in one run. Run with `make bench`.

Every module or package here that has a `run()` is a suite, and `run()` yields `Figure`s.
"""
