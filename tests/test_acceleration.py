"""Each optimisation gives what its plain reference does."""

import copy
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torchvision
from hypothesis import given, settings
from hypothesis import strategies as st
from timm.models.vision_transformer import VisionTransformer
from torch import nn
from torch.testing import assert_close

from mmllocnet.acceleration import accelerate_model, shared_bins, winograd
from mmllocnet.acceleration.int8_linear import Int8Linear, has_fast_int8
from mmllocnet.acceleration.int16_attention import compute_int16_attention, has_fast_int16
from mmllocnet.acceleration.precision import get_autocast_dtype, select_dtype
from mmllocnet.engine import FusedAdamW
from mmllocnet.models.roi_heads import RegionEncoder
from mmllocnet.ops.roi_pool import max_pool_rois
from mmllocnet.utils.errors import InputError

requires_int8 = pytest.mark.skipif(not has_fast_int8(), reason='needs oneDNN int8 on x86')


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


@pytest.fixture
def native_bf16(monkeypatch):
    """Select the bfloat16 paths, emulating oneDNN's packed product on CPUs that lack it."""
    monkeypatch.setattr('mmllocnet.acceleration.accelerate.has_native_bf16', lambda device: True)
    if not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        monkeypatch.setattr(torch.ops.mkldnn, '_reorder_linear_weight', lambda weight, _: weight)
        monkeypatch.setattr(
            torch.ops.mkldnn, '_linear_pointwise', lambda *args: nn.functional.linear(*args[:3])
        )


def compute_relative_error(actual, expected):
    return float((actual - expected).detach().norm() / expected.detach().norm())


def compute_output_and_gradients(output, tensors, grad):
    leaves = [tensor for tensor in tensors if tensor.requires_grad]
    return [output.float(), *(torch.autograd.grad(output.float(), leaves, grad) if leaves else ())]


def build_vit(**options):
    """A frozen transformer whose blocks, norms and biases all contribute to its output."""
    shape = dict(img_size=20, patch_size=4, embed_dim=32, depth=2, num_heads=2, init_values=1.0)
    model = VisionTransformer(**shape, num_classes=0, global_pool='', **options)
    for parameter in model.requires_grad_(False).blocks.parameters():
        parameter.add_(torch.randn_like(parameter) * 0.15)
    return model.eval()


class TwoStageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.head = nn.Linear(4, 4), nn.Linear(4, 4)

    def get_compute_modules(self):
        return [self.encoder]

    def forward(self, x):
        return self.encoder(x).dtype, self.head(x).dtype


def test_autocast_covers_only_the_compute_modules_until_removed():
    model, x = TwoStageModel(), torch.ones(1, 4)
    accelerate_model(model, 'bf16')
    acceleration = accelerate_model(model, 'bf16')
    assert (acceleration.dtype, acceleration.description) == (torch.bfloat16, 'cpu, bfloat16')
    assert model(x) == (torch.bfloat16, torch.float32)
    acceleration.remove()
    assert model(x) == (torch.float32, torch.float32)


def test_outer_autocast_stays_in_force():
    model = TwoStageModel()
    accelerate_model(model, 'fp32')
    with torch.autocast('cpu'):
        assert model(torch.ones(1, 4)) == (torch.bfloat16, torch.bfloat16)


def test_interrupt_leaves_autocast_disabled():
    class InterruptedModule(nn.Module):
        def forward(self):
            raise KeyboardInterrupt

    model = InterruptedModule()
    accelerate_model(model, 'bf16')
    with pytest.raises(KeyboardInterrupt):
        model()
    assert get_autocast_dtype('cpu') is None


def test_deep_copy_uses_its_own_weights():
    model = nn.Linear(4, 1, bias=False)
    accelerate_model(model, 'bf16')
    duplicate = copy.deepcopy(model)
    nn.init.ones_(duplicate.weight)
    assert_close(duplicate(torch.ones(4)), torch.tensor([4], dtype=torch.bfloat16))


@pytest.mark.parametrize(
    'isa, onednn_limit, has_bf16, expected',
    [
        ('AVX512', '', True, torch.bfloat16),
        ('AVX512', '', False, torch.float32),
        ('AVX2', '', True, torch.float32),
        ('AVX512', 'AVX2', True, torch.float32),
        ('AVX512', 'avx512_core_vnni', True, torch.float32),
    ],
)
def test_auto_precision_on_a_cpu(isa, onednn_limit, has_bf16, expected, monkeypatch):
    capabilities = dict(avx512_bf16=has_bf16)
    monkeypatch.setattr(torch.cpu, 'get_capabilities', lambda: capabilities, raising=False)
    monkeypatch.setattr(torch.backends.cpu, 'get_cpu_capability', lambda: isa)
    monkeypatch.setenv('ONEDNN_MAX_CPU_ISA', onednn_limit)
    assert select_dtype('auto', torch.device('cpu')) == expected


@pytest.mark.parametrize('major, expected', [(7, torch.float16), (8, torch.bfloat16)])
def test_auto_precision_on_a_gpu(major, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, 'get_device_capability', lambda device: (major, 0))
    assert select_dtype('auto', torch.device('cuda')) == expected
    assert select_dtype('fp32', torch.device('cuda')) == torch.float32


def test_unknown_precision_is_refused():
    with pytest.raises(InputError, match="not 'half'"):
        accelerate_model(nn.Linear(1, 1), 'half')


@requires_int8
@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.integers(1, 40), st.sampled_from([16, 48, 384]), st.integers(8, 40), st.integers(-6, 6))
def test_int8_linear_matches_linear(row_count, in_features, out_features, exponent):
    linear = nn.Linear(in_features, out_features, bias=False).requires_grad_(False)
    x = torch.randn(row_count, in_features) * 10.0**exponent
    assert compute_relative_error(Int8Linear(linear)(x), linear(x)) < 0.03


@requires_int8
def test_int8_linear_handles_outliers_zeros_and_extreme_products():
    linear, norm = nn.Linear(64, 32).requires_grad_(False), nn.LayerNorm(64).requires_grad_(False)
    # After the Hadamard transform, all of this row's products are the largest possible.
    linear.weight[0] = x_extreme = (torch.arange(64) < 4).float()
    x = torch.stack([torch.randn(64), torch.randn(64) * 1e4, torch.zeros(64), x_extreme])
    x[0, 5], norm.weight[7], norm.bias[9] = 100, 0, 3
    for actual, expected in zip(Int8Linear(linear)(x), linear(x)):
        assert compute_relative_error(actual, expected) < 0.03
    assert compute_relative_error(Int8Linear(linear, norm)(x), linear(norm(x))) < 0.03


@requires_int8
@pytest.mark.parametrize('activation', [nn.GELU(), nn.SiLU()])
def test_int8_linear_applies_its_activation(activation):
    inputs = torch.cat([torch.linspace(-10, 10, 401), torch.tensor([-1e4, 1e4])])
    linear = nn.Linear(16, len(inputs))
    linear.bias.data = inputs
    actual = Int8Linear(linear, activation=activation)(torch.zeros(1, 16))
    assert_close(actual[0], activation(inputs), atol=1e-3, rtol=0)


@requires_int8
@pytest.mark.parametrize('precision, dtype_name', [('fp32', 'float32'), ('bf16', 'bfloat16')])
def test_int8_vit_matches_float_and_keeps_its_state(precision, dtype_name, native_bf16):
    model, images = build_vit(), torch.randn(3, 3, 20, 20)
    expected, state = model(images), copy.deepcopy(model.state_dict())
    acceleration = accelerate_model(model, precision, int8=True)
    assert acceleration.description == f'cpu, {dtype_name}, int8 backbone'
    assert 1e-3 < compute_relative_error(model(images), expected) < 0.04
    assert torch.equal(copy.deepcopy(model)(images), model(images))
    assert torch.equal(model.train()(images), model.eval()(images))
    assert_close(model.state_dict(), state, rtol=0, atol=0)
    acceleration.remove()
    assert torch.equal(model(images), expected)


@requires_int8
def test_int8_features_do_not_depend_on_the_batch_or_thread():
    blocks, tokens = build_vit().blocks, torch.randn(4, 26, 32)
    tokens[0] *= 100
    accelerate_model(blocks, 'fp32', int8=True)
    with ThreadPoolExecutor(4) as pool:
        assert torch.equal(torch.cat(list(pool.map(blocks, tokens.split(1)))), blocks(tokens))


@requires_int8
def test_int8_vit_follows_load_state_dict():
    model, other, images = build_vit(), build_vit(), torch.randn(1, 3, 20, 20)
    accelerate_model(model, 'fp32', int8=True)
    model(images)
    model.load_state_dict(other.state_dict())
    assert compute_relative_error(model(images), other(images)) < 0.04


def test_frozen_blocks_pass_gradients_in_float():
    model, images = build_vit(), torch.randn(1, 3, 20, 20, requires_grad=True)
    expected = torch.autograd.grad(model(images)[..., 0].sum(), images)
    accelerate_model(model, 'fp32', int8=True)
    assert_close(torch.autograd.grad(model(images)[..., 0].sum(), images), expected)


@pytest.mark.parametrize('reason', ['trainable', 'qk_norm', 'cpu'])
def test_int8_is_not_used_where_unsupported(reason, monkeypatch):
    model = build_vit(qk_norm=reason == 'qk_norm').requires_grad_(reason == 'trainable')
    if reason == 'cpu':
        monkeypatch.setattr(torch.backends.cpu, 'get_cpu_capability', lambda: 'SVE256')
    assert accelerate_model(model, 'fp32', int8=True).description == 'cpu, float32'


@pytest.mark.skipif(not has_fast_int16(16), reason='needs AVX2 without AVX-512')
@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(1, 100), st.sampled_from([16, 64]), st.sampled_from([0, 1e-20, 0.1, 1, 3]))
def test_int16_attention_matches_float(token_count, head_width, gain):
    heads = torch.randn(token_count, 3, 3, head_width) * gain
    query, key, value = heads.permute(1, 2, 0, 3)
    expected = (query @ key.mT / head_width**0.5).softmax(2) @ value
    actual = compute_int16_attention(heads)
    assert_close(actual, expected.transpose(0, 1).flatten(1), rtol=0, atol=0.02 * gain)


@pytest.mark.skipif(not has_fast_int16(64), reason='needs AVX2 without AVX-512')
def test_int16_attention_does_not_overflow_at_extreme_scores():
    heads = torch.full((40, 3, 1, 64), 1e3)
    heads[1:, 1:] *= -1
    assert_close(compute_int16_attention(heads), torch.full((40, 64), 1e3), rtol=1e-4, atol=0)


@pytest.mark.parametrize('options', [{}, dict(reg_tokens=2, no_embed_class=True)])
def test_cached_position_embeddings_are_exact(options):
    model = build_vit(dynamic_img_size=True, **options)
    accelerate_model(model, 'fp32')
    for _ in range(2):
        reference = build_vit(dynamic_img_size=True, **options)
        model.load_state_dict(reference.state_dict())
        for size in [(8, 12), (12, 8), (8, 12)]:
            images = torch.randn(2, 3, *size)
            assert_close(model(images), reference(images))


def test_bf16_vit_matches_float(native_bf16, monkeypatch):
    monkeypatch.setattr('mmllocnet.acceleration.attention._QUERY_CHUNK_SIZE', 10)
    model, images = build_vit(), torch.randn(2, 3, 20, 20)
    expected = model(images)
    accelerate_model(model, 'bf16')
    assert 1e-4 < compute_relative_error(model(images), expected) < 0.02


@pytest.mark.parametrize('is_trainable', [False, True])
@pytest.mark.parametrize('input_requires_grad', [False, True])
@pytest.mark.parametrize('shape', [(40, 70), (1, 5, 70), (0, 70)])
def test_bf16_linear_matches_linear(
    is_trainable, input_requires_grad, shape, native_bf16, monkeypatch
):
    monkeypatch.setattr('mmllocnet.acceleration.linear._BLOCK_SIZE', 1)
    layer, results = nn.Linear(70, 80).requires_grad_(is_trainable), []
    x = torch.randn(shape, requires_grad=input_requires_grad)
    grad = torch.ones(*shape[:-1], 80)
    for precision in ('bf16', 'fp32'):
        accelerate_model(layer, precision)
        results.append(compute_output_and_gradients(layer(x), [x, *layer.parameters()], grad))
    assert_close(*results, atol=5e-2, rtol=1e-2)


@pytest.mark.parametrize('update', ['load', 'step', 'swap'])
def test_bf16_linear_follows_its_weights(update, native_bf16):
    layer, x = nn.Linear(8, 4), torch.randn(3, 8)
    accelerate_model(layer, 'bf16')
    with torch.no_grad():
        layer(x)
    if update == 'load':
        layer.load_state_dict(nn.Linear(8, 4).state_dict())
    elif update == 'step':
        layer(x).sum().backward()
        FusedAdamW(layer.parameters(), lr=1).step()
    else:
        layer.weight.data.neg_()
        layer.eval()
    with torch.no_grad():
        assert compute_relative_error(layer(x), x @ layer.weight.T + layer.bias) < 0.02


@pytest.mark.parametrize('p', [0.0, 0.2, 0.5])
def test_dropout_drops_fraction_p_and_keeps_the_mean(p):
    dropout, ones = nn.Dropout(p), torch.ones(20001, 4)
    accelerate_model(dropout, 'fp32')
    assert dropout(ones).max() == pytest.approx(1 / (1 - p))
    assert (dropout(ones) == 0).float().mean(0).tolist() == pytest.approx([p] * 4, abs=0.01)
    assert torch.equal(dropout.eval()(ones), ones)


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.integers(1, 14), st.integers(1, 14), st.integers(1, 3), st.booleans(), st.booleans())
def test_winograd_convolution_matches_conv2d(height, width, dilation, has_bias, is_large):
    layer = nn.Conv2d(3, 4, 3, padding=dilation, dilation=dilation, bias=has_bias)
    x = torch.randn(2, 3, height, width, requires_grad=True)
    grad = torch.randn(2, 4, height, width)
    expected = compute_output_and_gradients(layer(x), [x, *layer.parameters()], grad)
    accelerate_model(layer, 'fp32')
    with mock.patch.multiple(winograd, _BAND_TILE_COUNT=5, _is_large=lambda *_: is_large):
        actual = compute_output_and_gradients(layer(x).add_(0), [x, *layer.parameters()], grad)
    assert_close(actual, expected, atol=2e-4, rtol=1e-4)


def build_region_encoder(size=3, **options):
    roi_extractor = dict(type='RoIMaxPooler', size=size, **options)
    encoder = RegionEncoder([96, 96], [2, 2], roi_extractor, [6])
    # Far from the ReLU's threshold, where rounding would switch a gradient on or off.
    nn.init.constant_(encoder.fcs[0].bias, 8)
    return encoder


def make_rois(count):
    """RoIs in two images of 18x18 pixels, some of them partly outside."""
    corners, image_indices = torch.rand(count, 2) * 3 + 9, torch.arange(count)[:, None] >= count / 2
    return torch.cat([image_indices, corners, corners + 4 + torch.rand(count, 2) * 4], 1)


@pytest.mark.parametrize('precision, tolerance', [('fp32', 1e-5), ('bf16', 0.02)])
@pytest.mark.parametrize('trainable', ['', 'weights', 'views', 'weights views'])
def test_shared_bins_match_the_plain_encoder(precision, tolerance, trainable, native_bf16):
    encoder, rois, grad = build_region_encoder(), make_rois(600), torch.randn(600, 6)
    encoder.fcs.requires_grad_('weights' in trainable)
    encoder.log_alpha.requires_grad_('views' in trainable)
    # Exact in bfloat16, so that both precisions select the same maxima.
    views = torch.randn(2, 2, 96, 9, 9).bfloat16().float().requires_grad_('views' in trainable)
    leaves = [views, *encoder.parameters()]
    expected = compute_output_and_gradients(encoder(views, rois), leaves, grad)
    accelerate_model(encoder, precision)
    with mock.patch.object(shared_bins, 'max_pool_bins', wraps=shared_bins.max_pool_bins) as pool:
        actual = compute_output_and_gradients(encoder(views, rois), leaves, grad)
    assert pool.call_args.args[1].numel() < 0.2 * (600 * 9 * 4)
    for actual_tensor, expected_tensor in zip(actual, expected, strict=True):
        assert compute_relative_error(actual_tensor, expected_tensor) < tolerance


@pytest.mark.parametrize('roi_count, drop_block', [(0, 0), (1, 0), (100, 0.3)])
def test_encoder_is_unchanged_without_shared_bins(roi_count, drop_block):
    encoder, outputs = build_region_encoder(drop_block=drop_block), []
    views, rois = torch.randn(2, 2, 96, 9, 9), make_rois(roi_count)
    for _ in range(2):
        torch.manual_seed(1)
        outputs.append(encoder(views, rois))
        accelerate_model(encoder, 'fp32')
    assert torch.equal(*outputs)


@settings(max_examples=15, deadline=None, derandomize=True)
@given(
    st.integers(1, 4),
    st.sampled_from([1, 7, 130]),
    st.sampled_from([torch.float32, torch.bfloat16]),
)
def test_batched_max_pooling_matches_torchvision(size, side, dtype):
    feats = torch.randn(2, 3, side, side + 1).to(dtype).requires_grad_()
    corners = (torch.rand(20, 2) * 1.4 - 0.2) * side
    rois = torch.cat([torch.randint(2, (20, 1)), corners, corners + torch.rand(20, 2) * side], 1)
    grad = torch.randint(3, (20, size * size, 3)).float()
    expected = torchvision.ops.roi_pool(feats.float(), rois, size).flatten(2).mT
    actual = max_pool_rois(feats, rois, size)
    assert_close(*(compute_output_and_gradients(x, [feats], grad) for x in (actual, expected)))


def test_fused_adamw_equals_adamw_on_channels_last_weights():
    layers = [nn.Conv2d(3, 4, 3)]
    layers.append(copy.deepcopy(layers[0]))
    accelerate_model(layers[0], 'fp32')
    assert layers[0].weight.is_contiguous(memory_format=torch.channels_last)
    for layer, optimizer_class in zip(layers, (FusedAdamW, torch.optim.AdamW)):
        layer(torch.arange(75.0).view(1, 3, 5, 5).sin()).square().sum().backward()
        optimizer_class(layer.parameters(), lr=0.1).step()
    assert_close(*(layer.weight for layer in layers))
