import io
import runpy
import struct
import warnings
import zlib

import cv2
import numpy as np
import pillow_heif
import pytest
import tifffile
import torch
from hypothesis import given
from hypothesis import strategies as st
from mmengine.dataset import Compose
from PIL import Image, ImageFile, ImageOps
from toy import paint

from mmllocnet import InputError
from mmllocnet.datasets import ResizeToPatches, build_pipeline
from mmllocnet.datasets.checks import check_images
from mmllocnet.ops import clip_boxes, project_boxes
from mmllocnet.utils import images
from mmllocnet.utils.decoders import avif
from mmllocnet.utils.decoders.png import PngDecoder
from mmllocnet.utils.images import (
    convert_array,
    find_bit_depth,
    read_image,
    read_image_shape,
    verify_image,
)
from mmllocnet.utils.parallel import thread_map

BOX = [16, 24, 56, 64]
UPRIGHT = paint([BOX], ['red'])
BGR = np.asarray(UPRIGHT)[..., ::-1]


def assert_image_close(image, expected):
    assert image.shape == expected.shape[:2] and image.pixels.dtype == np.uint8
    assert np.abs(image.pixels.astype(int) - expected).mean() < 4


@pytest.mark.parametrize(
    'name, mode',
    [('a.JPG', 'RGB'), ('a.jpg', 'CMYK'), ('a.jpg', 'L'), ('a.png', 'RGBA'), ('a.png', 'LA'),
     ('a.png', 'P'), ('ä 猫.webp', 'RGB'), ('a.tif', 'CMYK'), ('a.tiff', 'RGB'), ('a.bmp', 'RGB')],
)  # fmt: skip
def test_formats_and_modes(tmp_path, name, mode):
    image = UPRIGHT.quantize() if mode == 'P' else UPRIGHT.convert(mode)
    image.save(tmp_path / name)
    assert_image_close(read_image(tmp_path / name), np.asarray(image.convert('RGB'))[..., ::-1])


def save_with_orientation(path, orientation, image=UPRIGHT):
    """Save ``image`` as a camera would, so that its EXIF orientation restores it."""
    exif, stored = Image.Exif(), image.copy()
    stored.getexif()[0x0112] = {6: 8, 8: 6}.get(orientation, orientation)
    stored = ImageOps.exif_transpose(stored)
    exif[0x0112] = orientation
    stored.save(path, exif=exif)


@pytest.mark.parametrize('suffix', ['jpg', 'png', 'webp', 'tif', 'avif'])
@pytest.mark.parametrize('orientation', range(1, 9))
def test_exif_rotation(tmp_path, suffix, orientation):
    save_with_orientation(tmp_path / f'a.{suffix}', orientation)
    assert_image_close(read_image(tmp_path / f'a.{suffix}'), BGR)
    assert read_image_shape(tmp_path / f'a.{suffix}') == (96, 128)


@pytest.mark.parametrize('suffix', ['png', 'tif'])
@pytest.mark.parametrize('scale', [256, 257])
@pytest.mark.parametrize('grey', [False, True])
def test_8_bit_data_in_a_16_bit_file_keeps_its_brightness(tmp_path, suffix, scale, grey):
    pixels = BGR[..., 2:] if grey else BGR
    cv2.imwrite(str(tmp_path / f'a.{suffix}'), pixels.astype(np.uint16) * scale)
    assert_image_close(read_image(tmp_path / f'a.{suffix}'), pixels)


@pytest.mark.parametrize('suffix', ['png', 'tif'])
def test_16_bit_images_are_oriented(tmp_path, suffix):
    save_with_orientation(
        tmp_path / f'a.{suffix}', 6, Image.fromarray(BGR[..., 2].astype(np.uint16) << 8)
    )
    assert_image_close(read_image(tmp_path / f'a.{suffix}'), BGR[..., 2:])


def test_transparency_is_white(tmp_path):
    Image.new('RGBA', (20, 20), (9, 200, 9, 0)).save(tmp_path / 'a.png')
    assert read_image(tmp_path / 'a.png').pixels.min() == 255


@pytest.mark.parametrize('suffix', ['jpg', 'png'])
def test_a_large_image_is_downscaled_and_keeps_its_original_shape(tmp_path, suffix):
    save_with_orientation(tmp_path / f'a.{suffix}', 6)
    image = read_image(tmp_path / f'a.{suffix}', enough_pixels=32 * 24)
    assert image.shape == (96, 128) and image.pixels.shape == (24, 32, 3)


def test_verify_image_names_the_file_and_the_cause(tmp_path, monkeypatch):
    monkeypatch.setattr(images, 'MAX_PIXELS', 20_000)
    for name in ('good.jpg', 'cut.jpg', 'cut.png'):
        Image.effect_noise((100, 100), 60).save(tmp_path / name)
    for name in ('cut.jpg', 'cut.png'):
        (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:3000])
    (tmp_path / 'empty.jpg').touch()
    Image.new('L', (200, 200)).save(tmp_path / 'huge.png')
    assert verify_image(tmp_path / 'good.jpg').shape == (100, 100)
    for name, cause in {
        'cut.jpg': 'cannot',
        'cut.png': 'cannot',
        'empty.jpg': 'not a',
        'huge.png': 'larger',
        'gone.jpg': 'no such',
    }.items():
        with pytest.raises(InputError, match=f'{name}: {cause}'):
            verify_image(tmp_path / name)


def encode_image(image, format, **options):
    buffer = io.BytesIO()
    if format == 'HEIF':
        pillow_heif.from_pillow(image).save(buffer, **options)
    else:
        image.save(buffer, format, **options)
    return buffer.getvalue()


def insert_png_chunk(path, chunk_type, data, offset):
    body, content = chunk_type + data, path.read_bytes()
    chunk = struct.pack('>I', len(data)) + body + struct.pack('>I', zlib.crc32(body))
    path.write_bytes(content[:offset] + chunk + content[offset:])


@pytest.mark.parametrize('format', ['HEIF', 'AVIF', 'JPEG', 'MPO', 'GIF'])
def test_the_format_is_detected_from_the_content(tmp_path, format):
    options = dict(save_all=True, append_images=[paint([], [])]) if format == 'MPO' else {}
    (tmp_path / 'a.heic').write_bytes(encode_image(UPRIGHT, format, **options))
    assert_image_close(read_image(tmp_path / 'a.heic'), BGR)


def test_an_avif_over_pillow_s_limit_is_refused_with_that_limit(tmp_path, monkeypatch):
    UPRIGHT.save(tmp_path / 'a.avif')
    monkeypatch.setattr(avif, 'MAX_AVIF_PIXELS', 100)
    with pytest.raises(InputError, match='a.avif: larger than the limit .* for AVIF'):
        verify_image(tmp_path / 'a.avif')


def test_corrupt_exif_data_is_ignored(tmp_path):
    UPRIGHT.save(tmp_path / 'a.jpg', exif=b'Exif\0\0II*\0\xff')
    assert_image_close(read_image(tmp_path / 'a.jpg'), BGR)


def test_a_rotated_heic_is_oriented_once(tmp_path):
    stored = UPRIGHT.transpose(Image.Transpose.ROTATE_90)
    exif = Image.Exif()
    exif[0x0112] = 6
    (tmp_path / 'a.heic').write_bytes(encode_image(stored, 'HEIF', exif=exif.tobytes()))
    assert_image_close(read_image(tmp_path / 'a.heic'), BGR)
    assert read_image_shape(tmp_path / 'a.heic') == (96, 128)


def test_the_shape_of_a_png_is_read_without_decoding_and_honours_trailing_exif(tmp_path):
    exif, path = Image.Exif(), tmp_path / 'a.png'
    exif[0x0112] = 6
    content = bytearray(encode_image(UPRIGHT, 'PNG'))
    content[50:70] = bytes(20)
    path.write_bytes(content)
    insert_png_chunk(path, b'eXIf', exif.tobytes()[6:], offset=-12)
    assert read_image_shape(path) == (128, 96)
    with pytest.raises(InputError, match='cannot be read'):
        verify_image(path)


JPEG_OPTIONS = [{}, dict(progressive=True), dict(restart_marker_rows=1), dict(subsampling=0)]
GRADIENT = Image.radial_gradient('L').resize((320, 240)).convert('RGB')


@pytest.mark.parametrize('options', JPEG_OPTIONS)
@pytest.mark.parametrize(
    'image, missing_bytes',
    [(GRADIENT, 1), (GRADIENT, 2), (GRADIENT, 16), (Image.new('RGB', (640, 480), 'gray'), 2)],
)
def test_a_jpeg_without_its_last_bytes_is_read(tmp_path, options, missing_bytes, image):
    (tmp_path / 'a.jpg').write_bytes(encode_image(image, 'JPEG', **options)[:-missing_bytes])
    assert_image_close(read_image(tmp_path / 'a.jpg'), np.asarray(image))


@pytest.mark.parametrize('options', JPEG_OPTIONS)
def test_a_jpeg_without_visible_content_is_refused(tmp_path, options):
    content = encode_image(GRADIENT, 'JPEG', **options)
    end = int(0.85 * len(content))
    restart_offsets = [content.find(b'\xff\xd3')] if 'restart_marker_rows' in options else []
    for size in (*range(content.index(b'\xff\xda') + 14, end, 53), *restart_offsets):
        (tmp_path / 'a.jpg').write_bytes(content[:size])
        with pytest.raises(InputError, match='a.jpg: cannot be read: .*truncated'):
            verify_image(tmp_path / 'a.jpg')


RGB = np.asarray(UPRIGHT)
RGB_16, OPAQUE = RGB.astype(np.uint16) * 257, np.full((96, 128), 255, np.uint8)
GREY_COLORMAP = np.tile(np.arange(256, dtype=np.uint16) * 257, (3, 1))
YCBCR = np.asarray(UPRIGHT.convert('YCbCr'))


@pytest.mark.parametrize(
    'samples, options, expected',
    [
        (RGB_16.transpose(2, 0, 1), dict(photometric='rgb', planarconfig='separate'), BGR),
        (RGB_16, dict(compression='lzw', predictor=True, byteorder='>', bigtiff=True), BGR),
        (RGB, dict(compression='jpeg', tile=(32, 32)), BGR),
        (YCBCR, dict(photometric='ycbcr', subsampling=(1, 1)), BGR),
        (np.dstack([RGB, OPAQUE]), dict(photometric='rgb', extrasamples=['assocalpha']), BGR),
        (np.dstack([RGB_16, 0 * OPAQUE]), dict(extrasamples=['unassalpha']), OPAQUE[..., None]),
        (65535 - RGB_16[..., 0], dict(photometric='miniswhite'), BGR[..., 2:]),
        (255 - RGB[..., 0], dict(photometric='miniswhite'), BGR[..., 2:]),
        (RGB[..., 0] > 200, dict(photometric='miniswhite'), 255 * (BGR[..., 2:] <= 200)),
        (RGB[..., 0], dict(colormap=GREY_COLORMAP), BGR[..., 2:]),
        (RGB_16 >> 4, dict(extratags=[(281, 'H', 3, (4095,) * 3)]), BGR),
        (RGB_16 >> 4, dict(metadata=None, description='<Pixels SignificantBits="12"/>'), BGR),
        (RGB_16 | 1, dict(iccprofile=b'profile'), BGR),
    ],
)  # fmt: skip
def test_tiff_sample_layouts(tmp_path, samples, options, expected):
    tifffile.imwrite(tmp_path / 'a.tif', samples, **options)
    assert_image_close(read_image(tmp_path / 'a.tif'), expected)


@pytest.mark.parametrize('subfiletype', [0, 1])
def test_tiff_thumbnails_and_pyramid_levels_are_not_pages(tmp_path, subfiletype):
    with tifffile.TiffWriter(tmp_path / 'a.tif') as writer:
        for stride in (8, 1, 2):
            writer.write(RGB[::stride, ::stride], subfiletype=subfiletype * (stride > 1))
    assert_image_close(read_image(tmp_path / 'a.tif'), BGR)


@pytest.mark.parametrize(
    'shape, dtype, options, cause',
    [
        ((5, 9, 9), 'H', {}, 'a multi-page TIFF with 5 pages'),
        ((9, 9, 6), 'H', dict(planarconfig='contig'), 'a multi-band TIFF with 6 bands'),
        ((4, 9, 9), 'B', dict(planarconfig='separate'), 'a multi-band TIFF with 4 bands'),
        ((9, 9), 'f', {}, 'a TIFF with float32 samples'),
    ],
)
def test_an_unsupported_tiff_is_described(tmp_path, shape, dtype, options, cause):
    tifffile.imwrite(tmp_path / 'a.tif', np.ones(shape, dtype), photometric='minisblack', **options)
    with pytest.raises(InputError, match=f'a.tif: {cause}'):
        verify_image(tmp_path / 'a.tif')


@pytest.mark.parametrize('suffix', ['png', 'tif'])
@pytest.mark.parametrize('bit_depth', [8, 10, 12, 14, 16])
@pytest.mark.parametrize('grey', [False, True])
def test_16_bit_files_keep_their_brightness(tmp_path, suffix, bit_depth, grey):
    pixels = BGR[..., 2:] if grey else BGR
    # The offset keeps 16-bit data from being multiples of 257.
    samples = (pixels / 255 * (2**bit_depth - 1) + 0.1).round().astype(np.uint16) + (bit_depth > 8)
    cv2.imwrite(str(tmp_path / f'a.{suffix}'), samples)
    for image in (read_image(tmp_path / f'a.{suffix}'), convert_array(samples)):
        assert image.bit_depth == bit_depth and (image.pixels == pixels).all()


@pytest.mark.parametrize(
    'samples, bit_depth, expected',
    [
        ([0, 200, 1000], 12, [0, 12, 62]),
        ([0, 200, 4095], 12, [0, 12, 255]),
        ([0, 200, 1000], None, [0, 50, 249]),
        ([0, 200, 16383], 12, [0, 3, 255]),
        ([1000, 30000, 65535], None, [4, 117, 255]),
        ([0, 257, 2570], 12, [0, 1, 10]),
    ],
)
def test_undeclared_samples_scale_linearly(samples, bit_depth, expected):
    image = convert_array(np.array([samples], np.uint16), bit_depth=bit_depth)
    assert image.pixels[0, :, 0].tolist() == expected


def test_the_bit_depth_is_found_over_undeclared_images_alone(tmp_path, monkeypatch):
    sparse = np.zeros((600, 600), np.uint16)
    sparse[1, 1] = 4095
    cv2.imwrite(str(tmp_path / 'sparse.tif'), sparse)
    tifffile.imwrite(tmp_path / 'dark.tif', np.full((4, 4), 200, np.uint16))
    tifffile.imwrite(tmp_path / 'declared.tif', RGB_16 | 1, iccprofile=b'profile')
    tifffile.imwrite(tmp_path / 'widened.tif', RGB_16)
    UPRIGHT.save(tmp_path / '8-bit.png')
    paths = sorted(map(str, tmp_path.iterdir()))
    assert check_images(paths) == 12
    monkeypatch.setattr(PngDecoder, 'decode', lambda *_: pytest.fail('decoded an 8-bit file'))
    assert find_bit_depth([*paths, tmp_path / 'missing.png']) == 12
    assert find_bit_depth([path for path in paths if 'sparse' not in path]) == 8
    assert find_bit_depth([tmp_path / '8-bit.png', tmp_path / 'widened.tif']) is None


def test_an_invalid_bit_depth_is_refused():
    with pytest.raises(InputError, match='bit_depth must be one of .*, not 32'):
        build_pipeline([dict(type='LoadImageFromFile', bit_depth=32)])


def test_a_16_bit_png_with_a_colour_space_is_scaled_linearly(tmp_path):
    cv2.imwrite(str(tmp_path / 'a.png'), np.array([[1000, 30000]], np.uint16))
    insert_png_chunk(tmp_path / 'a.png', b'sRGB', b'\0', offset=33)
    assert read_image(tmp_path / 'a.png').pixels[0, :, 0].tolist() == [4, 117]


def test_large_images_are_decoded_one_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr(images, '_MAX_CONCURRENT_PIXELS', 100)
    UPRIGHT.save(tmp_path / 'a.png')
    decode, active, active_counts = PngDecoder.decode, set(), []

    def count_active_decoders(decoder, reduction):
        active.add(decoder)
        samples = decode(decoder, reduction)
        active_counts.append(len(active))
        active.remove(decoder)
        return samples

    monkeypatch.setattr(PngDecoder, 'decode', count_active_decoders)
    list(thread_map(read_image, [tmp_path / 'a.png'] * 40, workers=4))
    assert active_counts == [1] * 40


def test_pillow_s_global_state_is_unchanged(tmp_path):
    (tmp_path / 'a.heic').write_bytes(encode_image(UPRIGHT, 'HEIF'))
    with warnings.catch_warnings(record=True):
        warnings.resetwarnings()
        runpy.run_module(images.__name__)['read_image'](tmp_path / 'a.heic')
        assert not warnings.filters
    assert 'HEIF' not in Image.OPEN and not ImageFile.LOAD_TRUNCATED_IMAGES


@pytest.mark.filterwarnings('ignore')
@pytest.mark.parametrize('format', ['JPEG', 'PNG', 'TIFF', 'WEBP', 'AVIF', 'HEIF', 'GIF', 'BMP'])
def test_a_corrupt_file_is_read_or_raises_input_error(tmp_path, format):
    content = encode_image(UPRIGHT.resize((32, 24)), format)

    @given(st.integers(0, min(len(content), 400) - 1), st.integers(0, 255), st.booleans())
    def check_mutation(offset, value, is_truncated):
        tail = b'' if is_truncated else content[offset + 1 :]
        (tmp_path / 'a').write_bytes(content[:offset] + bytes([value]) + tail)
        try:
            assert verify_image(tmp_path / 'a').shape == read_image_shape(tmp_path / 'a')
        except InputError as error:
            assert str(error).startswith(f'{tmp_path / "a"}: ')

    check_mutation()


@pytest.mark.parametrize('shape', [(20, 20), (375, 500), (500, 375), (30, 9000), (1, 1)])
def test_every_shape_gets_about_the_same_number_of_patches(shape):
    height, width = ResizeToPatches(768)(dict(img=np.zeros((*shape, 3), np.uint8)))['img_shape']
    assert height % 14 == width % 14 == 0 and abs(height * width / 14**2 - 768) < 20


RESIZE = dict(type='Resize', scale=(300, 200), keep_ratio=True)
FLIP = dict(type='RandomFlip', prob=1.0)


@pytest.mark.parametrize(
    'steps',
    [
        [dict(type='ResizeToPatches', num_patches=200), FLIP],
        [FLIP, dict(type='RandomChoiceResize', scales=[(200, 90), (90, 300)])],
        [
            RESIZE,
            dict(type='RandomCrop', crop_size=(200, 150), allow_negative_crop=True),
            FLIP,
            RESIZE,
        ],
    ],
)
def test_boxes_land_on_the_square_after_any_transform(tmp_path, steps):
    save_with_orientation(tmp_path / 'a.png', 6)
    load = [dict(type='LoadImageFromFile'), RESIZE]
    pipeline = Compose(build_pipeline([*load, *steps, dict(type='PackTagInputs')]))
    for seed in range(3):
        np.random.seed(seed)
        picture, sample = pipeline(dict(img_path=str(tmp_path / 'a.png'))).values()
        y, x = (picture[2] > 175).nonzero().T
        box = project_boxes(torch.tensor(BOX).float(), sample.homography_matrix)
        assert sample.ori_shape == (96, 128)
        expected = torch.stack([x.min(), y.min(), x.max() + 1, y.max() + 1]).tolist()
        assert clip_boxes(box, picture.shape[1:]).tolist() == pytest.approx(expected, abs=1.5)


@pytest.mark.parametrize(
    'step',
    [
        dict(type='RandomAffine'),
        dict(type='mmengine.Resize', scale=9),
        dict(type='RandomChoice', transforms=[[RESIZE], [dict(type='Expand')]]),
    ],
)
def test_a_transform_with_no_homography_is_refused(step):
    with pytest.raises(InputError, match='records no homography'):
        build_pipeline([step])
