"""torch.autocast on DirectML, by CUDA's lists of operators. The kernels are in csrc/directml/autocast.cpp."""

from enum import IntEnum
from functools import wraps
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch.amp import GradScaler

from .._directml.runtime import dispatch
from .._directml.runtime.bridge import owns
from .._registry import overload
from .rules import table
from .storage import DEVICE_TYPE

_KEY = DispatchKey.AutocastPrivateUse1  # type: ignore[attr-defined]
_has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key


class Policy(IntEnum):
    KEEP = 0  # it only hides autocast from the calls that the operator's kernel makes
    FLOAT16 = 1
    FLOAT32 = 2  # unless the caller gives a `dtype`
    WIDEST = 3
    FLOAT32_INSIDE = 4  # and the results get the first argument's dtype


# Every other operator that CUDA casts gets float32.
_NAMES = {
    Policy.FLOAT16: """
        _convolution convolution conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d conv_transpose3d prelu
        addmm addmv addr addbmm baddbmm bmm mm mv matmul linear einsum chain_matmul linalg_multi_dot linalg_vecdot
        lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell _thnn_fused_lstm_cell _thnn_fused_gru_cell
        scaled_dot_product_attention _scaled_dot_product_flash_attention _cudnn_rnn cudnn_convolution
        cudnn_convolution_transpose
    """,
    Policy.WIDEST: "addcdiv addcmul atan2 bilinear cross dot vdot grid_sampler index_put scatter_add tensordot",
    Policy.FLOAT32_INSIDE: "deform_conv2d ps_roi_align ps_roi_pool",
    Policy.KEEP: "roi_align roi_pool",  # ours add in float32 without a copy
}
# CUDA casts these where they call cuDNN.
_RECURRENT = [f"aten::{name}.{form}" for name in ("lstm", "gru", "rnn_tanh", "rnn_relu") for form in ("input", "data")]


def policies() -> dict[str, Policy]:
    """By operator. All others pass autocast by, at no cost."""
    names = torch._C._dispatch_get_all_op_names()
    listed = {name: policy for policy, text in _NAMES.items() for name in text.split()}
    in_python = [op.name() for op, rule in table().items() if not rule.view and not rule.borrowed]
    result = dict.fromkeys([*in_python, *(name for name in names if name.startswith("dml::"))], Policy.KEEP)
    for name in names:
        space, _, stem = name.partition(".")[0].partition("::")
        if space in ("aten", "torchvision", "dml") and _has_kernel(name, "AutocastCUDA"):
            result[name] = listed.get(stem, Policy.FLOAT32)
    return result | dict.fromkeys(_RECURRENT, Policy.FLOAT16)


def _install_kernel(name: str, policy: Policy) -> None:
    op = overload(name)
    arguments = [each.name for each in op._schema.arguments]
    if any("Tensor" in str(each.type) for each in op._schema.arguments):
        fields = dispatch.Autocast(
            policy=policy,
            arguments=len(arguments),
            results=len(op._schema.returns),
            dtype=arguments.index("dtype") if "dtype" in arguments else -1,
        )
        dispatch.put_kernel(name, _KEY, dispatch.native_kernel(fields))


def _may_fuse_attention() -> bool:
    """nn's attention layers leave their fused forms under autocast, but ask only about CUDA's."""
    if not torch.jit.is_scripting():
        return torch.backends.mha._is_fastpath_enabled and not torch.is_autocast_enabled(DEVICE_TYPE)
    return True


class _Scale(Tensor):
    """GradScaler inverts its scale in float64, which DirectML lacks. float32 inverts a power of two exactly."""

    __torch_function__: Any = torch._C._disabled_torch_function_impl

    def double(self) -> Tensor:
        return self


_unscale_ = GradScaler.unscale_


@wraps(_unscale_)
def _unscale_in_float32(self: GradScaler, optimizer: torch.optim.Optimizer) -> None:
    scale = getattr(self, "_scale", None)
    if scale is None or not owns(scale):
        return _unscale_(self, optimizer)
    try:
        self._scale = scale.as_subclass(_Scale)
        return _unscale_(self, optimizer)
    finally:
        self._scale = scale


_fallback = torch._C._dispatch_library("IMPL", "_", _KEY.name)


def install_kernels(*namespaces: str) -> None:
    for name, policy in policies().items():
        if name.startswith(namespaces):
            _install_kernel(name, policy)


def install() -> None:
    if not torch._C._dispatch_has_backend_fallback(_KEY):
        _fallback.fallback_fallthrough()
    install_kernels("aten::", "dml::")
    torch.backends.mha.get_fastpath_enabled = _may_fuse_attention
    GradScaler.unscale_ = _unscale_in_float32  # type: ignore[method-assign]
