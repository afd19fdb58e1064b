import gc
import os

import pytest

from seawall import Registry
from seawall.config.gc_pause import collector_paused
from tests.support.configs import config, listed, refusal


@pytest.mark.parametrize("switch", [gc.disable, gc.enable])
def test_loading_leaves_the_collector_as_it_found_it(switch):
    switch()
    try:
        Registry(config(retry=listed(pay={})))
        refusal(Registry, "missing.yml")
        assert gc.isenabled() == (switch is gc.enable)
    finally:
        gc.enable()


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_child_that_is_forked_during_a_load_collects():
    with collector_paused():
        assert not gc.isenabled()
        if not (child := os.fork()):
            os._exit(0 if gc.isenabled() else 1)

    assert os.waitpid(child, 0)[1] == 0
