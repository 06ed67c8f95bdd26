"""MLLocNetMuon against singular value decompositions and torch's Adam."""

import copy
import io

import pytest
import torch
from strategies import random_tensor
from torch import nn
from torch.testing import assert_close

from mmllocnet.engine import MLLocNetMuon
from mmllocnet.engine.optimizer import orthogonalize

OPTIONS = dict(lr=0.1, weight_decay=0.3, betas=(0.8, 0.95))


def orthogonalize_by_svd(matrix):
    """Five steps of Muon's quintic polynomial, on the singular values alone."""
    left, values, right = torch.linalg.svd(matrix.double(), full_matrices=False)
    values = values / values.norm()
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    return (left * values @ right).float()


def make_parameters(*shapes):
    return [nn.Parameter(random_tensor(*shape, seed=seed)) for seed, shape in enumerate(shapes)]


def run_step(optimizer, parameters, seed):
    for index, parameter in enumerate(parameters):
        parameter.grad = random_tensor(*parameter.shape, seed=100 * seed + index + 50)
    optimizer.step()


@pytest.mark.parametrize('shape', [(4, 9), (9, 4), (1, 6)])
def test_orthogonalization_moves_singular_values_near_1_at_any_scale(shape):
    matrices = random_tensor(3, *shape) * torch.tensor([0.01, 1, 1000])[:, None, None]
    results = orthogonalize(matrices)
    expected = torch.stack(list(map(orthogonalize_by_svd, matrices)))
    assert_close(results, expected, atol=1e-3, rtol=0)
    assert (torch.linalg.svdvals(results) - 1).abs().max() < 0.35
    assert not orthogonalize(torch.zeros(1, *shape)).any()


def test_matrices_take_orthogonal_nesterov_steps_with_decoupled_decay():
    parameters = make_parameters((4, 9), (4, 9), (9, 4, 1, 1))
    optimizer = MLLocNetMuon(parameters, **OPTIONS)
    expected = [x.detach().flatten(1).clone() for x in parameters]
    velocities = [0] * len(parameters)
    for step in range(3):
        run_step(optimizer, parameters, step)
        for index, parameter in enumerate(parameters):
            gradient = parameter.grad.flatten(1)
            velocities[index] = 0.8 * velocities[index] + gradient
            update = orthogonalize_by_svd(gradient + 0.8 * velocities[index])
            expected[index] = (1 - 0.1 * 0.3) * expected[index] - 0.1 * 0.2 * 9**0.5 * update
    assert_close([x.detach().flatten(1) for x in parameters], expected, atol=1e-4, rtol=0)


def test_biases_and_spatial_kernels_take_adam_steps_without_decay():
    parameters, expected = (make_parameters((5,), (4, 1, 3, 3)) for _ in range(2))
    muon = MLLocNetMuon(parameters, **OPTIONS)
    adam = torch.optim.Adam(expected, OPTIONS['lr'], OPTIONS['betas'])
    for step in range(3):
        run_step(muon, parameters, step)
        run_step(adam, expected, step)
    assert_close(parameters, expected)


def test_a_parameter_without_a_gradient_is_not_decayed():
    unused, used = make_parameters((3, 3), (3, 3))
    run_step(MLLocNetMuon([unused, used], **OPTIONS), [used], seed=0)
    assert torch.equal(unused, random_tensor(3, 3))


def test_the_state_survives_a_weights_only_load():
    parameters = make_parameters((4, 9), (5,), (2, 2))
    optimizer, buffer = MLLocNetMuon(parameters, **OPTIONS), io.BytesIO()
    # The last parameter has no state yet, as a view head's in phase one.
    run_step(optimizer, parameters[:-1], seed=0)
    torch.save(optimizer.state_dict(), buffer)
    resumed_parameters = copy.deepcopy(parameters)
    resumed = MLLocNetMuon(resumed_parameters, lr=9.0)
    resumed.load_state_dict(torch.load(io.BytesIO(buffer.getvalue()), weights_only=True))
    run_step(optimizer, parameters, seed=1)
    run_step(resumed, resumed_parameters, seed=1)
    assert_close(resumed_parameters, parameters, atol=0, rtol=0)
