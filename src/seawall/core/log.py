"""The `seawall` logger.

Log names with `%r`, so that a line break in one cannot forge a line, and log an error by its type:
its text may quote a URL with a password in it.
"""

import logging

log = logging.getLogger("seawall")
log.addHandler(logging.NullHandler())
