"""The recipes' optimisers."""

import math
from collections import defaultdict
from typing import Any

import torch
from mmengine.registry import OPTIMIZERS
from mmengine.utils import digit_version
from torch import Tensor
from torch.optim.adam import adam


@OPTIMIZERS.register_module()
class FusedAdamW(torch.optim.AdamW):
    """AdamW as one kernel where torch has it. A config cannot ask, as older versions refuse."""

    def __init__(self, params: Any, **options: Any) -> None:
        super().__init__(params, fused=digit_version(torch.__version__) >= (2, 4), **options)


@OPTIMIZERS.register_module()
class MLLocNetMuon(torch.optim.Optimizer):
    """Muon (Jordan et al., 2024) for matrices, and Adam for all other parameters.

    Orthogonal updates make up for the correlation of a frozen backbone's channels. The Muon of
    timm and of torch computes them in bfloat16, which most CPUs emulate slowly.

    Args:
        lr: For both. A matrix's update is scaled to the size of a typical one of Adam's.
        weight_decay: Decoupled, and for matrices only.
        betas: The momentum of both, and Adam's decay of the squared gradient.
    """

    def __init__(
        self,
        params: Any,
        lr: float,
        weight_decay: float = 0.0,
        betas: tuple[float, float] = (0.9, 0.99),
    ) -> None:
        super().__init__(params, dict(lr=lr, weight_decay=weight_decay, betas=betas))

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            matrices: dict[torch.Size, list[Tensor]] = defaultdict(list)
            others: list[Tensor] = []
            for parameter in (x for x in group['params'] if x.grad is not None):
                if not self.state[parameter]:
                    moments = torch.zeros_like(parameter), torch.zeros_like(parameter)
                    self.state[parameter] = dict(
                        step=torch.tensor(0.0), exp_avg=moments[0], exp_avg_sq=moments[1]
                    )
                is_matrix = parameter.dim() > 1 and math.prod(parameter.shape[2:]) == 1
                (matrices[parameter.shape] if is_matrix else others).append(parameter)
            for parameters in matrices.values():
                self._update_matrices(parameters, group)
            self._update_with_adam(others, group)

    def _update_matrices(self, parameters: list[Any], group: dict[str, Any]) -> None:
        """Update parameters of one shape."""
        lr, momentum = group['lr'], group['betas'][0]
        averages = [self.state[x]['exp_avg'].lerp_(x.grad, 1 - momentum) for x in parameters]
        gradients = torch.stack([x.grad for x in parameters]).lerp_(torch.stack(averages), momentum)
        updates = orthogonalize(gradients.flatten(2))
        step_size = 0.2 * lr * max(updates.shape[1:]) ** 0.5
        for parameter, update in zip(parameters, updates.reshape(gradients.shape)):
            parameter.mul_(1 - lr * group['weight_decay']).sub_(update, alpha=step_size)

    def _update_with_adam(self, parameters: list[Any], group: dict[str, Any]) -> None:
        states = [self.state[x] for x in parameters]
        adam(
            parameters,
            [x.grad for x in parameters],
            [state['exp_avg'] for state in states],
            [state['exp_avg_sq'] for state in states],
            [],
            [state['step'] for state in states],
            foreach=True,
            amsgrad=False,
            beta1=group['betas'][0],
            beta2=group['betas'][1],
            lr=group['lr'],
            weight_decay=0.0,
            eps=1e-8,
            maximize=False,
        )


def orthogonalize(matrices: Tensor) -> Tensor:
    """``(B, M, N)`` matrices with their singular values moved near 1, by Newton-Schulz steps."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize(matrices.mT).mT
    matrices = matrices / (torch.linalg.matrix_norm(matrices, keepdim=True) + 1e-7)
    for _ in range(5):
        gram = matrices @ matrices.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        matrices = torch.baddbmm(matrices, polynomial, matrices, beta=3.4445)
    return matrices
