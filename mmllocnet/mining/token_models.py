"""Similarities between tokens, and linear models of tokens that are fitted across images."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor


def normalize_tokens(tokens: Tensor) -> Tensor:
    """Unit tokens, without the image's mean token."""
    return F.normalize(tokens - tokens.mean(0), dim=1)


def normalize_peaks(values: Tensor, min_peak: float = 1e-30) -> Tensor:
    """``(T, N)`` values, with each row divided by its maximum."""
    return values / values.amax(1, keepdim=True).clamp(min=min_peak)


def compute_affinity(unit_tokens: Tensor, prototypes: Tensor) -> Tensor:
    """``(T, N)`` cosines of ``(N, D)`` unit tokens to ``(T, D)`` prototypes, with peak 1."""
    return normalize_peaks(F.normalize(prototypes, dim=1) @ unit_tokens.T, 1e-6)


def diffuse_values(values: Tensor, tokens: Tensor, temperature: float, steps: int = 1) -> Tensor:
    """Average ``(T, N)`` values between those of the ``(N, D)`` tokens that are similar."""
    unit_tokens = F.normalize(tokens, dim=1)
    transitions = (unit_tokens @ (unit_tokens / temperature).T).softmax(1)
    for _ in range(steps):
        values = F.linear(values, transitions)
    return values


class TokenClassifier:
    """A (C + 1)-way classifier of tokens. It averages away each image's own mistakes.

    Args:
        object_above: A token with a higher heatmap value is a sample of its class.
        background_below: A token with a lower value for every tag is a sample of the background.
    """

    STEPS = 400
    BATCH = 1024

    def __init__(self, object_above: float, background_below: float) -> None:
        self.object_above, self.background_below = object_above, background_below
        self._tokens: list[Tensor] = []
        self._labels: list[Tensor] = []

    def collect(self, tokens: Tensor, heatmaps: Tensor, tags: Sequence[int], count: int) -> None:
        """Keep ``count`` samples of one image's ``(N, D)`` tokens, given ``(T, N)`` heatmaps."""
        peak, tag = F.pad(heatmaps, (0, 0, 1, 0)).max(0)
        # Label 0 is the background, and class c is c + 1.
        labels = torch.tensor([-1, *tags], device=tag.device)[tag * (peak > self.object_above)] + 1
        confident = ((peak > self.object_above) | (peak < self.background_below)).nonzero()[:, 0]
        indices = confident[torch.randperm(len(confident))[:count]]
        self._tokens.append(tokens[indices].bfloat16())
        self._labels.append(labels[indices])

    def fit(self, num_classes: int) -> None:
        """Learn from the samples, and drop them."""
        tokens, labels = torch.cat(self._tokens), torch.cat(self._labels)
        self._tokens, self._labels = [], []
        self.linear = torch.nn.Linear(tokens.shape[1], num_classes + 1, device=tokens.device)
        with torch.no_grad():
            self.linear.weight.zero_()
            self.linear.bias[:] = (labels.bincount(minlength=num_classes + 1) + 1).log()
        optimizer = torch.optim.AdamW(self.linear.parameters(), 3e-3, weight_decay=0.05)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.STEPS)
        with torch.enable_grad():
            for batch in torch.randint(len(tokens), (self.STEPS, self.BATCH)).to(tokens.device):
                optimizer.zero_grad()
                F.cross_entropy(self.linear(tokens[batch].float()), labels[batch]).backward()
                optimizer.step()
                schedule.step()
        self.linear.requires_grad_(False)

    def __call__(self, tokens: Tensor, tags: Sequence[int]) -> Tensor:
        """``(T, N)`` probabilities, among the image's tags and the background alone."""
        logits = self.linear(tokens)[:, [0, *(tag + 1 for tag in tags)]]
        return logits.softmax(1)[:, 1:].T


class Objectness:
    """A ridge regression of "belongs to any tagged object".

    Water is foreground in boat images alone, and looks like what other classes call background, so
    a model that knows no classes scores it low.
    """

    RIDGE = 0.1
    STRIDE = 5

    def __init__(self) -> None:
        self._gram = self._moment = torch.tensor(0.0)

    def collect(self, tokens: Tensor, is_object: Tensor) -> None:
        """Add one image's ``(N, D)`` tokens and ``(N,)`` labels."""
        inputs = F.pad(tokens[:: self.STRIDE].float(), (0, 1), value=1.0)
        self._gram = self._gram + inputs.T @ inputs
        self._moment = self._moment + inputs.T @ is_object[:: self.STRIDE].float()

    def fit(self) -> None:
        """Solve for the weights."""
        self.weights = torch.linalg.solve(add_ridge(self._gram, self.RIDGE), self._moment)

    def __call__(self, tokens: Tensor) -> Tensor:
        """``(N,)`` positive scores, about 1 on objects."""
        return (tokens @ self.weights[:-1] + self.weights[-1]).clamp(min=0.01)


def add_ridge(scatter: Tensor, ratio: float) -> Tensor:
    """A ``(D, D)`` scatter matrix with a fraction of its mean variance added to each axis."""
    ridge = ratio * scatter.diagonal().mean() + 1e-6
    return scatter + ridge * torch.eye(len(scatter), device=scatter.device)
