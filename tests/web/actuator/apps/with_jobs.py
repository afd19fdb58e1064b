import os

from service import actuator, pay, store

import seawall

payments = seawall.Queue("payments", store)
actuator.serve(int(os.environ["PORT"]))


@payments.task
def charge():
    pay(False)
