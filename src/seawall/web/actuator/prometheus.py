"""The actuator's endpoint that Prometheus scrapes.

It exports the health checks, the queues and workflows in the database, and the policies of all of
the server's processes. `seawall.telemetry` builds the metrics.
"""

from seawall.core.waits import Steps
from seawall.telemetry import samples, sources, store_stats
from seawall.web.actuator.context import ActuatorContext, Route
from seawall.web.actuator.messages import Request, Response
from seawall.web.actuator.visibility import unfiltered


def _prometheus(context: ActuatorContext, request: Request) -> Steps[Response]:
    from seawall.telemetry.prometheus import CONTENT_TYPE, exposition

    report = yield from context.health.collect_report(None, request.loop, sources.CHECK_TIMEOUT)
    found = list(samples.of_health(report))
    if context.stats is not None:
        found += store_stats.samples((yield from context.stats.get())[0])

    def write() -> bytes:
        return exposition((*samples.of_snapshot(context.observer.snapshot()), *found), context.tags)

    return Response((yield from context.run_blocking(write)), CONTENT_TYPE)


ROUTES = [Route("GET", "prometheus", _prometheus, unfiltered)]
