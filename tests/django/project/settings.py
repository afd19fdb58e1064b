"""The project that the tests of `seawall.django` run. `DATABASE` in the environment is JSON."""

import json
import os

import django

SECRET_KEY = "test"
USE_TZ = True
ALLOWED_HOSTS = ["*"]
ROOT_URLCONF = "shop.urls"
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
INSTALLED_APPS = ["seawall.django", "shop", *["django_tasks"] * (django.VERSION < (6, 0))]
MIDDLEWARE = ["django.middleware.csrf.CsrfViewMiddleware", "seawall.django.Middleware"]
DATABASES = {"default": {**json.loads(os.environ["DATABASE"]), "ATOMIC_REQUESTS": True}}
TASKS = {
    "default": {"BACKEND": "seawall.django.Backend", "QUEUES": ["default", "reports"]},
    "brief": {"BACKEND": "seawall.django.Backend", "OPTIONS": {"COMPLETE_BY": 0.05}},
    "crashing": {"BACKEND": "seawall.django.Backend", "OPTIONS": {"LEASE": 2}},
    "patient": {"BACKEND": "seawall.django.Backend", "OPTIONS": {"RETRY": "shop.policies.twice"}},
}
SEAWALL = {
    "CONFIG": {"resilience4j.circuitbreaker.instances.partner.slidingWindowSize": 7},
    "ACTUATOR": {"token": "secret"},
}
