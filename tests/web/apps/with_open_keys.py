"""An actuator whose every process has opened a breaker for a key of its own."""

import os

from service import actuator, registry

registry.circuit_breaker("pay").for_key(os.getpid()).transition_to("OPEN")
app = actuator.wsgi
