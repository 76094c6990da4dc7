"""`PacelineStrategy`, for `lightning.Trainer(strategy=...)`. See docs/lightning.md."""

from paceline.adapters.versions import require

require("lightning", "lightning")

from paceline.lightning.strategy import PacelineStrategy  # noqa: E402

__all__ = ["PacelineStrategy"]
