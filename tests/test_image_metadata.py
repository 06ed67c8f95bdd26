import struct
from xml.sax.saxutils import escape

import numpy as np
import pillow_heif
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, PngImagePlugin

from mmllocnet import InputError
from mmllocnet.utils.image_metadata import parse_xmp_keywords, read_image_keywords

IMAGE = Image.new('RGB', (16, 16))
KEYWORDS = ['café', '猫 & dog']


def make_xmp(**properties):
    """Return an XMP packet. The keyword argument ``dc_subject`` is the property ``dc:subject``."""
    body = ''
    for name, keywords in properties.items():
        items = ''.join(f'<rdf:li>{escape(keyword)}</rdf:li>' for keyword in keywords)
        body += '<{0}><rdf:Bag>{1}</rdf:Bag></{0}>'.format(name.replace('_', ':'), items)
    return (
        '<?xpacket begin="\ufeff"?><x:xmpmeta xmlns:x="adobe:ns:meta/">'
        '<rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">'
        '<rdf:Description xmlns:dc="http://purl.org/dc/elements/1.1/" '
        'xmlns:lr="http://ns.adobe.com/lightroom/1.0/" '
        f'xmlns:digiKam="http://www.digikam.org/ns/1.0/">{body}</rdf:Description>'
        '</rdf:RDF></x:xmpmeta><?xpacket end="w"?>'
    ).encode()


def make_iptc(keywords, encoding):
    values = [keyword.encode(encoding) for keyword in keywords]
    return b''.join(b'\x1c\x02\x19' + struct.pack('>H', len(value)) + value for value in values)


def save_with_xmp(path, xmp):
    if path.suffix == '.png':
        info = PngImagePlugin.PngInfo()
        info.add_itxt('XML:com.adobe.xmp', xmp.decode())
        IMAGE.save(path, pnginfo=info)
    elif path.suffix == '.tif':
        tifffile.imwrite(path, np.asarray(IMAGE), extratags=[(700, 'B', len(xmp), xmp)])
    else:
        (pillow_heif.from_pillow(IMAGE) if path.suffix == '.heic' else IMAGE).save(path, xmp=xmp)


@pytest.mark.parametrize('suffix', ['jpg', 'png', 'webp', 'tif', 'avif', 'heic'])
@pytest.mark.parametrize('keywords', [KEYWORDS, [], None])
def test_embedded_xmp_keywords(tmp_path, suffix, keywords):
    xmp = make_xmp() if keywords is None else make_xmp(dc_subject=keywords)
    save_with_xmp(tmp_path / f'a.{suffix}', xmp)
    assert read_image_keywords(tmp_path / f'a.{suffix}') == keywords


def test_gif_xmp_keywords(tmp_path):
    IMAGE.save(tmp_path / 'a.gif')
    trailer = b'\x01' + bytes(range(255, -1, -1)) + b'\x00'
    extension = b'\x21\xff\x0bXMP DataXMP' + make_xmp(dc_subject=KEYWORDS) + trailer
    (tmp_path / 'a.gif').write_bytes((tmp_path / 'a.gif').read_bytes()[:-1] + extension + b';')
    assert read_image_keywords(tmp_path / 'a.gif') == KEYWORDS


@pytest.mark.parametrize('encoding', ['utf-8', 'cp1252'])
def test_iptc_keywords(tmp_path, encoding):
    records = make_iptc(['café', 'dog'], encoding)
    resource = b'Photoshop 3.0\x008BIM\x04\x04\x00\x00' + struct.pack('>I', len(records)) + records
    IMAGE.save(
        tmp_path / 'a.jpg', extra=b'\xff\xed' + struct.pack('>H', len(resource) + 2) + resource
    )
    tags = [(33723, 7, len(records), records)]
    tifffile.imwrite(tmp_path / 'a.tif', np.asarray(IMAGE), extratags=tags)
    info = PngImagePlugin.PngInfo()
    info.add_text('Raw profile type iptc', f'\niptc\n{len(records)}\n{records.hex()}\n', zip=True)
    IMAGE.save(tmp_path / 'a.png', pnginfo=info)
    assert [read_image_keywords(path) for path in tmp_path.iterdir()] == [['café', 'dog']] * 3


@pytest.mark.parametrize('suffix', ['jpg', 'png', 'webp', 'tif'])
def test_windows_keywords(tmp_path, suffix):
    exif = Image.Exif()
    exif[0x9C9E] = ('; '.join(KEYWORDS) + '\0').encode('utf-16-le')
    IMAGE.save(tmp_path / f'a.{suffix}', exif=exif)
    assert read_image_keywords(tmp_path / f'a.{suffix}') == KEYWORDS


@pytest.mark.parametrize(
    'properties, expected',
    [
        (
            dict(dc_subject=['animal', 'cat', 'sofa'], lr_hierarchicalSubject=['animal|cat']),
            ['cat', 'sofa'],
        ),
        (
            dict(
                dc_subject=['darktable', 'format', 'jpg'],
                lr_hierarchicalSubject=['darktable|format|jpg'],
            ),
            [],
        ),
        (dict(dc_subject=['darktable|exported', 'animal|dog']), ['dog']),
        (
            dict(
                digiKam_TagsList=['animal', 'animal/cat', '_Digikam_Internal_Tags_/Color Label Red']
            ),
            ['cat'],
        ),
        (
            dict(
                dc_subject=['AC/DC'], lr_hierarchicalSubject=['AC/DC'], digiKam_TagsList=['AC/DC']
            ),
            ['AC/DC'],
        ),
    ],
)
def test_hierarchies_give_their_leaves_without_internal_keywords(properties, expected):
    assert parse_xmp_keywords(make_xmp(**properties)) == expected


@given(st.lists(st.text(st.characters(categories=['L', 'N', 'P']), min_size=1), unique=True))
def test_flat_keywords_round_trip(keywords):
    assert parse_xmp_keywords(make_xmp(dc_subject=keywords)) == keywords


def test_malformed_xmp_keywords_name_the_file(tmp_path):
    save_with_xmp(tmp_path / 'a.jpg', make_xmp(dc_subject=['cat'])[:-40])
    with pytest.raises(InputError, match='a.jpg: not valid XMP'):
        read_image_keywords(tmp_path / 'a.jpg')
