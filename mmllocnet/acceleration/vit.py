"""CPU inference paths for timm's vision transformers."""

from typing import Any, cast

import torch
from timm.layers import Mlp
from timm.models.vision_transformer import Attention, Block, VisionTransformer
from torch import Tensor, nn

from .attention import compute_attention
from .int8_linear import HADAMARD_SIZE, Int8Linear
from .precision import is_cpu_bf16_autocast
from .weight_cache import get_converted_weights

# The number of tokens whose hidden activations are held at a time. Larger buffers are returned
# to the system after each call, and their page faults cost a quarter of the MLP's time.
_MLP_CHUNK_SIZE = 400
_MAX_CACHED_GRIDS = 16


def _has_options(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether a call passes ``attn_mask`` or ``is_causal``, which only timm's forward handles."""
    return any(value is not None and value is not False for value in (*args, *kwargs.values()))


def has_frozen_positions(module: Any) -> bool:
    """Whether ``module`` is a frozen transformer that resamples its position embedding."""
    return (
        type(module) is VisionTransformer
        and module.dynamic_img_size
        and not module.pos_drop.p
        and not any(parameter.requires_grad for parameter in module.parameters())
    )


class CachedPositionTransformer(VisionTransformer):
    """A frozen transformer that resamples its position embedding once for each grid of patches."""

    def _pos_embed(self, x: Tensor) -> Tensor:
        if torch.is_grad_enabled() and any(p.requires_grad for p in self.parameters(False)):
            return super()._pos_embed(x)
        cache = get_converted_weights(self, CachedPositionTransformer._create_cache)
        if (embedding := cache.get(x.shape[1:])) is None:
            if len(cache) >= _MAX_CACHED_GRIDS:
                cache.clear()
            embedding = cache[x.shape[1:]] = super()._pos_embed(x.new_zeros(1, *x.shape[1:]))
        tokens = embedding.repeat(len(x), 1, 1)
        tokens[:, self.num_prefix_tokens :] += x.flatten(1, 2)
        return tokens

    def _create_cache(self) -> dict[torch.Size, Tensor]:
        return {}


def is_plain_attention(module: Any) -> bool:
    """Whether ``module`` is timm's attention without extra normalisation or a gate."""
    extras = (getattr(module, name, None) for name in ('q_norm', 'k_norm', 'norm', 'gate'))
    return type(module) in (Attention, HeadwiseAttention) and all(
        extra is None or isinstance(extra, nn.Identity) for extra in extras
    )


class HeadwiseAttention(Attention):
    """timm's attention through :func:`compute_attention`, for bfloat16 inference on a CPU."""

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if self.training or _has_options(args, kwargs) or not is_cpu_bf16_autocast(x):
            return super().forward(x, *args, **kwargs)
        return self.proj(torch.stack([compute_attention(y, self.num_heads) for y in self.qkv(x)]))


def is_quantizable_block(module: Any) -> bool:
    """Whether :class:`Int8Block` computes the same function as ``module``."""
    if type(module) is not Block or type(module.mlp) is not Mlp:
        return False
    norms = module.norm1, module.norm2
    linears = [layer for layer in module.modules() if isinstance(layer, nn.Linear)]
    return (
        is_plain_attention(module.attn)
        and isinstance(module.mlp.norm, nn.Identity)
        and all(isinstance(norm, nn.LayerNorm) and norm.bias is not None for norm in norms)
        and all(layer.in_features % HADAMARD_SIZE == 0 for layer in linears)
        and all(p.dtype == torch.float32 and not p.requires_grad for p in module.parameters())
    )


class Int8Block(Block):
    """A frozen transformer block whose four linear layers run in int8 on a CPU."""

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if not x.is_cpu or _has_options(args, kwargs) or self._needs_float_path(x):
            return super().forward(x, *args, **kwargs)
        qkv, proj, fc1, fc2 = get_converted_weights(self, Int8Block._quantize_layers)
        output = x.detach().to(torch.float32, memory_format=torch.contiguous_format, copy=True)
        head_count = cast(Attention, self.attn).num_heads
        for tokens in output:
            tokens += proj(compute_attention(qkv(tokens), head_count).float())
            for chunk in tokens.tensor_split(-(-len(tokens) // _MLP_CHUNK_SIZE)):
                chunk += fc2(fc1(chunk))
        return output

    def _needs_float_path(self, x: Tensor) -> bool:
        """Whether the call needs a gradient, or applies dropout."""
        if torch.is_grad_enabled() and any(t.requires_grad for t in (x, *self.parameters())):
            return True
        return self.training and any(
            getattr(layer, 'p', 0) or getattr(layer, 'drop_prob', 0) for layer in self.modules()
        )

    def _quantize_layers(self: Any) -> tuple[Int8Linear, ...]:
        return (
            Int8Linear(self.attn.qkv, norm=self.norm1),
            Int8Linear(self.attn.proj, output_scale=getattr(self.ls1, 'gamma', 1)),
            Int8Linear(self.mlp.fc1, norm=self.norm2, activation=self.mlp.act),
            Int8Linear(self.mlp.fc2, output_scale=getattr(self.ls2, 'gamma', 1)),
        )
