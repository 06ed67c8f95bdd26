import subprocess
import sys
from pathlib import Path

# It imports what the package depends on first, so that only the package's own effects remain.
SCRIPT = """
import gc, os, tempfile, warnings
import cv2, huggingface_hub, mmcv.cnn, mmdet.registry, mmengine.runner, numba, timm, torch
import scipy.io, scipy.special
from PIL import Image, ImageFile


def get_process_state():
    return dict(
        environment=dict(os.environ),
        warning_filters=list(warnings.filters),
        pillow=(Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES),
        torch=(torch.load, torch.get_num_threads()),
        numba_cache=numba.config.CACHE_DIR,
        is_gc_enabled=gc.isenabled(),
    )


def refuse_write(*args, **kwargs):
    raise PermissionError('read-only file system')


expected = get_process_state()
# Numba probes each cache directory with this. File modes would not stop root.
tempfile.TemporaryFile = refuse_write
import mmllocnet

actual = get_process_state()
for key, value in expected.items():
    assert actual[key] == value, (key, [x for x in actual[key] if x not in value])
"""


def test_import_needs_no_writable_directory_and_leaves_the_process_unchanged():
    result = subprocess.run(
        [sys.executable, '-c', SCRIPT],
        cwd=Path(__file__).parents[1],
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
