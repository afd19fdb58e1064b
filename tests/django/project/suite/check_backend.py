"""What Django's documentation and its own backends promise about a backend."""

from datetime import timedelta
from io import StringIO

import pytest
from asgiref.sync import async_to_sync
from django.core.management import CommandError, call_command
from django.db import transaction
from django.utils import timezone
from shop import elsewhere
from shop.elsewhere import Declined, create, echo, exceptions, fail, fail_once, signals, tasks
from shop.jobs import pay
from shop.models import Order

import seawall
from seawall.django.discovery import backend_queues


def work(**settings):
    seawall.Worker(*backend_queues(), **settings).run_until_idle(timeout=30)


@pytest.fixture
def heard():
    heard = []

    def receive(sender, signal, task_result, **_):
        heard.append((signal, sender, task_result.status, Order.objects.count()))

    for signal in (signals.task_enqueued, signals.task_started, signals.task_finished):
        signal.connect(receive)
    yield heard


def test_a_task_runs_and_its_result_can_be_read(database, heard):
    before = timezone.now() - timedelta(seconds=1)
    result = echo.using(queue_name="reports", priority=7).enqueue((1, 2), b"x", by={3: None})
    assert (result.status, result.attempts, result.started_at) == ("READY", 0, None)
    assert (result.args, result.kwargs) == ([[1, 2], "x"], {"by": {"3": None}})
    with pytest.raises(ValueError, match="not finished"):
        result.return_value  # noqa: B018

    work()
    result.refresh()

    assert result.return_value == [[[1, 2], "x"], {"by": {"3": None}}]
    assert (result.status, result.attempts, result.errors) == ("SUCCESSFUL", 1, [])
    assert before < result.enqueued_at <= result.started_at <= result.finished_at
    assert result.started_at == result.last_attempted_at
    assert all(result.worker_ids)
    assert async_to_sync(echo.aget_result)(result.id) == result
    assert [(signal, sender, status) for signal, sender, status, _ in heard] == [
        (signals.task_enqueued, seawall.django.Backend, "READY"),
        (signals.task_started, seawall.django.Backend, "RUNNING"),
        (signals.task_finished, seawall.django.Backend, "SUCCESSFUL"),
    ]


def test_an_error_fails_the_task_once_and_is_logged(database, heard, caplog):
    Order.objects.create(name="seen by the receivers")
    result, no_json = fail.enqueue(), elsewhere.return_no_json.enqueue()
    work()
    result.refresh(), no_json.refresh()

    [error] = result.errors
    assert (result.status, result.attempts, error.exception_class) == ("FAILED", 1, Declined)
    assert "no funds" in error.traceback
    assert no_json.errors[0].exception_class is TypeError
    assert [each[2:] for each in heard if each[0] is signals.task_finished] == [("FAILED", 1)] * 2
    logged = [each for each in caplog.records if each.name in ("django.tasks", "django_tasks")]
    assert {each.exc_info[0] for each in logged if each.exc_info} == {Declined, TypeError}


def test_a_retry_keeps_the_earlier_attempt(database):
    result = fail_once.enqueue()
    work()
    result.refresh()
    assert result.return_value == [result.id, "RUNNING", 1]
    assert (result.attempts, [each.exception_class for each in result.errors]) == (2, [Declined])
    assert result.started_at < result.last_attempted_at


def test_a_rejection_comes_back_and_a_timeout_fails(db):
    rejected, late = elsewhere.rejected_once.enqueue(), elsewhere.overrun.enqueue()
    with seawall.Worker(*backend_queues()):
        tasks.default_task_backend.queue().get(rejected.id).result(timeout=30)
        with pytest.raises(seawall.JobFailed):
            tasks.default_task_backend.queue().get(late.id).result(timeout=30)
    late.refresh()
    assert [each.exception_class for each in late.errors] == [seawall.TimeLimitExceeded]


def test_the_worker_command_finds_the_apps_queues_and_the_backends(db):
    result, job = echo.enqueue(), pay.enqueue("nobody")
    call_command("seawall", "worker", "--until-idle")
    assert (echo.get_result(result.id).status, job.state) == ("SUCCESSFUL", "succeeded")


def test_priority_and_run_after_decide_the_order(database):
    later = timezone.now() + timedelta(hours=1)
    deferred = create.using(run_after=later, priority=100).enqueue("later")
    create.using(run_after=timezone.now() - timedelta(hours=1), priority=-100).enqueue("last")
    async_to_sync(create.using(priority=100).aenqueue)("first")
    create.enqueue("second")

    work(concurrency=1)

    assert [each.name for each in Order.objects.order_by("pk")] == ["first", "second", "last"]
    found = create.get_result(deferred.id)
    assert (found.status, found.task) == ("READY", deferred.task)
    job = tasks.default_task_backend.queue().get(deferred.id)
    assert job.record().run_at == pytest.approx(later.timestamp(), abs=0.001)
    job.cancel()
    found.refresh()
    assert (found.status, found.errors[0].exception_class) == ("FAILED", seawall.JobFailed)


def test_a_task_belongs_to_its_transaction(database):
    with transaction.atomic():
        result = echo.enqueue()
        result.refresh()
        transaction.set_rollback(True)
    with pytest.raises(exceptions.TaskResultDoesNotExist):
        result.refresh()


def test_only_its_own_results_are_found(db):
    for missing in ("", "nothing", "\0", "x" * 999, 7, pay.enqueue("a").id, fail_once.enqueue().id):
        with pytest.raises(exceptions.TaskResultDoesNotExist):
            echo.get_result(missing)
    with pytest.raises(exceptions.TaskResultMismatch):
        fail.get_result(echo.enqueue().id)


def test_bad_arguments_store_nothing(db):
    with pytest.raises(TypeError, match="Unsupported type"):
        echo.enqueue(timezone.now())
    with pytest.raises(exceptions.TaskException, match="not valid for backend"):
        echo.using(queue_name="unknown")
    assert tasks.default_task_backend.queue().stats().depth == 0


def test_a_job_can_name_nothing_but_a_task(db):
    queue = tasks.default_task_backend.queue()
    job = queue.tasks["django.tasks"].enqueue("builtins.print", [], {}, None)
    work()
    assert "is not a task" in job.record().error


def test_times_are_naive_without_time_zones(db, settings):
    settings.USE_TZ = False
    result = echo.using(run_after=timezone.now() - timedelta(seconds=1)).enqueue()
    work()
    result.refresh()
    assert abs(timezone.now() - result.finished_at) < timedelta(minutes=5)


def test_a_bad_option_fails_a_check(settings):
    call_command("check", stdout=StringIO())
    settings.TASKS = {"default": {"BACKEND": "seawall.django.Backend", "OPTIONS": {"LEASE": -1}}}
    with pytest.raises(CommandError, match=r"seawall\.E004"):
        call_command("check")
