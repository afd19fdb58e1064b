"""A candidate process that writes down every moment at which it believed that it led.

A line holds the fence and two readings of the monotonic clock, which all processes share: one from
before `active` was asked, and one that it had reached after `active` was first true. The term was
therefore active throughout from the second to the first, even if the process was paused anywhere.
"""

import os
import signal
import sys
import time

import seawall


def main(path, lease):
    out = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    terms = []

    def work(term):
        terms.append(term)
        since = time.monotonic_ns()
        while True:
            asked_at = time.monotonic_ns()
            if not term.active:
                return
            os.write(out, b"%d %d %d %d\n" % (term.fence, os.getpid(), since, asked_at))
            time.sleep(0.005)

    signal.signal(signal.SIGUSR1, lambda *_: terms and terms[-1].resign())
    print("ready", flush=True)
    seawall.LeaderElection("chaos", seawall.connect(), lease=lease).campaign(work).run()


if __name__ == "__main__":
    main(sys.argv[1], float(sys.argv[2]))
