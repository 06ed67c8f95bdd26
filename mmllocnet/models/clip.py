"""CLIP's two encoders, arranged to compare single patches with text."""

import re
from collections.abc import Sequence
from typing import Any

import timm
import torch
import torch.nn.functional as F
from safetensors import safe_open
from timm.layers import QuickGELU
from tokenizers import Tokenizer
from torch import Tensor, nn

_MEAN, _STD = (122.77, 116.75, 104.09), (68.5, 66.63, 70.32)
# From OpenCLIP's parameter names to those of torch's transformer layers.
_LAYER_NAMES = {
    r'transformer\.resblocks': 'layers',
    r'ln_(\d)': r'norm\1',
    'attn': 'self_attn',
    'mlp.c_fc': 'linear1',
    'mlp.c_proj': 'linear2',
}


def _read_tensors(path: str, is_visual: bool) -> dict[str, Tensor]:
    with safe_open(path, 'pt') as file:
        names = [x for x in file.keys() if x.startswith('visual.') == is_visual]  # noqa: SIM118
        return {name: file.get_tensor(name) for name in names}


class CLIPPatchEncoder(nn.Module):
    """ViT-B/16, whose last block gives each patch's own value vector, as in MaskCLIP.

    That block's attention, residual and MLP would mix the whole image into each patch.

    Args:
        path: OpenAI's weights, in OpenCLIP's safetensors format.
    """

    PATCH_SIZE = 16

    def __init__(self, path: str) -> None:
        super().__init__()
        with torch.device('meta'):
            net: Any = timm.create_model(
                'vit_base_patch16_clip_quickgelu_224', dynamic_img_size=True, num_classes=512
            )
        state = timm.models.vision_transformer.checkpoint_filter_fn(_read_tensors(path, True), net)
        net.load_state_dict(state, assign=True)
        self.net = net
        self.eval().requires_grad_(False)

    def forward(self, images: Tensor) -> Tensor:
        """``(N, H, W, 3)`` RGB values up to 255 to ``(N, H / 16, W / 16, D)`` unit embeddings."""
        net, last = self.net, self.net.blocks[-1]
        images = (images - images.new_tensor(_MEAN)) / images.new_tensor(_STD)
        patches = net.patch_embed(images.permute(0, 3, 1, 2))
        tokens = net.blocks[:-1](net.norm_pre(net._pos_embed(patches)))[:, 1:]
        values = last.attn.qkv(last.norm1(tokens)).chunk(3, 2)[2]
        embeddings = net.head(net.norm(last.attn.proj(values)))
        return F.normalize(embeddings.float(), dim=2).unflatten(1, patches.shape[1:3])


class CLIPTextEncoder(nn.Module):
    """The text encoder of the same weights file.

    Args:
        path: As for :class:`CLIPPatchEncoder`.
        tokenizer_path: Its ``tokenizer.json``.
    """

    def __init__(self, path: str, tokenizer_path: str) -> None:
        super().__init__()
        state = _read_tensors(path, False)
        self.embeddings, self.positions = (
            state['token_embedding.weight'],
            state['positional_embedding'],
        )
        self.projection, width = state['text_projection'], self.positions.shape[1]
        for pattern, name in _LAYER_NAMES.items():
            state = {re.sub(pattern, name, key): value for key, value in state.items()}
        with torch.device('meta'):
            options: dict[str, Any] = dict(
                activation=QuickGELU(), batch_first=True, norm_first=True
            )
            self.layers = nn.ModuleList(
                nn.TransformerEncoderLayer(width, 8, 4 * width, **options) for _ in range(12)
            )
            self.ln_final = nn.LayerNorm(width)
        self.load_state_dict({key: state[key] for key in self.state_dict()}, assign=True)
        self.eval().requires_grad_(False)
        self.tokenizer = Tokenizer.from_file(tokenizer_path)

    def forward(self, texts: Sequence[str]) -> Tensor:
        """``(N, D)`` unit embeddings."""
        rows = [self.tokenizer.encode(text).ids for text in texts]
        rows = [[*row[:-1][: len(self.positions) - 1], row[-1]] for row in rows]
        ids = nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows)), batch_first=True)
        tokens = self.embeddings[ids] + self.positions[: ids.shape[1]]
        mask = nn.Transformer.generate_square_subsequent_mask(ids.shape[1])
        for layer in self.layers:
            tokens = layer(tokens, mask, is_causal=True)
        # The end token has the highest id.
        ends = tokens[torch.arange(len(ids)), ids.argmax(1)]
        return F.normalize(self.ln_final(ends) @ self.projection, dim=1)
