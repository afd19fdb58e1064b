from django.db import transaction
from django.http import HttpResponse
from django.urls import include, path

import seawall
from shop.jobs import pay
from shop.models import Order


def order(request, name):
    Order.objects.create(name=name)
    pay.enqueue(name)
    if name == "rejected":
        raise seawall.CallNotPermitted("open", policy="partner", retry_after=2.5)
    if name == "bug":
        raise KeyError(name)
    return HttpResponse()


per_user = seawall.django.rate_limit(
    seawall.RateLimiter("user", limit_for_period=1, limit_refresh_period="1h", timeout_duration=0),
    key=lambda request: request.raw["django.request"].GET["user"],
)


@per_user
def limited(request):
    return HttpResponse()


@transaction.non_atomic_requests
@per_user
async def limited_async(request):
    return HttpResponse()


urlpatterns = [
    path("limited", limited),
    path("limited-async", limited_async),
    path("orders/<name>", order),
    path("ops/", include("seawall.django.urls")),
]
