import huggingface_hub
import pytest
from hypothesis import settings
from mmengine.registry import init_default_scope
from toy import make_dense_toy_config, make_squares, make_toy_config

import mmllocnet

settings.register_profile('quick', max_examples=40, deadline=None, derandomize=True, database=None)
settings.load_profile('quick')


@pytest.fixture(scope='session', autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv('MMLLOCNET_CACHE', str(tmp_path_factory.mktemp('cache')))
        init_default_scope('mmdet')
        yield


@pytest.fixture(scope='session', autouse=True)
def offline_hub(tmp_path_factory):
    """An empty hub cache and no downloads, in this process and in its subprocesses."""

    def refuse_download(repo_id, **_):
        raise ConnectionError(f'The tests do not download {repo_id}.')

    cache_directory = str(tmp_path_factory.mktemp('hub'))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv('HF_HUB_CACHE', cache_directory)
        patch.setenv('HF_HUB_OFFLINE', '1')
        patch.setattr(huggingface_hub.constants, 'HF_HUB_CACHE', cache_directory)
        patch.setattr(huggingface_hub.constants, 'HF_HUB_OFFLINE', True)
        patch.setattr(huggingface_hub, 'hf_hub_download', refuse_download)
        yield


@pytest.fixture(scope='session')
def squares_dataset(tmp_path_factory):
    """A directory of painted squares, with train.json and val.json."""
    root = tmp_path_factory.mktemp('squares')
    make_squares(root, 'train', 25, seed=0)
    make_squares(root, 'val', 11, seed=1)
    return root


@pytest.fixture(scope='session')
def trained_run(squares_dataset, tmp_path_factory):
    """The work dir and the metrics of a finished run on the squares, with all its checkpoints."""
    work_dir = tmp_path_factory.mktemp('run')
    return work_dir, mmllocnet.train(make_toy_config(squares_dataset, work_dir))


@pytest.fixture(scope='session')
def dense_run(squares_dataset, tmp_path_factory):
    """The same for the dense recipe."""
    work_dir = tmp_path_factory.mktemp('dense_run')
    return work_dir, mmllocnet.train(make_dense_toy_config(squares_dataset, work_dir))
