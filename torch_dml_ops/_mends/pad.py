"""torch-directml's constant pad is wrong if it adds nothing or crops a view, and refuses to do both."""

from torch import Tensor

from .._originals import original


def _pad(input: Tensor, pad: list[int], value: float = 0) -> Tensor:
    if len(pad) % 2 or len(pad) > 2 * input.dim():
        raise RuntimeError(f"pad must hold two numbers for each of the last axes of {list(input.shape)}, not {pad}")
    for axis, (before, after) in enumerate(zip(pad[::2], pad[1::2], strict=True), 1):
        if before < 0 or after < 0:
            input = input.narrow(-axis, max(-before, 0), input.shape[-axis] + min(before, 0) + min(after, 0))
    if max(pad, default=0) <= 0:
        return input.clone()
    return original("aten::constant_pad_nd")(input, [max(each, 0) for each in pad], value)


KERNELS = {"aten::constant_pad_nd": _pad}
