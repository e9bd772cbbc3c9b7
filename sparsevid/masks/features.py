"""A few features per token that keep the distances which matter to attention."""

import torch
from torch import Tensor

RANK = 32
SAMPLE = 1024
NEWTON_STEPS = 12


def content_features(x: Tensor, against: Tensor | None = None) -> Tensor:
    """fp32 [heads, tokens, RANK]: `x` on its main directions.

    With `against`, two tokens are as far apart as their logits against those tokens are.
    """
    sample = _centred_sample(x)
    covariance, basis = _unit_trace(sample.mT @ sample), sample[:, :: max(1, sample.shape[1] // RANK)][:, :RANK].mT
    metric = torch.eye(x.shape[-1], dtype=torch.float32, device=x.device)
    if against is not None:
        others = _centred_sample(against)
        metric = _unit_trace(others.mT @ others)
    # Two rounds of subspace iteration.
    for _ in range(2):
        basis = covariance @ (metric @ basis)
        basis = basis @ _inverse_root(basis.mT @ metric @ basis)
    projection = metric @ basis
    # Small enough that fp16 tokens cannot overflow.
    projection = projection / projection.abs().sum(1, keepdim=True).amax(2, keepdim=True).clamp(min=1e-30)
    return (x @ projection.to(x.dtype)).float()


def _centred_sample(x: Tensor) -> Tensor:
    count = min(SAMPLE, x.shape[1])
    # 7919 is prime, so that the sample does not fall in step with the picture's rows.
    steps = torch.arange(count, device=x.device)
    sample = x[:, steps * x.shape[1] // count + steps * 7919 % (x.shape[1] // count)].float()
    return sample - sample.mean(1, keepdim=True)


def _unit_trace(matrix: Tensor) -> Tensor:
    return matrix / matrix.diagonal(dim1=-2, dim2=-1).sum(-1)[..., None, None].clamp(min=1e-30)


def _inverse_root(gram: Tensor) -> Tensor:
    """gram^(-1/2), up to a factor, by Newton and Schulz's iteration.

    It needs only matrix products, where a factorisation would wait for the device or be missing on it.
    """
    identity = torch.eye(gram.shape[-1], dtype=gram.dtype, device=gram.device)
    root, inverse = _unit_trace(gram) + 1e-6 * identity, identity
    for _ in range(NEWTON_STEPS):
        step = 1.5 * identity - 0.5 * inverse @ root
        root, inverse = root @ step, step @ inverse
    return inverse
