"""Queues: the classes that users see, and the code that runs their jobs in a worker.

To enqueue, `task` checks the arguments and `producer` stores the job. To run it, `runner` takes the
claim from the poller, and `attempt` calls the function and decides the result.
"""
