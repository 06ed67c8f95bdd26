"""The mmllocnet command, and shipped configs by name."""

import configparser
import pkgutil
import shutil
import sys

import pytest
from commands import list_files, run_tool
from toy import CUSTOM, REPO

from mmllocnet import InputError, load_config
from mmllocnet.apis import commands


def run_console_script(monkeypatch, *args):
    """Call the entry point that setup.cfg declares, and return its exit status or message."""
    setup = configparser.ConfigParser()
    setup.read(REPO / 'setup.cfg')
    name, entry_point = setup['options.entry_points']['console_scripts'].strip().split(' = ')
    monkeypatch.setattr(sys, 'argv', [name, *map(str, args)])
    with pytest.raises(SystemExit) as caught:
        pkgutil.resolve_name(entry_point)()
    return caught.value.code


@pytest.mark.parametrize('config_name', [None, 'ml-locnet_dinov2-b_custom'])
def test_train_gets_the_same_arguments_from_the_command_and_the_script(monkeypatch, config_name):
    calls = []
    monkeypatch.setattr(commands.train, 'train', lambda cfg, *x: calls.append((cfg.to_dict(), *x)))
    options = ['--work-dir', 'run', '--device', 'cpu', '--overwrite', '--cfg-options', 'a.b=1']
    config_options = ['--config', config_name] if config_name else []
    assert run_console_script(monkeypatch, 'train', 'data', *config_options, *options) is None
    config_path = CUSTOM.with_stem(config_name or CUSTOM.stem)
    assert run_tool(monkeypatch, 'train.py', config_path, '--data-root', 'data', *options) is None
    (cfg, resume, overwrite), script_call = calls
    assert (cfg, resume, overwrite) == script_call and overwrite and not resume
    assert cfg['train_dataloader']['dataset']['data_root'] == 'data' and cfg['a'] == dict(b=1)


def test_the_command_checks_data_detects_and_exports(
    trained_run, squares_dataset, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    for name, index in dict(blue='00', green='02').items():
        (tmp_path / 'data' / name).mkdir(parents=True)
        shutil.copy(squares_dataset / f'train/{index}.png', tmp_path / 'data' / name)
    assert run_console_script(monkeypatch, 'check-data', 'data') is None
    assert '2 training images, 2 classes' in capsys.readouterr().out
    for args in (
        ('detect', trained_run[0] / 'model.pth', 'data', '--out', 'out'),
        ('export', 'out/detections.json', '--format', 'voc', '--out', 'voc'),
    ):
        assert run_console_script(monkeypatch, *args) is None
    assert list_files(tmp_path / 'voc') == ['blue/00.xml', 'green/02.xml']
    assert '<name>green</name>' in (tmp_path / 'voc/green/02.xml').read_text()


def test_a_mistake_ends_the_command_with_one_message(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    message = run_console_script(monkeypatch, 'train', 'missing')
    assert message.startswith('error: ') and 'missing: no such directory' in message
    assert run_console_script(monkeypatch) == 2


@pytest.mark.parametrize('name', [CUSTOM.name, CUSTOM.stem])
def test_a_shipped_config_loads_by_name_from_any_directory(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    assert load_config(name).to_dict() == load_config(CUSTOM).to_dict()


def test_a_local_file_has_priority_over_a_shipped_config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / CUSTOM.name).write_text('is_local = True')
    assert load_config(CUSTOM.name).is_local


@pytest.mark.parametrize('name', ['*_custom', f'missing/{CUSTOM.name}', 'default_runtime', ''])
def test_only_an_exact_name_selects_a_shipped_config(name):
    with pytest.raises(InputError, match='no such config file'):
        load_config(name)
