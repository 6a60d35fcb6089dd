"""The fused forms that nn.MultiheadAttention and nn.TransformerEncoderLayer take for inference."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ..rule import CPUS, Rule
from ..tensors import require

aten = torch.ops.aten
_KEY_PADDING = 1  # a mask_type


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
        [aten._native_multi_head_attention.default, aten._transformer_encoder_layer_fwd.default],
        borrowed=CPUS,
        why="Has no kernel",
    ),
    Rule(aten._transform_bias_rescale_qkv.default, instead=_split_heads, why="Has no kernel"),
    Rule(aten._masked_softmax.default, instead=_masked_softmax, why="Has no kernel"),
    Rule([aten._addmm_activation.default, aten._addmm_activation.out], instead=_activated_product, why="Has no kernel"),
]
