"""The divergence between a student's and a teacher's next-token distributions, a chunk of tokens at a time."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from easylaunch_kernels.loss import FusedLoss, is_target, logits_of
from easylaunch_kernels.scores import soft_capped
from easylaunch_kernels.target import target


class Divergence(NamedTuple):
    """Weighted sums over tokens. Gradients flow through `total` alone."""

    total: Array
    """`divergence` and `nll`, mixed by `nll_weight`."""
    divergence: Array
    nll: Array
    """The student's, of the targets, at temperature 1."""
    agreement: Array
    """Tokens for which both models have the same likeliest id."""


class Criterion(NamedTuple):
    beta: float = 0.0
    """0 is KL(teacher ‖ student), 1 is KL(student ‖ teacher), and between lies the generalized Jensen-Shannon."""
    temperature: float = 1.0
    nll_weight: float = 0.0

    def of_logits(self, student: Array, teacher: Array, targets: Array, weights: Array) -> Divergence:
        """From whole logits, [tokens, vocabulary]."""
        own, taught = (jax.nn.log_softmax(logits / self.temperature) for logits in (student, teacher))
        if self.beta in (0, 1):
            by_token = _kl(own, taught) if self.beta else _kl(taught, own)
        else:
            mixture = jnp.logaddexp(own + math.log(1 - self.beta), taught + math.log(self.beta))
            by_token = self.beta * _kl(taught, mixture) + (1 - self.beta) * _kl(own, mixture)
        untempered = own if self.temperature == 1 else jax.nn.log_softmax(student)
        nll = -jnp.sum(weights * jnp.where(is_target(student, targets), untempered, 0).sum(-1))
        divergence = jnp.sum(weights * by_token)
        total = (1 - self.nll_weight) * divergence + self.nll_weight * nll if self.nll_weight else divergence
        return Divergence(total, divergence, nll, jnp.sum(weights * (student.argmax(-1) == teacher.argmax(-1))))


class Head(NamedTuple):
    """All that a model's logits are made of."""

    hidden: Array
    """[..., size]"""
    matrix: Array
    """[vocabulary, size]"""
    soft_cap: float | None = None


def _kl(log_p: Array, log_q: Array) -> Array:
    return jnp.sum(jnp.exp(log_p) * (log_p - log_q), -1)


def chunk_size_on(platform: str) -> int:
    """On an accelerator, half of the cross-entropy's, since there are two models' logits."""
    return 256 if platform == "cpu" else 1024


def divergence(
    student: Head,
    teacher: Head,
    targets: Array,
    weights: Array,
    criterion: Criterion,
    sparse: bool = False,
    chunk_size: int | None = None,
) -> Divergence:
    """Neither model's logits are ever whole. The teacher gets no gradient."""

    def of_chunk(
        matrix: Array, teacher_matrix: Array, hidden: Array, weights: Array, targets: Array, teacher_hidden: Array
    ) -> tuple[Divergence, Array]:
        taught = logits_of(teacher_hidden, teacher_matrix, teacher.soft_cap)

        def total(logits: Array) -> tuple[Array, Divergence]:
            capped = soft_capped(logits, student.soft_cap)
            sums = criterion.of_logits(capped, taught, targets, weights)
            return sums.total, sums

        d_logits, sums = jax.grad(total, has_aux=True)(logits_of(hidden, matrix, None))
        return sums, d_logits

    return FusedLoss(of_chunk, Divergence, sparse)(
        student.hidden,
        student.matrix,
        weights,
        targets,
        teacher.hidden,
        constants=teacher.matrix.astype(teacher.hidden.dtype),
        chunk_size=chunk_size or chunk_size_on(target().platform),
    )
