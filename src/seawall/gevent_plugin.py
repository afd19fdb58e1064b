"""The entry point that gevent calls after `monkey.patch_all()`. It imports nothing."""

import sys


def after_patch(event: object) -> None:
    """Adapt the parts of seawall that were imported before the patch, if there are any."""
    if (patching := sys.modules.get("seawall.core.gevent_patch")) is not None:
        patching.adapt()
