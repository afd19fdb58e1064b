"""The *actuator*: an HTTP API with which operators inspect and control a service.

It has the paths and JSON of Spring Boot's actuator and of Resilience4j, and adds queues and
workflows. Start reading at `app.py`. Most other modules declare some endpoints in a list called
`ROUTES`.
"""

from seawall.web.actuator.access import AccessRequest
from seawall.web.actuator.app import Actuator
from seawall.web.actuator.standalone import ActuatorServer

__all__ = ["AccessRequest", "Actuator", "ActuatorServer"]
