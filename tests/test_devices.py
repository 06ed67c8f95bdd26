import subprocess

import pytest
import torch

from mmllocnet import InputError
from mmllocnet.utils.devices import select_device

CUDA_13_ARCHITECTURES = ['sm_75', 'sm_80', 'sm_90', 'sm_100', 'sm_120', 'compute_120']


@pytest.fixture
def mock_machine(monkeypatch):
    def configure(gpu=None, capability=None, cuda='13.0', architectures=CUDA_13_ARCHITECTURES):
        """`gpu` is what nvidia-smi lists. Without `capability`, torch cannot initialise CUDA."""

        def run_nvidia_smi(command, **options):
            if gpu is None:
                raise FileNotFoundError(command[0])
            return subprocess.CompletedProcess(command, 0, f'{gpu}\n')

        monkeypatch.delenv('CUDA_VISIBLE_DEVICES', raising=False)
        monkeypatch.setattr(subprocess, 'run', run_nvidia_smi)
        monkeypatch.setattr(torch.version, 'cuda', cuda)
        monkeypatch.setattr(torch.cuda, 'is_available', lambda: capability is not None)
        monkeypatch.setattr(torch.cuda, 'device_count', lambda: 1)
        monkeypatch.setattr(torch.cuda, 'get_arch_list', lambda: architectures)
        monkeypatch.setattr(torch.cuda, 'get_device_name', lambda device: gpu)
        monkeypatch.setattr(torch.cuda, 'get_device_capability', lambda device: capability)

    return configure


@pytest.mark.parametrize(
    'machine, expected',
    [
        (dict(), 'cpu'),
        (dict(gpu='RTX 4090', capability=(8, 9)), 'cuda'),
        (dict(gpu='A later GPU', capability=(13, 0)), 'cuda'),
        (dict(capability=(9, 4), cuda=None, architectures=['gfx942']), 'cuda'),
    ],
)
def test_the_default_is_a_usable_gpu(mock_machine, machine, expected):
    mock_machine(**machine)
    assert select_device(None) == torch.device(expected)


@pytest.mark.parametrize(
    'machine, message',
    [
        (dict(gpu='V100', capability=(7, 0)), r'V100 \(compute capability 7.0\).*whl/cu126'),
        (dict(gpu='GTX 1080', capability=(6, 1)), 'GTX 1080.*whl/cu126'),
        (dict(gpu='RTX 5090', capability=(12, 0), architectures=['sm_90']), 'Install a newer'),
        (dict(gpu='T4'), 'driver for CUDA 13.0. Update the driver'),
        (dict(gpu='T4', cuda=None), 'CPU-only build.*Install a CUDA build'),
    ],
)
def test_an_unusable_gpu_is_an_error_that_says_what_to_install(mock_machine, machine, message):
    mock_machine(**machine)
    for name in (None, 'cuda'):
        with pytest.raises(InputError, match=f'{message}.*--device cpu'):
            select_device(name)
    assert select_device('cpu') == torch.device('cpu')


def test_hiding_every_gpu_selects_the_cpu(mock_machine, monkeypatch):
    mock_machine(gpu='T4')
    monkeypatch.setenv('CUDA_VISIBLE_DEVICES', '')
    assert select_device(None) == torch.device('cpu')


def test_mps_selects_the_cpu():
    assert select_device('mps') == torch.device('cpu')


@pytest.mark.parametrize(
    'name, message',
    [('gpu', "not 'gpu'"), ('cuda:-1', 'must be'), ('cuda:1', 'last GPU is cuda:0')],
)
def test_an_invalid_device_is_refused(mock_machine, name, message):
    mock_machine(gpu='T4', capability=(7, 5))
    with pytest.raises(InputError, match=message):
        select_device(name)
