import hashlib
import io
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from mmllocnet import InputError
from mmllocnet.datasets import download


def make_archive():
    buffer, member = io.BytesIO(), tarfile.TarInfo('VOCdevkit/VOC2007/a.txt')
    member.size = 200_000
    with tarfile.open(fileobj=buffer, mode='w') as tar:
        tar.addfile(member, io.BytesIO(b'x' * member.size))
    return buffer.getvalue()


CONTENT = make_archive()
MD5 = hashlib.md5(CONTENT).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        requested_start = int(self.headers.get('Range', 'bytes=0-')[6:-1])
        start = requested_start if self.server.honours_ranges else 0
        self.server.starts.append(requested_start)
        self.send_response(206 if start else 200)
        self.send_header('Content-Length', str(len(CONTENT) - start))
        self.end_headers()
        # The first connection breaks half-way.
        self.wfile.write(CONTENT[start : 100_000 if len(self.server.starts) == 1 else None])

    def log_message(self, *args):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv('no_proxy', '127.0.0.1')
    with HTTPServer(('127.0.0.1', 0), Handler) as server:
        server.starts, server.honours_ranges = [], True
        server.url = f'http://127.0.0.1:{server.server_port}/voc.tar'
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize('honours_ranges', [True, False])
def test_a_broken_download_resumes_and_unpacks(server, tmp_path, monkeypatch, honours_ranges):
    server.honours_ranges = honours_ranges
    entry = dict(url=server.url, filename='voc.tar', md5=MD5)
    monkeypatch.setattr(download, 'DATASET_YEAR_DICT', {'2007': entry, '2007-test': entry})
    with pytest.raises(InputError, match='resume'):
        download.download_voc(tmp_path)
    download.download_voc(tmp_path)
    assert server.starts == [0, 100_000]
    assert (tmp_path / 'VOCdevkit/VOC2007/a.txt').stat().st_size == 200_000


def test_a_wrong_checksum_leaves_no_file(server, tmp_path):
    server.starts.append(None)
    with pytest.raises(InputError, match='checksum'):
        download.download(server.url, tmp_path / 'voc.tar', '0' * 32)
    assert not list(tmp_path.iterdir())


def write_archive(directory, monkeypatch, member):
    path = directory / 'voc.tar'
    with tarfile.open(path, 'w') as archive:
        archive.addfile(member)
    entry = dict(url='', filename=path.name, md5=hashlib.md5(path.read_bytes()).hexdigest())
    monkeypatch.setattr(download, 'DATASET_YEAR_DICT', {'2012': entry})


def test_extraction_needs_no_tarfile_filter(tmp_path, monkeypatch):
    # The signature before Python 3.10.12.
    monkeypatch.setattr(tarfile.TarFile, 'extractall', lambda self, path: None)
    write_archive(tmp_path, monkeypatch, tarfile.TarInfo('VOCdevkit/a.txt'))
    download.download_voc(tmp_path, 2012)
    assert (tmp_path / 'VOCdevkit/a.txt').read_bytes() == b''


@pytest.mark.parametrize('name, kind', [('../a.txt', tarfile.REGTYPE), ('link', tarfile.SYMTYPE)])
def test_links_and_paths_outside_the_directory_are_refused(tmp_path, monkeypatch, name, kind):
    member, directory = tarfile.TarInfo(name), tmp_path / 'data'
    member.type = kind
    directory.mkdir()
    write_archive(directory, monkeypatch, member)
    with pytest.raises(InputError, match='not a regular file below'):
        download.download_voc(directory, 2012)
    assert sorted(path.name for path in tmp_path.rglob('*')) == ['data', 'voc.tar']
