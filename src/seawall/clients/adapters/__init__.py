"""One thin adapter for each client library, with `install(client, router, library)`.

An adapter guards each single request, so a redirect is a request of its own. Otherwise, a POST
whose redirect failed to connect would look as if it was never sent.
"""
