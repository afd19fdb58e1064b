"""Keyword arguments that several policies share, declared for type checkers.

A policy's constructor takes `**settings: Unpack[...Keywords]`, so that editors can complete and
check the names. Each policy's `Keywords` class extends these. They do nothing at run time.
"""

from collections.abc import Mapping
from typing import TypedDict


class PolicyKeywords(TypedDict, total=False):
    """The keywords of every policy."""

    event_consumer_buffer_size: int
    tags: Mapping[str, str]


class HealthKeywords(PolicyKeywords, total=False):
    """The keywords of a policy that can be a health indicator."""

    register_health_indicator: bool
    allow_health_indicator_to_fail: bool


class BackoffKeywords(TypedDict, total=False):
    """The keywords for exponential and randomized waits."""

    enable_exponential_backoff: bool
    exponential_backoff_multiplier: float
    enable_randomized_wait: bool
    randomized_wait_factor: float
