"""HTTP endpoints for operators, with the paths and JSON of Spring Boot and Resilience4j."""

from seawall.web.actuator.access import AccessRequest
from seawall.web.actuator.app import Actuator
from seawall.web.actuator.standalone import ActuatorServer

__all__ = ["AccessRequest", "Actuator", "ActuatorServer"]
