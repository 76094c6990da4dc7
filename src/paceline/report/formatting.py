"""Numbers, times and sizes as people read them."""

from datetime import UTC, datetime


def number(value: float) -> str:
    """Four significant digits, or from 1,000 on a whole number with commas."""
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:.4g}"


def rate(value: float) -> str:
    """As `number`, rounded to three significant digits."""
    return number(float(f"{value:.3g}"))


def counted(count: int, noun: str) -> str:
    """Such as "1 step" or "1,200 steps"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def percent(share: float) -> str:
    """Such as "25%" for 0.25."""
    return f"{share:.0%}"


def duration(seconds: float) -> str:
    """Such as "12 ms", "3.5 s" or "2 h 5 min"."""
    if seconds < 0.9995:
        return f"{seconds * 1000:.3g} ms" if seconds else "0 s"
    if seconds < 99.95:
        return f"{seconds:.3g} s"
    whole = round(seconds)
    parts = [(whole // 86400, "d"), (whole // 3600 % 24, "h"), (whole // 60 % 60, "min"), (whole % 60, "s")]
    first = next(at for at, (count, _) in enumerate(parts) if count)
    return " ".join(f"{count} {unit}" for count, unit in parts[first : first + 2] if count)


def size(count: float) -> str:
    """A count of bytes in decimal units, such as "1.5 MB"."""
    count = min(max(count, 0), 1e30)
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{rate(count)} TB"


def date(seconds: float) -> str:
    """A Unix time in UTC, or "unknown" if it is out of range."""
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%d %H:%M:%S} UTC" if 0 <= seconds <= 1e11 else "unknown"
