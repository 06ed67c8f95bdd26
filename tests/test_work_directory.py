"""Training removes only its own files, and only after the input checks."""

import shutil

import pytest
import torch
from filelock import FileLock
from mmdet.registry import HOOKS
from mmengine.config import Config
from mmengine.hooks import Hook
from toy import ROI_CUSTOM, make_toy_config

from mmllocnet import InputError, train
from mmllocnet.apis.work_directory import LOCK_FILE, WorkDirectory


@HOOKS.register_module()
class InterruptHook(Hook):
    def before_train_epoch(self, runner):
        raise KeyboardInterrupt


def read_files(directory):
    return {x.name: x.read_bytes() for x in directory.glob('[!.]*') if x.is_file()}


@pytest.fixture
def finished_run(trained_run, tmp_path):
    return shutil.copytree(trained_run[0], tmp_path / 'run')


def make_work_directory(path, resume=False, overwrite=False, config_path=ROI_CUSTOM):
    cfg = Config(dict(work_dir=str(path)), cfg_text=' ', filename=str(config_path))
    return cfg, WorkDirectory(cfg, resume, overwrite)


def test_an_interrupted_overwrite_leaves_nothing_of_the_old_run(finished_run, squares_dataset):
    (finished_run / 'notes.txt').write_text('mine')
    cfg = make_toy_config(squares_dataset, finished_run, custom_hooks=[dict(type='InterruptHook')])
    with pytest.raises(KeyboardInterrupt):
        train(cfg, overwrite=True)
    files = read_files(finished_run)
    assert (
        files.keys() == {'notes.txt', ROI_CUSTOM.name}
        and b'InterruptHook' in files[ROI_CUSTOM.name]
    )
    assert make_work_directory(finished_run, resume=True)[1].select_checkpoint() is None


@pytest.mark.parametrize(
    'mistake, error',
    [(dict(load_from='missing.pth'), InputError), (dict(model__neck__typo=1), TypeError)],
)
def test_a_mistake_with_overwrite_loses_nothing(finished_run, squares_dataset, mistake, error):
    expected = read_files(finished_run)
    with pytest.raises(error):
        train(make_toy_config(squares_dataset, finished_run, **mistake), overwrite=True)
    assert read_files(finished_run) == expected


@pytest.mark.parametrize(
    'name',
    [
        *('report.html', 'metrics.json', 'localizations.json', 'heatmaps.safetensors'),
        *('last_checkpoint', 'model.pth', 'epoch_1.pth', ROI_CUSTOM.name),
    ],
)
def test_a_file_that_training_did_not_write_is_refused(tmp_path, name):
    if name.endswith('.pth'):
        torch.save(dict(state_dict={}), tmp_path / name)
    else:
        (tmp_path / name).write_text('{"info": "mine"}')
    with pytest.raises(InputError, match=f'did not write: {name}'):
        make_work_directory(tmp_path, overwrite=True)[1].select_checkpoint()


def test_resuming_an_earlier_epoch_removes_what_followed_it(finished_run):
    config_path = finished_run / ROI_CUSTOM.name
    expected = config_path.read_text() + '# My edit.\n'
    config_path.write_text(expected)
    resume = str(finished_run / 'epoch_2.pth')
    cfg, directory = make_work_directory(finished_run, resume, config_path=config_path)
    directory.start_run(cfg, directory.select_checkpoint())
    assert read_files(finished_run).keys() == {'epoch_1.pth', 'epoch_2.pth', ROI_CUSTOM.name}
    assert config_path.read_text() == expected


def test_two_runs_cannot_share_a_directory(finished_run, squares_dataset):
    expected = read_files(finished_run)
    with FileLock(finished_run / LOCK_FILE), pytest.raises(InputError, match='Another run is'):
        train(make_toy_config(squares_dataset, finished_run), overwrite=True)
    assert read_files(finished_run) == expected
    # A lock file that no process holds, as a killed run leaves it, is no obstacle.
    (finished_run / LOCK_FILE).touch()
    checkpoint = make_work_directory(finished_run, resume=True)[1].select_checkpoint()
    assert checkpoint == finished_run / 'epoch_5.pth'


def test_of_two_runs_that_start_together_one_is_refused(tmp_path):
    first, second = (make_work_directory(tmp_path / 'run')[1] for _ in range(2))
    assert first.select_checkpoint() is None and second.select_checkpoint() is None
    first.lock(None)
    with pytest.raises(InputError, match='Another run is'):
        second.lock(None)
