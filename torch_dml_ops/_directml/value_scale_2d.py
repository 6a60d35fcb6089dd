from typing import Any

from torch import Tensor

from .. import _cpu
from .._layout import scaled_dtype
from .._portable.value_scale_2d import beside
from . import descriptors
from .adapter import SHADER_DTYPES, Adapter, words
from .route import or_through, output_like


def _describe(item_size: int, shape: tuple[int, ...], scale: float, *bias: float) -> Any:
    # The descriptor takes 1 or 3 channels. With one bias, any number of them can pass for images.
    *leading, height, width = shape
    planes = leading[0] * leading[1] if len(leading) == 2 else leading[0]
    values = descriptors.tensor(item_size, (planes // len(bias), len(bias), height, width))
    return descriptors.ValueScale2d(values, values, scale, len(bias), descriptors.floats(bias))


def by_shader(
    adapter: Adapter, input: Tensor, scale: Tensor | list[float], bias: Tensor | list[float], output: Tensor
) -> Tensor:
    scale, bias = beside(input, scale).contiguous(), beside(input, bias).contiguous()
    dtypes = SHADER_DTYPES[input.dtype], SHADER_DTYPES[output.dtype]
    constants = output.numel(), *dtypes, input.shape[-2] * input.shape[-1], scale.numel(), bias.numel()
    adapter.run(adapter.shader("value_scale_2d", words(output), (input, output, scale, bias), constants))
    return output


@or_through(_cpu.value_scale_2d)
def value_scale_2d(
    adapter: Adapter, input: Tensor, scale: Tensor | list[float], bias: Tensor | list[float], inverse: bool
) -> Tensor:
    shape = input.shape
    output = output_like(input, shape, scaled_dtype(input.dtype))
    if 0 in shape:
        return output
    input = input.contiguous()
    compiled_in = (
        isinstance(scale, list) and isinstance(bias, list) and len(bias) in (1, 3) and input.is_floating_point()
    )
    if compiled_in and (step := adapter.operator(_describe, (input.itemsize, shape, *scale, *bias), input, output)):
        adapter.run(step)
        return output
    return by_shader(adapter, input, scale, bias, output)
