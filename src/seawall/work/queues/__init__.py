"""Job queues: the classes that users see, and the code that runs their jobs in a worker.

Start reading at `queue.py`. To enqueue a job, `task` checks the arguments and `producer` stores the
job. To run it, `runner` takes the worker's claim, and `attempt` calls the function and decides the
result.
"""
