"""The typed keywords that every policy's constructor takes."""

from collections.abc import Mapping
from typing import TypedDict


class PolicyKeywords(TypedDict, total=False):
    event_consumer_buffer_size: int
    tags: Mapping[str, str]


class HealthKeywords(PolicyKeywords, total=False):
    register_health_indicator: bool
    allow_health_indicator_to_fail: bool


class BackoffKeywords(TypedDict, total=False):
    enable_exponential_backoff: bool
    exponential_backoff_multiplier: float
    enable_randomized_wait: bool
    randomized_wait_factor: float
