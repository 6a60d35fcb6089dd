"""torch-directml's constant pad is wrong if it adds nothing or crops a view, and reuses an earlier call's value."""

from torch import Tensor

from .._originals import original


def _pad(input: Tensor, pad: list[int], value: float = 0) -> Tensor:
    if len(pad) % 2 or len(pad) > 2 * input.dim():
        raise RuntimeError(f"pad must hold two numbers for each of the last axes of {list(input.shape)}, not {pad}")
    shape, middle = list(input.shape), [slice(None)] * input.dim()
    for axis, (before, after) in enumerate(zip(pad[::2], pad[1::2], strict=True), 1):
        if before < 0 or after < 0:
            input = input.narrow(-axis, max(-before, 0), shape[-axis] + min(before, 0) + min(after, 0))
        shape[-axis] += before + after
        middle[-axis] = slice(max(before, 0), shape[-axis] - max(after, 0))
    if max(pad, default=0) <= 0:
        return input.clone()
    if value == 0 and input.numel():
        return original("aten::constant_pad_nd")(input, [max(each, 0) for each in pad], value)
    padded = input.new_empty(shape).fill_(value)
    padded[tuple(middle)] = input
    return padded


KERNELS = {"aten::constant_pad_nd": _pad}
