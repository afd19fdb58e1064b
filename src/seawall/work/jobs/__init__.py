"""The data types of jobs, and the functions that read, search and manage stored jobs.

These functions need only the database, and none of the application's code. So `seawall queues` and
the HTTP API can use them, as `Queue` does.
"""
