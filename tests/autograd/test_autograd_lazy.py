"""Lazy matrices whose parts autograd follows."""

import autograd
import autograd.numpy as anp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import numkern.autograd as nka


def plain_softmax(x):
    return anp.exp(x) / anp.sum(anp.exp(x), 1, keepdims=True)


@pytest.mark.parametrize("derive", [autograd.grad, autograd.hessian])
def test_one_array_as_both_parts_and_as_the_values(derive, rng):
    def shifted(x):
        return anp.sum(nka.softmax_matmul(nka.SquaredDistances(x, x, scale=-(x[0, 0] ** 2)), x) ** 2)

    def plain(x):
        return anp.sum((plain_softmax(-(x[0, 0] ** 2) * anp.sum((x[:, None] - x) ** 2, -1)) @ x) ** 2)

    x = rng.standard_normal((4, 2))
    assert_allclose(derive(shifted)(x), derive(plain)(x), atol=1e-12)


def test_a_loss_by_a_number_and_by_a_list(rng):
    x, y, labels = rng.standard_normal((4, 2)), rng.standard_normal((3, 2)), np.array([0, 2, 1, 1])

    def loss(scale, shift):
        return 3 * nka.cross_entropy(nka.DotProducts(x, y, scale=scale, bias=[shift, 0.0, 1.0]), labels)

    def plain(scale, shift):
        shares = plain_softmax(scale * x @ y.T + anp.array([shift, 0.0, 1.0]))
        return -3 * anp.mean(anp.log(shares[np.arange(4), labels]))

    assert_allclose(autograd.grad(loss, (0, 1))(0.7, 0.2), autograd.grad(plain, (0, 1))(0.7, 0.2))
