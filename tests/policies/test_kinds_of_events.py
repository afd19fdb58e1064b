"""Traces and the history of events leave out exactly what every successful call emits."""

from seawall import events


def test_which_events_are_routine():
    routine = {name for name in events.__all__ if getattr(getattr(events, name), "routine", False)}

    assert routine == {
        *("AdaptiveBulkheadCallPermitted", "AdaptiveBulkheadCallFinished"),
        *("BulkheadCallPermitted", "BulkheadCallFinished"),
        *("CircuitBreakerSuccess", "RateLimiterSuccessfulAcquire", "TimeLimiterSuccess"),
        *("JobEnqueued", "JobSucceeded", "RunCompleted", "StepSucceeded"),
    }
