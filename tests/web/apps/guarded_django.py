"""A Django site behind the middleware, as WSGI and as ASGI."""

import json

from django.conf import settings
from django.core.asgi import get_asgi_application
from django.core.wsgi import get_wsgi_application
from django.http import HttpResponse, JsonResponse, StreamingHttpResponse
from django.urls import path

import seawall
from seawall.web import ASGIMiddleware, Limit, WSGIMiddleware

settings.configure(ROOT_URLCONF=__name__, ALLOWED_HOSTS=["*"], SECRET_KEY="test")
breaker, bulkhead = seawall.CircuitBreaker("site"), seawall.Bulkhead("site")
# The next permit is always within the 5 s that a call waits by default.
limiter = seawall.RateLimiter("api", limit_for_period=1, limit_refresh_period="4s")
limits = bulkhead, breaker, Limit(limiter, path="/limited")


def counts(request):
    metrics = breaker.metrics
    running = 25 - bulkhead.metrics.available_concurrent_calls
    return JsonResponse([running, metrics.successful_calls, metrics.failed_calls], safe=False)


def download(request):
    return StreamingHttpResponse(bytes(2**16) for _ in range(500))


urlpatterns = [
    path("counts", counts),
    path("upload", lambda request: HttpResponse(json.dumps(json.loads(request.body)))),
    path("form", lambda request: HttpResponse(request.FILES["file"].name)),
    path("bug", lambda request: request.body and 1 / 0),
    path("download", download),
    path("limited", lambda request: HttpResponse()),
]
wsgi = WSGIMiddleware(get_wsgi_application(), *limits, exempt="/counts")
asgi = ASGIMiddleware(get_asgi_application(), *limits, exempt="/counts")
