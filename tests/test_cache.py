import os
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mmllocnet import InputError
from mmllocnet.utils import cache
from mmllocnet.utils.cache import DiskCache, compute_hash
from mmllocnet.utils.cache_budget import CacheBudget
from mmllocnet.utils.files import atomic_path

ENTRY_BYTES = 100_000
HEX_NAME = 'a' * 32


def make_entry(value):
    return dict(x=torch.full((ENTRY_BYTES // 4,), value, dtype=torch.int32))


def fetch_value(disk_cache, value):
    return int(disk_cache.fetch('key', lambda: make_entry(value))['x'].max())


def list_keys(disk_cache):
    return sorted(path.name.split('.')[0] for path in disk_cache.directory.iterdir())


def set_access_time(disk_cache, key, seconds):
    os.utime(next(disk_cache.directory.glob(f'{key}.*')), (seconds, seconds))


@pytest.fixture
def cache_root(tmp_path, monkeypatch):
    """An empty cache with a budget of three entries."""
    monkeypatch.setenv('MMLLOCNET_CACHE', str(tmp_path))
    monkeypatch.setenv('MMLLOCNET_CACHE_GB', str(3.5 * ENTRY_BYTES / 1e9))
    return tmp_path


@pytest.fixture
def logged_messages(monkeypatch):
    messages = []
    monkeypatch.setattr(cache, 'print_log', lambda message, *_: messages.append(message))
    return messages


@pytest.mark.parametrize(
    'corrupt',
    [
        lambda content: content[:-1],
        lambda content: content[:-1] + b'\x01',
        lambda content: content.replace(b'"I32"', b'"F32"'),
        lambda content: content.replace(b'"x"', b'"y"'),
        lambda content: bytes(len(content)),
    ],
    ids=['truncated', 'value', 'dtype', 'name', 'zeroed'],
)
def test_a_corrupt_entry_is_a_miss_even_after_a_hit(cache_root, corrupt):
    disk_cache = DiskCache('test')
    assert [fetch_value(disk_cache, value) for value in (1, 2)] == [1, 1]
    (path,) = disk_cache.directory.iterdir()
    path.write_bytes(corrupt(path.read_bytes()))
    assert [fetch_value(disk_cache, value) for value in (3, 4)] == [3, 3]


@given(
    st.lists(st.integers(0, 3), max_size=3),
    st.sampled_from([torch.bfloat16, torch.int64, torch.bool]),
)
def test_any_shape_dtype_and_layout_is_restored(shape, dtype):
    tensor = torch.arange(torch.Size(shape).numel()).view(shape).to(dtype)
    tensor = tensor.permute(list(reversed(range(len(shape)))))
    disk_cache = DiskCache('test')
    assert disk_cache.store('key', dict(x=tensor))
    torch.testing.assert_close(disk_cache.load('key'), dict(x=tensor), atol=0, rtol=0)


def test_the_checksum_is_verified_once(cache_root, monkeypatch):
    disk_cache = DiskCache('test')
    assert [fetch_value(disk_cache, value) for value in (1, 2)] == [1, 1]
    monkeypatch.delattr(cache, 'compute_tensors_hash')
    assert fetch_value(pickle.loads(pickle.dumps(disk_cache)), 3) == 1


def test_loaded_tensors_are_independent_of_the_file(cache_root):
    disk_cache = DiskCache('test')
    disk_cache.store('key', make_entry(1))
    disk_cache.load('key')['x'].zero_()
    loaded = disk_cache.load('key')['x']
    disk_cache.store('key', make_entry(2))
    shutil.rmtree(disk_cache.directory)
    assert loaded.unique().tolist() == [1]
    assert [fetch_value(disk_cache, value) for value in (3, 4)] == [3, 3]


def test_the_least_recently_used_entry_of_any_kind_is_evicted(cache_root):
    earlier_run, current_run = DiskCache('first'), DiskCache('second')
    earlier_run.budget_bytes = 1e9
    for seconds, key in enumerate('acb'):
        earlier_run.store(key, make_entry(1))
        set_access_time(earlier_run, key, seconds)
    assert earlier_run.load('a') is not None
    assert current_run.store('d', make_entry(1))
    assert list_keys(earlier_run) == ['a', 'b']


def test_a_dataset_over_the_budget_does_not_thrash(cache_root, logged_messages, monkeypatch):
    scans, scan_entries = [], CacheBudget._scan_entries
    monkeypatch.setattr(CacheBudget, '_scan_entries', lambda self: scans.append(scan_entries(self)))
    disk_cache, misses = DiskCache('test'), []
    for key in 'abcde' * 2:
        disk_cache.fetch(key, lambda key=key: misses.append(key) or make_entry(1))
    assert ''.join(misses) == 'abcdede'
    assert len(scans) == 1
    assert ['MMLLOCNET_CACHE_GB' in message for message in logged_messages] == [True]


def test_threads_stay_within_the_budget(cache_root):
    disk_cache = DiskCache('test')
    with ThreadPoolExecutor(8) as executor:
        results = list(executor.map(disk_cache.store, 'abcdefgh', map(make_entry, range(8))))
    assert sum(results) == len(list_keys(disk_cache)) == 3


def test_only_the_cache_s_own_files_are_evicted(cache_root):
    version_1_entry = f'features/{HEX_NAME}/{HEX_NAME}.safetensors'
    user_files = [
        'model.safetensors',
        f'features/{HEX_NAME}/model.safetensors',
        f'features/notes/{HEX_NAME}.safetensors',
        f'runs/{HEX_NAME}/{HEX_NAME}.safetensors',
    ]
    for seconds, name in enumerate([*user_files, version_1_entry]):
        (cache_root / name).parent.mkdir(parents=True, exist_ok=True)
        (cache_root / name).write_bytes(bytes(3 * ENTRY_BYTES))
        os.utime(cache_root / name, (seconds, seconds))
    disk_cache = DiskCache('test')
    assert [disk_cache.store(key, make_entry(1)) for key in 'abcd'] == [True, True, True, False]
    assert all((cache_root / name).exists() for name in user_files)
    assert not (cache_root / version_1_entry).exists()


@pytest.mark.parametrize('text', ['-1', 'nan', '20GB'])
def test_an_invalid_budget_is_refused(monkeypatch, text):
    monkeypatch.setenv('MMLLOCNET_CACHE_GB', text)
    with pytest.raises(InputError, match=f'MMLLOCNET_CACHE_GB.*"{text}"'):
        DiskCache('test')


@pytest.mark.parametrize('failure', ['nearly full', 'full while writing'])
def test_a_full_disk_costs_only_time(cache_root, monkeypatch, logged_messages, failure):
    def save_file(tensors, path, metadata):
        path.write_bytes(b'half')
        raise OSError(28, 'No space left on device')

    if failure == 'nearly full':
        monkeypatch.setattr(cache, 'RESERVED_BYTES', 2 * shutil.disk_usage(cache_root).total)
    else:
        monkeypatch.setattr(cache, 'save_file', save_file)
    disk_cache = DiskCache('test')
    assert [fetch_value(disk_cache, value) for value in (1, 2)] == [1, 2]
    assert list_keys(disk_cache) == [] and len(logged_messages) == 1


def test_the_hashes_that_checkpoints_store_are_stable():
    assert compute_hash([('a.jpg', 10, [0])]) == 'dc06499b7326b9793c419926ed70266d'
    assert (
        cache.compute_tensors_hash(dict(b=torch.ones(2, 3), a=torch.arange(4)))
        == 'b5b99729ecd7c05e1761ce4202ad5468'
    )


def test_an_interrupted_write_leaves_the_old_file(tmp_path):
    (tmp_path / 'a').write_text('old')
    with pytest.raises(KeyboardInterrupt), atomic_path(tmp_path / 'a') as partial:
        partial.write_text('ne')
        raise KeyboardInterrupt
    assert [path.read_text() for path in tmp_path.iterdir()] == ['old']
