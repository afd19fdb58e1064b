"""The URLs of the *actuator*: seawall's HTTP API and dashboard for operators.

Users add `path("actuator/", include("seawall.django.urls"))` to their own URLs.
"""

from django.urls import re_path

from seawall.django.actuator import mark_view, project_actuator

app_name = "seawall"
urlpatterns = [re_path(r"^(?P<path>.*)$", mark_view(), name="actuator")]

# Built with the URLs, so that it records the events that come before its first request.
project_actuator()
