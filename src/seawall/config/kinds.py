"""The keys that come before and after a kind's section: `<root>.<section>.instances.<name>`."""

ROOTS = ("resilience4j", "seawall")
INSTANCE_SECTIONS = ("instances", "backends", "limiters")
