"""Per-sample gradients of a matrix that are kept as factors, and the norm of a sum of gradients."""

from collections import defaultdict
from itertools import combinations_with_replacement
from typing import NamedTuple

import torch
from torch import Tensor


class Outer(NamedTuple):
    """For each sample and group, the matrix ``Σₜ leftₜ rightₜᵀ``.

    Attributes:
        left: ``(B, G, T, m)``, or indices ``(B, 1, T)`` that stand for one-hot vectors, as in an embedding.
        right: Likewise, of length n.
        size: ``(m, n)``.
    """

    left: Tensor
    right: Tensor
    size: tuple[int, int]

    @classmethod
    def of(cls, left: Tensor, right: Tensor) -> "Outer":
        return cls(left, right, (left.shape[-1], right.shape[-1]))

    def transposed(self) -> "Outer":
        return Outer(self.right, self.left, self.size[::-1])

    def formed(self) -> Tensor:
        """``(B, G, m, n)``."""
        if _is_one_hot(self.right):
            return self.transposed().formed().mT
        if not _is_one_hot(self.left):
            return self.left.mT @ self.right
        matrices = self.right.new_zeros(*self.right.shape[:2], *self.size)
        return matrices.scatter_add_(2, self.left[..., None].expand_as(self.right), self.right)


def prefers_gram(positions: int, size: tuple[int, int], like: Tensor) -> bool:
    """Whether Gram matrices cost less than the gradient itself. They take float64, which MPS lacks."""
    return 2 * positions * sum(size) < size[0] * size[1] and not like.is_mps


def norms_of_sum(parts: list[Tensor | Outer]) -> Tensor:
    """Each sample's norm, ``(B,)``, of the sum of one tensor's gradients, from the operations that use it."""
    factored = _joined([part for part in parts if isinstance(part, Outer)])
    formed = [part for part in parts if isinstance(part, Tensor)]
    if not formed and _stays_factored(factored):
        return _by_gram_matrices(factored)
    total, *others = formed + [part.formed() for part in factored]
    for other in others:
        total = total + other.reshape(total.shape)
    return _norms(total)


def _norms(gradients: Tensor) -> Tensor:
    norms: Tensor = torch.linalg.vector_norm(gradients[..., None], dim=tuple(range(1, gradients.ndim + 1)))
    return norms


def _is_one_hot(factor: Tensor) -> bool:
    return not factor.is_floating_point()


def _joined(parts: list[Outer]) -> list[Outer]:
    """Several calls of a layer are one call on more positions."""
    alike = defaultdict(list)
    for part in parts:
        alike[part.size, _is_one_hot(part.left), _is_one_hot(part.right)].append(part)
    joined = []
    for group in alike.values():
        lefts, rights, sizes = zip(*group, strict=True)
        joined.append(Outer(torch.cat(lefts, 2), torch.cat(rights, 2), sizes[0]) if len(group) > 1 else group[0])
    return joined


def _stays_factored(parts: list[Outer]) -> bool:
    first, positions = parts[0], sum(part.left.shape[2] for part in parts)
    if any(part.size != first.size for part in parts):
        return False
    if all(_is_one_hot(part.left) for part in parts):  # a table can be far larger than any activation
        return positions**2 < first.size[0] * first.size[1]
    return prefers_gram(positions, first.size, first.left)


def _by_gram_matrices(parts: list[Outer]) -> Tensor:
    """``‖Σₜ aₜ bₜᵀ‖² = Σₜₛ (aₜ·aₛ)(bₜ·bₛ)``, with no gradient formed."""
    left, right, _ = parts[0]
    if len(parts) == 1 and left.shape[1:-1] == right.shape[1:-1] == (1, 1):
        return _norms(left) * _norms(right)
    dtype = (right if _is_one_hot(left) else left).dtype
    wide = dtype if left.is_mps else torch.float64  # the terms can be far larger than their sum
    factors = [[each if _is_one_hot(each) else each.to(wide) for each in part[:2]] for part in parts]
    terms = []
    for one, other in combinations_with_replacement(factors, 2):
        term = (_gram(one[0], other[0]) * _gram(one[1], other[1])).sum((1, 2, 3))
        terms.append(term if one is other else 2 * term)
    return sum(terms[1:], terms[0]).clamp_min(0).sqrt().to(dtype)


def _gram(a: Tensor, b: Tensor) -> Tensor:
    """``aₜ·bₛ``, as ``(B, G, T, S)``."""
    if _is_one_hot(a):
        return a[..., None] == b[..., None, :] if _is_one_hot(b) else _gram(b, a).mT
    return a.gather(3, b[:, :, None].expand(-1, -1, a.shape[2], -1)) if _is_one_hot(b) else a @ b.mT
