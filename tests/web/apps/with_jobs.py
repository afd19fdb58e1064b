from service import actuator, pay, store  # noqa: F401

import seawall

payments = seawall.Queue("payments", store)


@payments.task
def charge():
    pay(False)
