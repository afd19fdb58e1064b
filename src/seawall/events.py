"""Every event class. Pass them to `subscribe` to choose what a listener hears."""

from seawall.core.events.base import Event as Event
from seawall.core.events.config import *
from seawall.core.events.election import *
from seawall.core.events.health import *
from seawall.core.events.overload import *
from seawall.core.events.policies import *
from seawall.core.events.queue import *
from seawall.core.events.stores import *
from seawall.core.events.workflow import *
