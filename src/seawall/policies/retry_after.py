"""Moved to `seawall.core.classify`."""

from seawall.core.classify import seconds_asked as seconds_asked
