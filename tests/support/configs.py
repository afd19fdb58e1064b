"""Short ways to write a configuration, and to read an error about one."""

import pytest

from seawall import ConfigError


def config(**sections):
    return {"resilience4j": sections}


def listed(**instances):
    return {"instances": instances}


def refusal(fn, *args, **kwargs):
    """The message of the `ConfigError` that the call raises."""
    with pytest.raises(ConfigError) as caught:
        fn(*args, **kwargs)
    return str(caught.value)
