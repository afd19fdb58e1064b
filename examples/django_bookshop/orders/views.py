from django.db import transaction
from django.forms import modelform_factory
from django.http import JsonResponse
from django.shortcuts import get_object_or_404
from django.views.decorators.http import require_POST

import seawall

from . import supplier, tasks
from .models import Order

OrderForm = modelform_factory(Order, fields=["title", "email"])


@require_POST
@seawall.django.rate_limit("orders", key="client", trusted_proxies=[])
def place_order(request):
    form = OrderForm(request.POST)
    if not form.is_valid():
        return JsonResponse(form.errors, status=400)
    with transaction.atomic():  # The order and its jobs are stored together, or not at all.
        order = form.save()
        tasks.confirm.enqueue(order.pk)
        tasks.ask_for_review.options(delay="14d").enqueue(order.pk)
    return JsonResponse({"order": order.pk}, status=201)


def show_order(request, order_id):
    return JsonResponse({"confirmed": get_object_or_404(Order, pk=order_id).confirmed})


def show_stock(request, title):
    # The middleware answers 504 after a timeout, and 503 while the breaker is open.
    return JsonResponse({"copies": supplier.copies_in_stock(title)})
