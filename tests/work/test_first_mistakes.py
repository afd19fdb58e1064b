"""The errors and warnings for mistakes that new users make say what to write instead."""

from decimal import Decimal

import pytest
from django.db.models import Model, QuerySet
from django.utils.functional import lazystr
from django.utils.safestring import mark_safe

import seawall
from seawall.work.payloads import encode


@pytest.fixture
def store(tmp_path):
    store = seawall.connect(str(tmp_path / "jobs.db"))
    yield store
    store.close()


def echo(value=None):
    return value


@pytest.mark.parametrize("method", ["delay", "apply_async"])
def test_a_celery_method_names_its_replacement(store, method):
    task = seawall.Queue("q", store).task(echo)

    with pytest.raises(AttributeError, match=rf"{method}\(\) is Celery's.*enqueue"):
        getattr(task, method)
    assert (bool(getattr(type(task), method)), task.__name__) == (True, "echo")


def test_a_celery_setting_names_its_replacement(store):
    with pytest.raises(seawall.ConfigError, match=r"bind is Celery's.*current_job"):
        seawall.Queue("q", store).task(bind=True)(echo)


def test_a_decimal_with_no_annotation_can_get_one(store):
    workflow = seawall.Workflow("w", store)
    workflow.step(echo)

    with pytest.raises(seawall.InvalidPayload, match="annotate the argument"):
        seawall.Queue("q", store).task(echo).enqueue(Decimal(1))
    with pytest.raises(seawall.InvalidPayload, match="input="):
        workflow.start({"amount": Decimal(1)})


def test_the_advice_for_djangos_texts_works(store):
    task, lazy, safe = seawall.Queue("q", store).task(echo), lazystr("a"), mark_safe("b")

    with pytest.raises(seawall.InvalidPayload, match=r"use str\(value\)$"):
        task.enqueue(lazy)
    with pytest.raises(seawall.InvalidPayload, match=r"use value\[:\]$"):
        task.enqueue(safe)
    assert task.enqueue([str(lazy), safe[:]]).record().args == [["a", "b"]]


def test_the_advice_for_djangos_rows():
    with pytest.raises(seawall.InvalidPayload, match="Use a list of primary keys"):
        encode(QuerySet(), "it")
    with pytest.raises(seawall.InvalidPayload, match="Use its pk"):
        encode(object.__new__(Model), "it")


def test_only_a_batch_of_an_ordered_queue_that_lacks_a_partition_is_reported(store, caplog):
    for name, ordered in (("any order", False), ("mixed", True)):
        task = seawall.Queue(name, store, ordered=ordered).task(echo)
        task.queue.enqueue_many([task.options(partition=0).prepare(), task.prepare()])

    assert [each[:13] for each in caplog.messages] == ["queue 'mixed'"]


def test_ordered_work_with_no_partition_is_reported_once(store, caplog):
    task = seawall.Queue("forgetful", store, ordered=True).task(echo)
    workflow = seawall.Workflow("forgetful", store, ordered=True)
    workflow.step(echo)

    task.options(partition=0).enqueue()
    workflow.start(partition=0)
    assert "no partition" not in caplog.text

    for _ in range(2):
        task.enqueue()
        workflow.start()
    assert caplog.text.count("a job with no partition=") == 1
    assert caplog.text.count("a run with no partition=") == 1


def test_the_log_names_the_list_of_a_fan_out(store, caplog):
    workflow = seawall.Workflow("w", store)
    workflow.step(name="pay", each=lambda ctx: [object()])(echo)

    workflow.start()
    seawall.Worker(workflow).run_until_idle()

    assert "list of 'pay', item 0 failed" in caplog.text
