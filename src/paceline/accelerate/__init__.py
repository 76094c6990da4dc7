"""`Accelerator`, in place of the one in Accelerate. See docs/accelerate.md."""

from paceline.adapters.versions import require

require("accelerate", "accelerate")

from paceline.accelerate.accelerator import Accelerator  # noqa: E402

__all__ = ["Accelerator"]
