"""What follows from a step's figures. The coordinator, and each worker under a plan, decide by these."""

import math

MAX_SKIPPED_IN_A_ROW = 100


def clipping_scale(norm: float, clip_norm: float | None) -> float:
    """As torch.nn.utils.clip_grad_norm_."""
    return 1.0 if clip_norm is None else min(1.0, clip_norm / (norm + 1e-6))


def judge(squares: float | None, clip_norm: float | None) -> tuple[float | None, float, bool]:
    """The sum's norm if that was measured, what to multiply the sum by, and whether it is finite."""
    if squares is None:
        return None, 1.0, True
    norm = math.sqrt(squares)
    is_finite = math.isfinite(norm)
    return norm, clipping_scale(norm, clip_norm) if is_finite else 1.0, is_finite


def exceeds(limits: tuple[float, float] | None, loss: float, norm: float | None) -> bool:
    """Whether a finite update is to be skipped for its loss or its norm."""
    return limits is not None and (loss > limits[0] or (norm or 0.0) > limits[1])


def has_repeats(draws: list[int]) -> bool:
    """Whether two workers drew from the same state of a generator."""
    return len(set(draws)) < len(draws)
