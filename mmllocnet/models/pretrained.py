"""timm models with pretrained weights, and the identity of those weights."""

import os
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import huggingface_hub
import timm
from torch.overrides import TorchFunctionMode

from ..utils.cache import compute_tensors_hash
from ..utils.errors import InputError
from ..utils.safe_loading import restrict_torch_load

HUB_FILE_NAME = 'model.safetensors'


class PinnedWeights(NamedTuple):
    """A commit of a hub repository, and the :func:`compute_tensors_hash` of its weights file."""

    revision: str
    identity: str


PINNED_WEIGHTS = {
    'timm/resnet50.a1_in1k': PinnedWeights(
        '767268603ca0cb0bfe326fa87277f19c419566ef', '9e30b7e54e936b85a0c61f38848744a3'
    ),
    'timm/vgg16.tv_in1k': PinnedWeights(
        'b8d8aa2dd860af9233c8c67385a8097fd6c35d3f', 'ae4945ff4d054735047d793e7270a8a9'
    ),
    'timm/vit_base_patch14_dinov2.lvd142m': PinnedWeights(
        '4685c99dabffe5affac90bd99dbffd25801ae58d', '2ded8ac75781786df4e4bf29a2cb8f7e'
    ),
    'timm/vit_small_patch14_dinov2.lvd142m': PinnedWeights(
        '4610ca143709d58a633b6397a74412c2c3842454', 'a6c88e076ef80b043269dfb18f9ed70e'
    ),
}


def create_timm_model(
    model_name: str, pretrained: bool | str, **options: Any
) -> tuple[Any, str | None]:
    """Build a timm model. Weights in the hub's local cache load without a request.

    Args:
        model_name: A timm name.
        pretrained: True for the hub's weights, the path of a local file, or False.
        **options: For ``timm.create_model``.

    Returns:
        The model, and the identity of its pretrained weights or None. The identity is a hash of
        the file's tensors, so it depends neither on the file's format nor on ``options``.
    """
    path = None if isinstance(pretrained, bool) else os.fspath(pretrained)
    if path is not None and not os.path.isfile(path):
        raise InputError(f'{path}: no such weights file')
    try:
        with restrict_torch_load():
            return _create_model(model_name, bool(pretrained), path, options)
    except InputError:
        raise
    except Exception as error:  # The hub, pickle, safetensors and torch each have their own.
        source = f' from {path or "the Hugging Face hub"}' if pretrained else ''
        raise InputError(
            f'Cannot load {model_name}{source}: {str(error)[:400]}\n'
            'model.backbone.pretrained and detect.py --backbone-weights take a local weights file.'
        ) from error


def get_pinned_identity(model_name: str) -> str | None:
    """The identity of the hub's weights for ``model_name``, if they are pinned."""
    pinned = PINNED_WEIGHTS.get(_get_repository(model_name) or '')
    return pinned.identity if pinned else None


def describe_hub_file(model_name: str) -> str:
    """The URL of the pinned weights of ``model_name``, or else a description, for messages."""
    repository = _get_repository(model_name)
    if repository not in PINNED_WEIGHTS:
        return 'the weights file that training used'
    revision = PINNED_WEIGHTS[repository].revision
    return huggingface_hub.hf_hub_url(repository, HUB_FILE_NAME, revision=revision)


def _create_model(
    model_name: str, pretrained: bool, path: str | None, options: dict[str, Any]
) -> tuple[Any, str | None]:
    repository, pinned_identity = _get_repository(model_name), get_pinned_identity(model_name)
    has_own_source = any(name.startswith('pretrained_cfg') for name in options)
    is_from_hub = pretrained and path is None and not has_own_source
    if repository and is_from_hub:
        revision = PINNED_WEIGHTS[repository].revision if repository in PINNED_WEIGHTS else None
        path = fetch_hub_file(repository, HUB_FILE_NAME, revision, options.get('cache_dir'))
    if path is not None:
        overlay = dict(file=path, custom_load=path.endswith('.npz'))
        options['pretrained_cfg_overlay'] = {**options.get('pretrained_cfg_overlay', {}), **overlay}
    if path is None or path.endswith('.npz'):
        # Only timm can find or read these weights.
        model = timm.create_model(model_name, pretrained=pretrained, **options)
        return model, compute_tensors_hash(model.state_dict()) if pretrained else None

    identity = compute_tensors_hash(timm.models.load_state_dict(path))
    if is_from_hub and pinned_identity not in (None, identity):
        raise InputError(
            f'{os.path.realpath(path)} does not hold the pinned weights of {model_name}. '
            'Delete it, and it will be downloaded again.'
        )
    # The pinned files are known to set every parameter.
    with _SkipRandomInit() if identity == pinned_identity else nullcontext():
        return timm.create_model(model_name, pretrained=True, **options), identity


def _get_repository(model_name: str) -> str | None:
    """The repository of timm's own that has the weights as ``HUB_FILE_NAME``, if there is one."""
    if not timm.is_model(model_name):
        return None
    cfg = timm.get_pretrained_cfg(model_name)
    is_standard = cfg and (cfg.hf_hub_id or '').startswith('timm/') and not cfg.hf_hub_filename
    return cfg.hf_hub_id if cfg and is_standard else None


def fetch_hub_file(
    repository: str, file_name: str, revision: str | None, cache_dir: str | None = None
) -> str:
    """The local path of a hub file. One that is in the hub's cache costs no request."""
    location: dict[str, Any] = dict(
        repo_id=repository, filename=file_name, revision=revision, cache_dir=cache_dir
    )
    path = huggingface_hub.try_to_load_from_cache(**location)
    return path if isinstance(path, str) else huggingface_hub.hf_hub_download(**location)


class _SkipRandomInit(TorchFunctionMode):
    """In this thread, write zeros in place of random initial values, which take most of a build."""

    _FUNCTION_NAMES = frozenset({'uniform_', 'normal_', 'kaiming_uniform_', 'erfinv_'})

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if getattr(func, '__name__', None) not in self._FUNCTION_NAMES:
            return func(*args, **(kwargs or {}))
        tensor = args[0] if args else kwargs['tensor']
        tensor.detach().zero_()
        return tensor
