"""Two CPU processes. Run as a script, this file is one of them."""

import json
import subprocess
import sys
from pathlib import Path

import torch
from mmengine.dist import get_rank
from mmengine.hooks import Hook
from torch.testing import assert_close
from toy import make_toy_config

from mmllocnet import evaluate, train


class SaveRank(Hook):
    def after_train(self, runner):
        loop = runner.train_loop
        state = dict(weights=loop.model.state_dict(), labels=loop.pseudo_labeler.state_dict())
        torch.save(state, Path(runner.work_dir, f'rank_{get_rank()}.pt'))


def test_two_ranks_end_equal_and_evaluate_as_one_process_does(squares_dataset, tmp_path):
    launch = ['-m', 'torch.distributed.run', '--nproc-per-node=2', '--rdzv-backend=c10d']
    command = [sys.executable, *launch, '--rdzv-endpoint=127.0.0.1:0', '--local-addr=127.0.0.1']
    subprocess.run([*command, __file__, squares_dataset, tmp_path], check=True, timeout=240)

    first, second = (torch.load(tmp_path / f'rank_{rank}.pt', weights_only=True) for rank in (0, 1))
    assert first['labels']['round'] == 2 and len(first['labels']['counts']) == 25
    assert_close(first, second, atol=0, rtol=0)
    alone = evaluate(make_toy_config(squares_dataset, tmp_path), tmp_path / 'model.pth', ['test'])
    assert alone['test'] == json.loads((tmp_path / 'metrics.json').read_text())['test']


if __name__ == '__main__':
    from mmdet.registry import HOOKS

    HOOKS.register_module(module=SaveRank)
    train(make_toy_config(*sys.argv[1:], launcher='pytorch', custom_hooks=[dict(type='SaveRank')]))
