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


urlpatterns = [path("orders/<name>", order), path("ops/", include("seawall.django.urls"))]
