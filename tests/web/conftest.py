from contextlib import ExitStack

import pytest

from seawall.core.gate import Gate
from seawall.core.kinds import PolicyKind
from seawall.core.policy import Policy, PolicySettings
from seawall.policies.kinds import register_kind
from tests.web.servers import Service


@pytest.fixture
def start(tmp_path):
    """Takes the command of a server, and returns its `Service`."""
    with ExitStack() as stack:
        yield lambda *arguments, **options: Service(tmp_path, stack, *arguments, **options)


@pytest.fixture
def add_gate():
    """Registers a user's kind of policy, and adds one policy of it to a registry."""

    def add(registry, kind, metrics=None, **declaration):
        class UserGate(Policy, Gate):
            settings_type = PolicySettings

        UserGate.kind, UserGate.metrics = kind, metrics
        stack.callback(register_kind(PolicyKind(UserGate, order=0, **declaration)))
        return registry.add(UserGate("own", None, {}))

    with ExitStack() as stack:
        yield add
