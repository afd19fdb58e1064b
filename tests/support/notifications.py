"""Shows which notifications a store commits. SQLite has none, and PostgreSQL drops some."""


def record_notifications(store):
    """Returns a function that gives the topics that were committed since its last call."""
    store.execute("CREATE TABLE notifications (topic TEXT)")
    insert = "INSERT INTO notifications VALUES (:topic)"
    store.notify_statements = lambda topic: [(insert, {"topic": topic})]
    take = "DELETE FROM notifications RETURNING topic"
    return lambda: sorted(topic for (topic,) in store.execute(take))
