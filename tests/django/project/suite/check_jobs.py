"""Jobs and workflows with the ORM: its transactions in a test, and its values."""

from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from io import StringIO
from uuid import UUID, uuid4

import pytest
from django.core.management import CommandError, call_command
from django.db import IntegrityError, close_old_connections, connection, models, transaction
from django.db.transaction import TransactionManagementError
from django.utils.safestring import mark_safe
from django.utils.timezone import localtime
from shop import jobs
from shop.models import Order, Parcel, Payment

import seawall

on_postgres = pytest.mark.skipif(connection.vendor != "postgresql", reason="only PostgreSQL")


def run_job(function):
    queue = seawall.Queue("once", seawall.django.store(), retry=seawall.Retry("r", max_attempts=1))
    job = queue.task(name="job")(function).enqueue()
    seawall.Worker(queue).run_until_idle(timeout=30)
    return job


def names():
    return sorted(Order.objects.values_list("name", flat=True).iterator())


def test_a_failed_statement_spoils_nothing(database):
    def repeat():
        for name in "aabb":
            with suppress(IntegrityError):
                Order.objects.create(name=name)
        with suppress(IntegrityError):
            Order.objects.bulk_create([Order(name="x"), Order(name="a")], batch_size=1)
        close_old_connections()
        Order.objects.create(name="c")
        Order.objects.create(name=names()[0])

    assert "IntegrityError" in run_job(repeat).record().error
    assert names() == ["a", "b", "c"]


def test_so_it_does_in_an_async_step(database):
    flow = seawall.Workflow("repeat", seawall.django.store())

    @flow.step
    async def create(ctx):
        for name in "aab":
            with suppress(IntegrityError):
                await Order.objects.acreate(name=name)

    run = flow.start()
    seawall.Worker(flow).run_until_idle(timeout=30)
    assert (run.status, names()) == ("completed", ["a", "b"])


def test_a_jobs_on_commit_callbacks_run_when_its_block_ends(database):
    seen = []

    def job():
        transaction.on_commit(lambda: seen.append("at once"))
        with transaction.atomic(durable=True):
            transaction.on_commit(lambda: seen.append("committed"))
            with suppress(KeyError), transaction.atomic():
                transaction.on_commit(lambda: seen.append("undone"))
                raise KeyError
            seen.append("in the block")
        with transaction.atomic():
            transaction.on_commit(lambda: seen.append("undone"))
            transaction.set_rollback(True)

    assert run_job(job).state == "succeeded"
    assert seen == ["at once", "in the block", "committed"]


@on_postgres
def test_foreign_keys_and_row_locks_need_what_they_need_in_production(database):
    def job():
        with pytest.raises(TransactionManagementError):
            list(Order.objects.select_for_update())
        with pytest.raises(IntegrityError):
            Parcel.objects.create(order_id=-1)
        with pytest.raises(IntegrityError), transaction.atomic():
            Parcel.objects.create(order_id=-1)
        with transaction.atomic():
            Parcel.objects.create(order_id=-2)
            Order.objects.create(pk=-2, name="later")

    assert run_job(job).record().error is None
    assert [each.order_id for each in Parcel.objects.all()] == [-2]


def test_a_jobs_query_on_another_thread_cannot_escape_the_tests_transaction(db):
    limiter = seawall.TimeLimiter("t", timeout_duration=30)
    job = run_job(lambda: limiter(Order.objects.create)(name="escaped"))
    assert "TestCase" in job.record().error


def test_a_transaction_that_a_job_leaves_open_stops_the_worker(db):
    def job():
        transaction.set_autocommit(False)
        Order.objects.create(name="lost")

    with pytest.raises(TransactionManagementError, match="ended with autocommit off"):
        run_job(job)
    assert names() == []


@on_postgres
def test_an_aborted_transaction_stops_the_worker(db, monkeypatch):
    monkeypatch.setattr("seawall.django.shared_connection._ROLLBACK_SECONDS", 0)
    with (
        pytest.raises(TransactionManagementError, match="aborted the test's"),
        transaction.atomic(),
    ):
        run_job(lambda: connection.connection.execute("SELECT 1 / 0"))


@dataclass
class Checkout:
    order: UUID
    total: Decimal
    at: datetime


class Status(models.TextChoices):
    NEW = "new", "New"


def test_djangos_values_fit_their_annotations(db):
    queue = seawall.Queue("values", seawall.django.store())

    @queue.task
    def note(status: str, html: str, size: int): ...

    size = models.IntegerChoices("Size", "SMALL").SMALL
    assert note.enqueue(Status.NEW, mark_safe("<b>"), size).record().args == ["new", "<b>", 1]


def test_a_start_from_a_reloaded_row_is_a_repeat(db):
    flow = seawall.Workflow("payment", seawall.django.store(), input=Checkout)
    flow.step(name="charge")(lambda ctx: None)
    row = Payment.objects.create(pk=str(uuid4()), total=Decimal(20))
    run = flow.start(Checkout(row.pk, row.total, row.created), id=row.pk)
    row.refresh_from_db()
    assert str(row.total) == "20.00"

    assert flow.start(Checkout(row.pk, row.total, localtime(row.created)), id=row.pk) == run
    with pytest.raises(seawall.RunConflict, match=r"another input at \['total'\]\. That"):
        flow.start(Checkout(row.pk, row.total + 1, row.created), id=row.pk)


def test_the_deploy_check_finds_changed_steps_and_writes_nothing(db, monkeypatch):
    def check(*options):
        call_command("check", "--tag", "seawall", *options, stdout=StringIO(), stderr=StringIO())

    store, deploy = seawall.django.store(), ("--deploy", "--database", "default")
    changed = seawall.Workflow("checkout", store)
    changed.step(name="another")(lambda ctx: None)
    monkeypatch.setattr(jobs, "changed", changed, raising=False)
    jobs.checkout.start("a")

    check("--deploy")
    with pytest.raises(CommandError, match=r"seawall\.E005.* has changed under version 1"):
        check(*deploy)
    monkeypatch.delattr(jobs, "changed")
    check(*deploy)
    assert store.read("SELECT workflow FROM {plans}") == [("checkout",)]
