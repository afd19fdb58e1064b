"""Tasks of `django.tasks`, in a module that no worker discovers."""

import os
import time

import django

import seawall
from shop.models import Order

if django.VERSION >= (6, 0):
    from django import tasks
    from django.tasks import exceptions, signals
else:
    import django_tasks as tasks
    from django_tasks import exceptions, signals  # noqa: F401


class Declined(Exception):
    pass


@tasks.task
def echo(*args, **kwargs):
    return args, kwargs


@tasks.task
async def create(name):
    return (await Order.objects.acreate(name=name)).pk


@tasks.task
def fail():
    raise Declined("no funds")


@tasks.task
def return_no_json():
    return object()


@tasks.task(takes_context=True, backend="patient")
def fail_once(context):
    if context.attempt == 1:
        raise Declined("not yet")
    return context.task_result.id, context.task_result.status, len(context.task_result.errors)


@tasks.task(takes_context=True, backend="crashing")
def die_once(context):
    if context.attempt == 1:
        os._exit(9)


@tasks.task(takes_context=True)
def rejected_once(context):
    if context.attempt == 1:
        raise seawall.BulkheadFull("full", policy="partner")


@tasks.task(backend="brief")
def overrun():
    while seawall.current_job().active:
        time.sleep(0.01)
