"""One thin adapter for each client library, with `install(client, router, library)`.

Each hooks in below redirects and authentication. Above them, a POST whose redirect then failed to
connect would pass for one that was never sent.
"""
