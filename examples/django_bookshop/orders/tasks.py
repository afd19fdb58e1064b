"""`manage.py seawall worker` finds this module by its name."""

from django.core.mail import send_mail

import seawall

from .models import Order

emails = seawall.Queue("emails", seawall.django.store())


@emails.task
def confirm(order_id: int) -> None:
    order = Order.objects.get(pk=order_id)
    send_mail("Your order", f"{order.title} is on its way.", "shop@example.org", [order.email])
    Order.objects.filter(pk=order_id).update(confirmed=True)


@emails.task
def ask_for_review(order_id: int) -> None:
    order = Order.objects.get(pk=order_id)
    send_mail("Your review", f"How was {order.title}?", "shop@example.org", [order.email])
