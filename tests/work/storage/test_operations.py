"""How operations share a round trip, and how each gets its own result."""

from seawall.work.storage.operations import Batch, Operation, last_rows, query


def select(*numbers):
    return Operation([(f"SELECT {number}", {}) for number in numbers], last_rows)


def test_each_operation_of_a_batch_gets_its_result_in_order_after_one_write(db):
    batch, results, sent = Batch(), [], db.writes()
    batch.add(query("SELECT 1", {}, len), results.append)
    batch.add(select(2, 3), results.append)
    batch.add_first(select(0), results.append)

    deliver = batch.send(db.store)
    assert (len(sent), results) == (1, [])
    deliver()

    assert results == [[(0,)], 1, [(3,)]]


def test_items_for_the_same_function_make_one_operation(db):
    def total(items, start):
        return select(sum(items, start))

    batch, results = Batch(), []
    for items in ([1, 2], [3]):
        batch.merge(total, items, results.append, 10)

    batch.send(db.store)()

    assert results == [[(16,)]] * 2


def test_a_notification_follows_an_operation_and_leaves_its_result_as_it_is(db, monkeypatch):
    monkeypatch.setattr(db.store, "notify_statements", lambda name: [(f"SELECT '{name}'", {})])

    operation = select(1, 2, 3).notifying(db.store, "a", "b")

    assert db.store.batch(operation.statements)[3:] == [[("a",)], [("b",)]]
    assert db.do(operation) == [(3,)]
