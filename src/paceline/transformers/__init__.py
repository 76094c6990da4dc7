"""`Trainer`, in place of the one in transformers. See docs/transformers.md."""

from paceline.adapters.versions import require

require("transformers", "transformers")
require("accelerate", "transformers")

from paceline.transformers.trainer import Trainer  # noqa: E402

__all__ = ["Trainer"]
