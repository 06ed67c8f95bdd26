"""Reading checkpoints runs no code, and writing them stores no path of this machine."""

import io
import os
import tarfile
import zipfile

import pytest
import torch
from mmengine.config import Config
from mmengine.model import BaseModel
from mmengine.runner import Runner
from torch import nn

from mmllocnet import InputError
from mmllocnet.engine.checkpoints import AtomicBackend, read_checkpoint, write_model


class CreatesDirectory:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


class OneWeightModel(BaseModel):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(1))

    def forward(self, *args, **kwargs):
        raise NotImplementedError


@pytest.fixture(scope='module')
def stock_runner(tmp_path_factory):
    hooks = [dict(type='SafeCheckpointLoadHook')]
    work_dir = str(tmp_path_factory.mktemp('stock'))
    runner = Runner(OneWeightModel(), work_dir, custom_hooks=hooks, default_scope='mmdet')
    runner.call_hook('before_run')
    return runner


@pytest.mark.parametrize('is_zip', [True, False])
def test_load_from_takes_plain_foreign_weights_and_no_code(stock_runner, tmp_path, is_zip):
    path, weight = tmp_path / 'foreign.pth', torch.tensor([2.0 + is_zip])
    torch.save({'module.weight': weight}, path, _use_new_zipfile_serialization=is_zip)
    stock_runner.load_checkpoint(str(path))
    assert stock_runner.model.weight.item() == weight.item()

    content = dict(state_dict={}, meta=CreatesDirectory(tmp_path / 'created'))
    torch.save(content, path, _use_new_zipfile_serialization=is_zip)
    with pytest.raises(InputError, match='more than tensors and plain data'):
        stock_runner.load_checkpoint(str(path))
    assert not (tmp_path / 'created').exists()


@pytest.mark.parametrize('allow_foreign', [False, True])
def test_formats_for_which_old_torch_ignores_weights_only_are_refused(tmp_path, allow_foreign):
    with tarfile.open(tmp_path / 'legacy.pth', 'w') as archive:
        archive.addfile(tarfile.TarInfo('storages'), io.BytesIO())
    with zipfile.ZipFile(tmp_path / 'script.pth', 'w') as archive:
        archive.writestr('script/constants.pkl', b'')
    for name in ('legacy.pth', 'script.pth'):
        with pytest.raises(InputError, match=f'{name}: holds more than tensors'):
            read_checkpoint(tmp_path / name, allow_foreign)


@pytest.mark.parametrize('content', [b'', b'junk', b'PK\x03\x04junk', b'\x80\x02J'])
def test_a_damaged_file_is_an_input_error(tmp_path, content):
    (tmp_path / 'bad.pth').write_bytes(content)
    for allow_foreign in (False, True):
        with pytest.raises(InputError, match='bad.pth'):
            read_checkpoint(tmp_path / 'bad.pth', allow_foreign)


def make_config(**backbone):
    loader = dict(dataset=dict(pipeline=[]))
    return Config(dict(model=dict(backbone=backbone), test_dataloader=loader))


def test_a_model_file_stores_no_path_of_initial_weights(tmp_path):
    init_cfg = dict(type='Pretrained', checkpoint='/home/me/a.pth')
    cfg = make_config(pretrained='/home/me/b.pth', init_cfg=init_cfg)
    write_model(tmp_path / 'model.pth', OneWeightModel(), cfg, ['cat'])
    assert b'/home/me' not in (tmp_path / 'model.pth').read_bytes()
    recipe = read_checkpoint(tmp_path / 'model.pth')['recipe']
    assert recipe['model'] == dict(backbone=dict(pretrained=False))


def test_a_failed_write_names_the_path(tmp_path):
    (tmp_path / 'run').touch()
    with pytest.raises(OSError, match='run/model.pth: cannot be written'):
        write_model(tmp_path / 'run/model.pth', OneWeightModel(), make_config(), ['cat'])
    with pytest.raises(OSError, match='run/epoch_1.pth: cannot be written'):
        AtomicBackend().put(b'', tmp_path / 'run/epoch_1.pth')
