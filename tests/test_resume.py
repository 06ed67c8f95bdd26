"""Resuming uses the saved settings, and refuses a request for others."""

import copy
import math
import shutil
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from mmengine.config import Config
from torch.testing import assert_close
from toy import ROI_CUSTOM, make_toy_config

from mmllocnet import InputError, load_config, train
from mmllocnet.apis.config import build_runner, set_classes
from mmllocnet.datasets import FolderTagDataset
from mmllocnet.engine.checkpoints import read_checkpoint
from mmllocnet.engine.saved_settings import export_settings, get_config_source, restore_settings
from mmllocnet.utils.plain_config import parse_config_text, replace_value

CONFIG_TEXT = """
model = dict(type='MLLocNet', backbone=dict(type='TimmBackbone', model_name='a.b', pretrained=True))
optim_wrapper = dict(optimizer=dict(type='SGD', lr=0.1))
dataset = dict(type='FolderTagDataset', data_root='data', pipeline=[dict(type='Resize', scale=8)])
train_dataloader = dict(batch_size=2, num_workers=0, dataset=dataset)
test_dataloader = dict(dataset=dataset)
default_hooks = dict(checkpoint=dict(type='CheckpointHook'))
"""


@pytest.fixture
def config_path(tmp_path):
    (tmp_path / 'config.py').write_text(CONFIG_TEXT)
    return tmp_path / 'config.py'


def test_resuming_without_the_options_ends_as_the_uninterrupted_run(
    trained_run, squares_dataset, tmp_path
):
    shutil.copy(trained_run[0] / 'epoch_4.pth', tmp_path)
    # As if two ranks had trained so far. The learning rate must not depend on that.
    checkpoint = torch.load(tmp_path / 'epoch_4.pth', weights_only=True)
    checkpoint['meta']['iter'] //= 2
    checkpoint['message_hub']['runtime_info']['best_ckpt'] = 'other_run/best_epoch_1.pth'
    checkpoint['message_hub']['resumed_keys']['best_ckpt'] = True
    torch.save(checkpoint, tmp_path / 'epoch_4.pth')
    initialize = FolderTagDataset.__init__
    with mock.patch.object(FolderTagDataset, '__init__', autospec=True) as constructor:
        constructor.side_effect = initialize
        metrics = train(load_config(ROI_CUSTOM, squares_dataset, tmp_path), resume=True)

    assert metrics == trained_run[1]
    model, expected = (read_checkpoint(x / 'model.pth') for x in (tmp_path, trained_run[0]))
    assert_close(model['state_dict'], expected['state_dict'], atol=0, rtol=0)
    assert model['recipe'] == expected['recipe']
    log = next(tmp_path.glob('*/*.log')).read_text()
    assert 'saved settings' in log and 'optim_wrapper.optimizer.lr=0.01' in log
    # The untagged images of both splits are plain grey.
    assert 'held-out images are identical to training images' in log
    assert 'Device: cpu' in log or torch.cuda.is_available()
    assert sum(bool(call.kwargs.get('held_out')) for call in constructor.call_args_list) == 1
    saved = read_checkpoint(tmp_path / 'epoch_5.pth')
    assert saved['config']['train_dataloader']['dataset']['type'] == 'FolderTagDataset'
    # MMEngine would delete the other run's file.
    assert saved['message_hub']['runtime_info']['best_ckpt'] is None


def test_a_plain_runner_refuses_other_settings(trained_run, squares_dataset, tmp_path):
    cfg = make_toy_config(squares_dataset, tmp_path, train_dataloader__batch_size=5)
    set_classes(cfg, ['blue', 'green', 'red'])
    cfg.update(resume=True, load_from=str(trained_run[0] / 'epoch_1.pth'))
    with pytest.raises(InputError, match='batch_size: saved 2, requested 5$'):
        build_runner(cfg).train()


@pytest.mark.parametrize('request_kind', ['option', 'default as an option', 'edit', 'file'])
def test_a_request_for_another_value_is_refused(config_path, request_kind):
    key = 'optim_wrapper.optimizer.lr'
    checkpoint = export_settings(load_config(config_path, options={key: 0.2}))
    value = 0.1 if request_kind == 'default as an option' else 0.3
    if request_kind == 'file':
        config_path.write_text(CONFIG_TEXT.replace('0.1', '0.3'))
    cfg = load_config(config_path, options={key: value} if 'option' in request_kind else None)
    if request_kind == 'edit':
        cfg.optim_wrapper.optimizer.lr = value
    with pytest.raises(InputError, match=f'{key}: saved 0.2, requested {value}$'):
        restore_settings(copy.deepcopy(cfg), checkpoint, 'epoch_1.pth')


def test_omitted_options_are_restored_and_local_ones_may_change(config_path):
    options = {
        'model.backbone.model_name': 'c.d',
        'model.backbone.pretrained': '/old/weights.pth',
        'optim_wrapper.type': 'AmpOptimWrapper',
        'optim_wrapper.optimizer.lr': 0.2,
        'train_dataloader.dataset.pipeline.0.scale': 16,
        'train_dataloader.dataset.proposal_file': 'boxes/train.mat',
        'train_dataloader.dataset.metainfo.classes': ['a/b'],
        'test_dataloader.dataset.held_out': True,
        'custom_hooks': [dict(type='EMAHook', momentum=0.1)],
    }
    checkpoint = export_settings(load_config(config_path, 'old', 'old', options))
    changes = {'train_dataloader.num_workers': 4, 'test_dataloader.dataset.held_out': False}
    cfg = load_config(config_path, 'new', 'new', {**changes, 'optim_wrapper.optimizer.lr': 0.2})
    restore_settings(cfg, checkpoint, 'epoch_1.pth')
    options = {**options, **changes, 'model.backbone.pretrained': False}
    assert cfg.to_dict() == load_config(config_path, 'new', 'new', options).to_dict()


def test_the_miner_s_local_weights_must_be_given_again(config_path):
    prompts = "dict(type='CLIPPromptScorer', pretrained=True)"
    config_path.write_text(f'{CONFIG_TEXT}train_cfg = dict(miner=dict(prompts={prompts}))')
    key = 'train_cfg.miner.prompts.pretrained'
    checkpoint = export_settings(load_config(config_path, options={key: '/old/clip'}))
    with pytest.raises(InputError, match=f"(?s)Give them again.*{key}='/old/clip'"):
        restore_settings(load_config(config_path), checkpoint, 'epoch_1.pth')
    cfg = load_config(config_path, options={key: '/new/clip'})
    assert restore_settings(cfg, checkpoint, 'epoch_1.pth') == []
    assert cfg.train_cfg.miner.prompts.pretrained == '/new/clip'


def test_defaults_that_changed_since_format_1_are_not_requests(config_path):
    saved_config = export_settings(load_config(config_path))['config']
    config_path.write_text(CONFIG_TEXT.replace('0.1', '0.3') + 'param_scheduler = [dict(a=1)]')
    cfg = load_config(config_path)
    checkpoint = dict(config=saved_config, config_source=dict(name=get_config_source(cfg).name))
    restore_settings(cfg, checkpoint, 'epoch_1.pth')
    assert cfg.to_dict() == saved_config


@pytest.mark.parametrize(
    'path, value',
    [
        (('model', 'backbone'), dict(type='os.getcwd')),
        (('optim_wrapper', 'constructor'), 'this'),
        (('custom_hooks',), [dict(type='EMAHook', ema_type='os.getcwd')]),
        (('custom_hooks',), [dict(type='ProfilerHook', json_trace_path='Makefile')]),
        (('train_dataloader', 'dataset'), dict(type='BaseDetDataset', ann_file='list.pkl')),
        (('model', 'backbone', 'model_name'), 'hf-hub:someone/model'),
        (('model', "quoted'key"), 1),
    ],
)
def test_a_checkpoint_supplies_no_import_and_no_path(config_path, path, value):
    checkpoint = export_settings(load_config(config_path))
    checkpoint['config'] = replace_value(checkpoint['config'], path, value)
    with pytest.raises(InputError, match='paths or unregistered types'):
        restore_settings(load_config(config_path), checkpoint, 'epoch_1.pth')


def test_other_saved_keys_have_no_effect(config_path):
    cfg = load_config(config_path)
    checkpoint, expected = export_settings(cfg), cfg.to_dict()
    saved = checkpoint['config']
    saved.update(custom_imports=dict(imports=['this']), _base_='a.py', work_dir='b', load_from='c')
    saved['model'].update(_scope_='other', init_cfg=dict(type='Pretrained', checkpoint='d'))
    saved['default_hooks']['checkpoint']['out_dir'] = 'e'
    assert restore_settings(cfg, checkpoint, 'epoch_1.pth') == []
    assert cfg.to_dict() == expected


CONFIG_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=5),
    lambda values: (
        st.lists(values, max_size=3)
        | st.tuples(values, values)
        | st.dictionaries(st.sampled_from(['a', 'type', 'layer.0']), values)
    ),
    max_leaves=5,
)


@given(CONFIG_VALUES)
def test_dumped_config_text_parses_to_its_values(value):
    text = Config(dict(key=value), format_python_code=False).pretty_text
    assert parse_config_text(text) == dict(key=value)


def test_config_text_is_not_executed(tmp_path):
    call = f"open('{tmp_path / 'created'}', 'w')"
    assert parse_config_text(f'a = dict(b={call}, c=inf)') == dict(a=dict(b=call, c=math.inf))
    for text in (call, 'import os', 'a = ' + '[' * 10**4, 'a = {[]: 1}'):
        assert parse_config_text(text) is None
    assert not list(tmp_path.iterdir())
