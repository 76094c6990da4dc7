"""Refuses a framework's version that the adapter was not written for, since each overrides private methods."""

from importlib.metadata import PackageNotFoundError, version

SUPPORTED = {"transformers": ((5, 27), (5, 28)), "accelerate": ((1, 16), (1, 17)), "lightning": ((2, 6), (2, 7))}
"""From the first, and below the second. The extras in pyproject.toml say the same."""


def require(package: str, extra: str) -> None:
    """Raises ImportError unless a supported version is installed."""
    least, beyond = SUPPORTED[package]
    try:
        found = version(package)
    except PackageNotFoundError:
        found = ""
    if not least <= tuple(int(part) for part in found.split(".")[:2] if part.isdecimal()) < beyond:
        has = f"{package} {found} is installed" if found else "it is not installed"
        raise ImportError(
            f"paceline.{extra} needs {package} {least[0]}.{least[1]}, and {has}. "
            f'Run `pip install ".[{extra}]"` in a clone of Paceline, which has the right version.'
        )
