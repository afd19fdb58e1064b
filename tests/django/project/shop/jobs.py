from django.db import connection, transaction

import seawall
from shop.models import Order

orders = seawall.Queue("orders", seawall.django.store())
checkout = seawall.Workflow("checkout", seawall.django.store())
limiter = seawall.RateLimiter(
    "partner",
    limit_for_period=1000,
    limit_refresh_period=1,
    store=seawall.django.store(),
    store_timeout=30,
)


@orders.task
def pay(name):
    return Order.objects.filter(name=name).update(paid=True)


@orders.task
async def pay_async(name):
    await pay.enqueue_async("nobody")
    return await Order.objects.filter(name=name).aupdate(paid=True)


@orders.task
def change_its_mind(name):
    for _ in range(5):
        with transaction.atomic():
            Order.objects.create(name=name)
            pay.enqueue(name)
            transaction.set_rollback(True)


delivery = seawall.Workflow("delivery", seawall.django.store())


@delivery.step(signal="arrived")
def sign(ctx):
    return ctx.signal


refund = seawall.Workflow("refund", seawall.django.store())


@refund.step(approval="manager")
def pay_back(ctx):
    return ctx.signal


@orders.task(isolation="process")
def name_the_database():
    return str(connection.settings_dict["NAME"])


@checkout.step
def charge(ctx):
    return pay(ctx.input)
