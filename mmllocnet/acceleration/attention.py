"""Multi-head self-attention of one image, by the fastest kernel for the CPU."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .int16_attention import compute_int16_attention, has_fast_int16
from .precision import is_cpu_bf16_autocast

# Few enough that their attention weights stay in the core's cache.
_QUERY_CHUNK_SIZE = 384


def compute_attention(qkv: Tensor, head_count: int) -> Tensor:
    """``(N, 3 * C)`` queries, keys and values of N tokens to ``(N, C)``, in reduced precision."""
    heads = qkv.unflatten(1, (3, head_count, -1))
    if is_cpu_bf16_autocast(qkv):
        return _compute_bf16_attention(heads.bfloat16())
    if has_fast_int16(heads.shape[3]):
        return compute_int16_attention(heads)
    query, key, value = heads.permute(1, 2, 0, 3)[:, None]
    return F.scaled_dot_product_attention(query, key, value)[0].transpose(0, 1).flatten(1)


def _compute_bf16_attention(heads: Tensor) -> Tensor:
    """One head at a time: torch's fused kernel and batched products run at float32's speed."""
    outputs = []
    for query, key, value in heads.permute(2, 1, 0, 3):
        key, value = key.contiguous(), value.contiguous()
        chunks = (query * query.shape[1] ** -0.5).tensor_split(-(-len(query) // _QUERY_CHUNK_SIZE))
        outputs.append(torch.cat([F.linear(chunk, key).softmax(1) @ value for chunk in chunks]))
    return torch.cat(outputs, 1)
