"""The endpoint that Prometheus scrapes."""

from seawall.core.waiting import Steps
from seawall.telemetry import durable, samples, sources
from seawall.web.actuator.context import Context, Route
from seawall.web.actuator.messages import Reply, Request
from seawall.web.actuator.visibility import unfiltered


def _prometheus(context: Context, request: Request) -> Steps[Reply]:
    from seawall.telemetry.prometheus import CONTENT_TYPE, exposition

    report = yield from context.health._report(None, request.loop, sources.CHECK_PATIENCE)
    found = list(samples.of_health(report))
    if context.contents is not None:
        found += durable.samples((yield from context.contents.get())[0])

    def write() -> bytes:
        return exposition((*samples.of_survey(context.observer.survey()), *found), context.tags)

    return Reply((yield from context.off_the_loop(write)), CONTENT_TYPE)


ROUTES = [Route("GET", "prometheus", _prometheus, unfiltered)]
