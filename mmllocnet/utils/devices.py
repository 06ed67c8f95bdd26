"""Choosing the device, and explaining a GPU that the installed torch cannot use."""

import logging
import os
import re
import subprocess

import torch
from mmengine.logging import print_log

from .errors import InputError

_INSTALL_COMMAND = 'pip install --force-reinstall torch torchvision'
_CUDA_12_COMMAND = f'{_INSTALL_COMMAND} --index-url https://download.pytorch.org/whl/cu126'
_INSTALL_PAGE = 'https://pytorch.org/get-started/locally/'
_CPU_ADVICE = 'To run on the CPU, pass --device cpu.'


def select_device(name: str | None) -> torch.device:
    """The device to run on.

    Args:
        name: ``'cpu'``, ``'cuda'`` or ``'cuda:N'``. ``None`` selects the GPU if the machine has
            an NVIDIA one, and the CPU otherwise. ``'mps'`` selects the CPU, with a warning.

    Raises:
        InputError: ``name`` is invalid, or the installed torch cannot use the GPU.
    """
    if name is None:
        name = 'cuda' if torch.cuda.is_available() or _find_nvidia_gpu() else 'cpu'
    name = str(name)
    if not re.fullmatch(r'(cpu|cuda|mps)(:(0|[1-9][0-9]?))?', name):
        raise InputError(f"device must be 'cpu', 'cuda' or 'cuda:N', not {name!r}.")
    device = torch.device(name)
    if device.type == 'mps':
        print_log("Apple's GPU (mps) is not supported: using the CPU.", 'current', logging.WARNING)
    if device.type != 'cuda':
        return torch.device('cpu')
    _check_cuda_runtime()
    if (device.index or 0) >= (gpu_count := torch.cuda.device_count()):
        raise InputError(f'device {name} does not exist: the last GPU is cuda:{gpu_count - 1}.')
    _check_compute_capability(device)
    return device


def describe_device(device: torch.device) -> str:
    """The device and its hardware, for the log."""
    if device.type == 'cuda':
        return f'{device} ({torch.cuda.get_device_name(device)})'
    return f'cpu (threads: {torch.get_num_threads()})'


def _find_nvidia_gpu() -> str | None:
    """The name of a GPU that the driver lists, unless ``CUDA_VISIBLE_DEVICES`` hides them all."""
    if os.environ.get('CUDA_VISIBLE_DEVICES') in ('', '-1'):
        return None
    command = ['nvidia-smi', '--query-gpu=name', '--format=csv,noheader']
    try:
        output = subprocess.run(command, capture_output=True, text=True, check=True, timeout=20)
    except (OSError, subprocess.SubprocessError):
        return None
    return next(iter(output.stdout.splitlines()), None)


def _check_cuda_runtime() -> None:
    if torch.cuda.is_available():
        return
    gpu_name = _find_nvidia_gpu()
    if gpu_name is None:
        raise InputError(
            f'device is cuda, but no NVIDIA GPU with a driver is visible. {_CPU_ADVICE}'
        )
    if torch.version.cuda is None:
        raise InputError(
            f'torch {torch.__version__} is a CPU-only build and cannot use the {gpu_name}. '
            f'Install a CUDA build from {_INSTALL_PAGE}. {_CPU_ADVICE}'
        )
    raise InputError(
        f'torch {torch.__version__} cannot initialise the {gpu_name}: it needs an NVIDIA driver '
        f'for CUDA {torch.version.cuda}. Update the driver, or install a build for the CUDA '
        f'version that nvidia-smi shows (for CUDA 12: `{_CUDA_12_COMMAND}`). {_CPU_ADVICE}'
    )


def _check_compute_capability(device: torch.device) -> None:
    """Refuse a GPU for which torch has no kernels: ``is_available()`` is true for it too."""
    capability = torch.cuda.get_device_capability(device)
    targets = [
        (kind, divmod(int(version), 10))
        for kind, version in re.findall(r'(sm|compute)_(\d+)', ' '.join(torch.cuda.get_arch_list()))
    ]
    # A binary (sm) runs within its major version, and PTX (compute) on every later GPU.
    # A ROCm build lists neither.
    if not targets or any(
        target <= capability and (kind == 'compute' or target[0] == capability[0])
        for kind, target in targets
    ):
        return
    is_older = capability < max(target for _, target in targets)
    advice = f'Run `{_CUDA_12_COMMAND}`' if is_older else f'Install a newer one: {_INSTALL_PAGE}'
    raise InputError(
        f'torch {torch.__version__} has no kernels for the {torch.cuda.get_device_name(device)} '
        f'(compute capability {capability[0]}.{capability[1]}). {advice}. {_CPU_ADVICE}'
    )
