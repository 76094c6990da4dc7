"""Turns a source's tensor into the value of one of the model's, or says why it does not fit."""

from torch import Tensor, nn

from paceline.checkpoint.warm_start.options import AxisOrder
from paceline.errors import MismatchError

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
KERNEL_LAYERS = (nn.Linear, *_CONVOLUTIONS, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


def from_kernel(kernel: Tensor, layer: nn.Module | None = None) -> Tensor:
    """TensorFlow's [*window, in, out] as PyTorch's [out, in, *window]. A dense kernel has no window."""
    if kernel.ndim < 2:
        return kernel
    if isinstance(layer, _CONVOLUTIONS) and layer.groups == layer.in_channels == kernel.shape[-2]:
        kernel = kernel.flatten(-2).unsqueeze(-2)  # depthwise: [*window, in, multiplier]
    return kernel.permute(-1, -2, *range(kernel.ndim - 2))


def permuted(old: Tensor, order: AxisOrder, what: str) -> Tensor:
    """`old` with its axes in `order`. `what` names the tensor in the error, if the number of axes differs."""
    if len(order) != old.ndim:
        raise MismatchError(
            f"Cannot warm start {what}: transpose gives the order {order}, but the source has the shape "
            f"{list(old.shape)}. Give an order of {old.ndim} axes, or a pattern that leaves this tensor out."
        )
    return old.permute(order)


def fitted(old: Tensor, fresh: Tensor, rows: Tensor | None, what: str, is_transposed: bool) -> Tensor:
    """`old`, with its rows rearranged if `rows` is given, once it is known that `fresh.copy_` will take it."""
    if old.is_quantized or old.is_meta or _kind(old) != _kind(fresh):
        held = "no values" if old.is_meta else old.dtype
        raise MismatchError(
            f"Cannot warm start {what}: the model has {fresh.dtype} and the source {held}. Exclude it, or convert it."
        )
    old = old.to_dense()
    same = slice(0 if rows is None else 1, None)
    if old.ndim != fresh.ndim or old.shape[same] != fresh.shape[same]:
        raise MismatchError(
            f"Cannot warm start {what}: the model has the shape {list(fresh.shape)} and the source "
            f"{list(old.shape)}{', once transposed' * is_transposed}. {_remedy(old, fresh, is_transposed)}"
        )
    if rows is None:
        return old
    check_rows(rows, len(old) if old.ndim else 0, fresh.shape, what)
    value, taken = fresh.detach().to("cpu", copy=True), rows >= 0
    value[taken] = old[rows[taken]].to(value.dtype)
    return value


def check_rows(rows: Tensor, available: int, shape: tuple[int, ...], what: str) -> None:
    """Raises unless `rows` has a number for each row of `shape`, and each is below `available`."""
    if not shape or len(rows) != shape[0]:
        raise MismatchError(
            f"Cannot warm start {what}: rows has {len(rows)} numbers, but the model has the shape "
            f"{list(shape)}. Give one for each of the model's rows, with -1 for a row that stays fresh."
        )
    if (last := int(rows.max())) >= available:
        raise MismatchError(
            f"Cannot warm start {what}: rows names row {last}, but the source has {available} rows. "
            f"Use numbers from 0 to {available - 1}, or -1 for a row that stays fresh."
        )


def _kind(tensor: Tensor) -> tuple[bool, bool]:
    return tensor.is_floating_point(), tensor.is_complex()


def _remedy(old: Tensor, fresh: Tensor, is_transposed: bool) -> str:
    if old.ndim == fresh.ndim > 0 and old.shape[1:] == fresh.shape[1:]:
        return "Say with `rows` which rows to take, or leave it out with `exclude`."
    if sorted(old.shape) == sorted(fresh.shape):
        if is_transposed:
            return f"Give its order of axes in `transpose`, where {tuple(range(old.ndim))} leaves it as it is."
        return "Its axes seem to be in another order: name it in `transpose`."
    return "Leave it out with `exclude`, or build the layer with the source's sizes."
