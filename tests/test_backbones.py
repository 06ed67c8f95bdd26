import copy
import pickle
import shutil
import tarfile
from pathlib import Path

import huggingface_hub
import pytest
import timm
import torch
from mmdet.models import ResNet
from mmdet.registry import MODELS
from mmengine.config import ConfigDict
from mmengine.model import BaseModule, ExponentialMovingAverage
from mmengine.runner import load_state_dict
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from mmllocnet import Detector, InputError
from mmllocnet.models import TimmBackbone, pretrained
from mmllocnet.models.backbones import IDENTITY_KEY
from mmllocnet.utils.cache import compute_tensors_hash
from mmllocnet.utils.safe_loading import restrict_torch_load

MODEL_NAME = 'test_vit.r160_in1k'
REPOSITORY, REVISION = f'timm/{MODEL_NAME}', 'a' * 40
BACKBONE_OPTIONS = dict(model_name=MODEL_NAME, out_indices=[0, 1, 2], depth=3, frozen=True)
LOADERS = [torch.nn.Module.load_state_dict, lambda *args: load_state_dict(*args, strict=True)]


def build_backbone(**options):
    return TimmBackbone(**{**BACKBONE_OPTIONS, **options})


def assert_holds_weights(backbone, path):
    expected = load_file(path)
    parameters = dict(backbone.net.named_parameters())
    assert len(parameters) > 20
    assert_close(parameters, {name: expected[name] for name in parameters}, atol=0, rtol=0)


@pytest.fixture(scope='module')
def weights_files(tmp_path_factory):
    """Two files with different weights of one model. The mocked hub serves the first."""
    paths = [str(tmp_path_factory.mktemp('weights') / f'{name}.safetensors') for name in 'ab']
    for path in paths:
        save_file(timm.create_model(MODEL_NAME, depth=3).state_dict(), path)
    return paths


@pytest.fixture(autouse=True)
def hub_requests(weights_files, tmp_path, monkeypatch):
    """The revisions requested from a mocked hub, which fills a local cache as the real one does."""
    revisions, directory = [], tmp_path / f'models--timm--{MODEL_NAME}'

    def hf_hub_download(repo_id, filename, revision, cache_dir):
        revisions.append(revision)
        path = directory / 'snapshots' / REVISION / filename
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(Path(weights_files[0]).read_bytes())
        (directory / 'refs').mkdir(exist_ok=True)
        (directory / 'refs/main').write_text(REVISION)
        return str(path)

    monkeypatch.setattr(huggingface_hub.constants, 'HF_HUB_CACHE', str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, 'HF_HUB_OFFLINE', True)
    monkeypatch.setattr(huggingface_hub, 'hf_hub_download', hf_hub_download)
    return revisions


def pin_weights(monkeypatch, path):
    pinned = pretrained.PinnedWeights(REVISION, compute_tensors_hash(load_file(path)))
    monkeypatch.setitem(pretrained.PINNED_WEIGHTS, REPOSITORY, pinned)


@pytest.mark.parametrize('revision', [None, REVISION])
def test_cached_weights_load_without_a_request(weights_files, hub_requests, monkeypatch, revision):
    if revision:
        pin_weights(monkeypatch, weights_files[0])
    for _ in range(2):
        assert_holds_weights(build_backbone(), weights_files[0])
    assert hub_requests == [revision]


def test_a_hub_file_with_other_than_the_pinned_weights_is_refused(weights_files, monkeypatch):
    pin_weights(monkeypatch, weights_files[1])
    with pytest.raises(InputError, match='model.safetensors does not hold the pinned weights'):
        build_backbone()


def test_every_shipped_model_is_pinned():
    recipes = ''.join(x.read_text() for x in Path(__file__).parents[1].glob('configs/**/*.py'))
    names = {line.split("'")[0] for line in recipes.split("model_name='")[1:]} | {'vgg16.tv_in1k'}
    assert {f'timm/{name}' for name in names} == pretrained.PINNED_WEIGHTS.keys()


@pytest.mark.parametrize('load', LOADERS)
def test_frozen_hub_weights_are_omitted_and_verified(weights_files, tmp_path, load):
    frozen = ['patch_embed', 'blocks.0']
    state_dict = build_backbone(frozen=frozen).state_dict()
    assert 'net.blocks.1.norm1.weight' in state_dict
    assert 'net.blocks.0.norm1.weight' not in state_dict
    torch.save(load_file(weights_files[0]), tmp_path / 'copy.pth')
    for source in (True, weights_files[0], str(tmp_path / 'copy.pth')):
        backbone = build_backbone(frozen=frozen, pretrained=source)
        load(backbone, state_dict)
        assert_holds_weights(backbone, weights_files[0])
    for source, cause in [(weights_files[1], 'b.safetensors holds other'), (False, 'not hold')]:
        with pytest.raises(InputError, match=cause):
            load(build_backbone(frozen=frozen, pretrained=source), state_dict)


def test_a_format_1_state_dict_is_checked_against_the_pinned_identity(weights_files, monkeypatch):
    pin_weights(monkeypatch, weights_files[0])
    assert not build_backbone().load_state_dict({}).missing_keys
    with pytest.raises(InputError, match=f'b.safetensors holds other weights.*{REVISION}'):
        build_backbone(pretrained=weights_files[1]).load_state_dict({})


def test_loaded_weights_that_are_not_the_hub_s_are_saved(weights_files):
    backbone, restored = build_backbone(), build_backbone()
    backbone.load_state_dict(build_backbone(pretrained=weights_files[0]).state_dict())
    assert list(backbone.state_dict()) == [IDENTITY_KEY]
    backbone.load_state_dict(build_backbone(pretrained=weights_files[1]).state_dict())
    restored.load_state_dict(backbone.state_dict())
    assert_holds_weights(restored, weights_files[1])


@pytest.mark.parametrize('update_buffers', [False, True])
def test_ema_preserves_the_identity(update_buffers):
    backbone = build_backbone(frozen=['blocks.0'])
    ema = ExponentialMovingAverage(backbone, update_buffers=update_buffers)
    for _ in range(3):
        ema.update_parameters(backbone)
    state_dict = copy.deepcopy(ema.state_dict())
    assert torch.equal(state_dict[f'module.{IDENTITY_KEY}'], backbone.state_dict()[IDENTITY_KEY])
    assert not ema.load_state_dict(state_dict).missing_keys


@pytest.mark.parametrize('is_pretrained', [True, False])
@pytest.mark.parametrize('owner', ['backbone', 'parent'])
def test_init_cfg_initialises_only_weights_that_are_not_pretrained(
    weights_files, owner, is_pretrained
):
    init_cfgs = {owner: dict(type='Constant', layer='Linear', val=7)}
    parent = BaseModule(init_cfgs.get('parent'))
    parent.backbone = build_backbone(pretrained=is_pretrained, init_cfg=init_cfgs.get('backbone'))
    parent.init_weights()
    if is_pretrained:
        assert_holds_weights(parent.backbone, weights_files[0])
    else:
        assert parent.backbone.net.blocks[0].attn.qkv.weight.unique().tolist() == [7]


def test_init_cfg_loads_a_detector_s_backbone(weights_files, tmp_path):
    state_dict = build_backbone(pretrained=weights_files[1]).state_dict(prefix='backbone.')
    torch.save(dict(state_dict=state_dict), tmp_path / 'detector.pth')
    init_cfg = dict(type='Pretrained', checkpoint=str(tmp_path / 'detector.pth'), prefix='backbone')
    backbone = build_backbone(init_cfg=init_cfg)
    backbone.init_weights()
    assert_holds_weights(backbone, weights_files[1])


@pytest.mark.parametrize('content', [None, b'not weights', 'other'])
def test_weights_that_fail_to_load_are_named(tmp_path, content):
    path = tmp_path / 'w.safetensors'
    if content == 'other':
        save_file({'something': torch.zeros(1)}, path)
    elif content:
        path.write_bytes(content)
    with pytest.raises(InputError, match='w.safetensors'):
        build_backbone(pretrained=str(path))


class FileCreator:
    """Unpickling this creates a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize('file_format', ['zip', 'pickle', 'tar', 'torchscript'])
def test_weights_files_never_run_code(tmp_path, file_format):
    path, content = tmp_path / 'w.pth', dict(x=FileCreator(tmp_path / 'marker'))
    if file_format == 'zip':
        torch.save(content, path)
    elif file_format == 'pickle':
        path.write_bytes(pickle.dumps(content, protocol=2))
    elif file_format == 'tar':
        with tarfile.open(path, 'w') as archive:
            archive.add(__file__, 'pickle')
    else:
        torch.jit.script(torch.nn.Identity()).save(str(path))
    init_cfg, original_load = dict(type='Pretrained', checkpoint=str(path)), torch.load
    with pytest.raises(InputError, match='w.pth: holds more than tensors'):
        build_backbone(pretrained=str(path))
    with pytest.raises(InputError, match='w.pth: holds more than tensors'):
        build_backbone(pretrained=False, init_cfg=init_cfg).init_weights()
    with pytest.raises(InputError, match='w.pth: holds more than tensors'), restrict_torch_load():
        ResNet(18, base_channels=4, stem_channels=4, init_cfg=init_cfg).init_weights()
    assert not (tmp_path / 'marker').exists() and torch.load is original_load


def test_the_detector_takes_a_local_weights_file(
    trained_run, weights_files, hub_requests, tmp_path
):
    path = trained_run[0] / 'model.pth'
    with pytest.raises(InputError, match='holds all weights of its'):
        Detector(path, backbone_weights=weights_files[0])
    checkpoint, path = torch.load(path, weights_only=True), tmp_path / 'model.pth'
    backbone_cfg = dict(BACKBONE_OPTIONS, dynamic_img_size=True)
    checkpoint['recipe']['model']['backbone'] = dict(backbone_cfg, type='TimmBackbone')
    checkpoint['state_dict'] = MODELS.build(ConfigDict(checkpoint['recipe']['model'])).state_dict()
    torch.save(checkpoint, path)
    shutil.rmtree(tmp_path / f'models--timm--{MODEL_NAME}')
    hub_requests.clear()

    detector = Detector(path, device='cpu', backbone_weights=Path(weights_files[0]))
    (backbone,) = (x for x in detector.model.modules() if isinstance(x, TimmBackbone))
    assert_holds_weights(backbone, weights_files[0])
    with pytest.raises(InputError, match='b.safetensors holds other weights'):
        Detector(path, backbone_weights=weights_files[1])
    assert not hub_requests
