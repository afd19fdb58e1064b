"""Formats numbers, durations and names for people: in errors, logs, the CLI and the dashboard."""

from collections.abc import Iterable

_UNITS = (("d", 86_400), ("h", 3600), ("m", 60), ("s", 1))


def rough_duration(seconds: float) -> str:
    """Format a duration in at most two units: `45s`, `3m 20s`, `2d 4h`."""
    left, parts = max(int(seconds), 0), list[str]()
    for unit, size in _UNITS:
        amount, left = divmod(left, size)
        if amount or parts:
            parts.append(f"{amount}{unit}" if amount else "")
    return " ".join(parts[:2]).strip() or "0s"


def counted(number: int, noun: str, *, at_least: bool = False) -> str:
    """Format a count with its noun: `1 job`, `1,049 jobs`, or `10,000+ jobs` for a lower bound."""
    return f"{number:,}{'+' * at_least} {noun}{'s' * (number != 1 or at_least)}"


def printable(text: str) -> str:
    """Escape control characters, which could forge a log line or control a terminal."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def shortened(text: str, max_length: int) -> str:
    """Return `text`, cut to `max_length` characters with an ellipsis if it is longer."""
    return text if len(text) <= max_length else text[: max_length - 1] + "…"


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """Return ` Did you mean 'x'?` for the name in `known` that is most like `name`, or nothing."""
    import difflib

    near = difflib.get_close_matches(name, known, n=1)
    return f" Did you mean {near[0]!r}?" if near else ""
