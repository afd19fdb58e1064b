"""Numbers and durations as text, for what operators read."""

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
