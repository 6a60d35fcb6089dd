"""Attention, and the fused forms that nn.MultiheadAttention and nn.TransformerEncoderLayer take for inference."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..envelope import Envelope
from ..rule import CPUS, Rule
from ..tensors import require

aten = torch.ops.aten
_KEY_PADDING = 1  # a mask_type


def _attention(*args: Any, **options: Any) -> tuple[Tensor, ...]:
    """torch's composition, with float16 widened as in the fused kernels of the CPU and CUDA."""
    wide = [each.float() if getattr(each, "dtype", None) is torch.float16 else each for each in args]
    require(all(each.dtype is args[0].dtype for each in args[:3]))
    results = aten._scaled_dot_product_attention_math.default.decompose(*wide, **options)
    return tuple(each.to(args[0].dtype) for each in results)


def _split_heads(qkv: Tensor, bias: Tensor, heads: int) -> tuple[Tensor, ...]:
    queries, keys, values = (qkv + bias).unflatten(-1, (3, heads, -1)).permute(2, 0, 3, 1, 4).contiguous()
    return queries / math.sqrt(queries.shape[-1]), keys, values


def _masked_softmax(scores: Tensor, mask: Tensor, dim: int | None = None, mask_type: int | None = None) -> Tensor:
    require(mask.dtype is torch.bool)
    if mask.dim() == 2 and scores.dim() == 4 and mask_type == _KEY_PADDING:
        mask = mask[:, None, None]
    return scores.masked_fill(mask, -math.inf).softmax(-1 if dim is None else dim)


def _activated_product(
    bias: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1, use_gelu: bool = False
) -> Tensor:
    return (F.gelu if use_gelu else F.relu)(torch.addmm(bias, a, b, beta=beta, alpha=alpha))


RULES = [
    Rule(
        aten._scaled_dot_product_attention_math.default,
        stock=Envelope(strided=["query", "key", "value", "attn_mask"]),
        instead=_attention,
        takes_float64=True,
        why="Rounds the scores to float16, where they can also overflow",
    ),
    Rule(
        [aten._native_multi_head_attention.default, aten._transformer_encoder_layer_fwd.default],
        borrowed=CPUS,
        why="Has no kernel",
    ),
    Rule(aten._transform_bias_rescale_qkv.default, instead=_split_heads, why="Has no kernel"),
    Rule(aten._masked_softmax.default, instead=_masked_softmax, why="Has no kernel"),
    Rule([aten._addmm_activation.default, aten._addmm_activation.out], instead=_activated_product, why="Has no kernel"),
]
