"""numkern.dask under Dask's query planning, whose arrays are another class with fewer methods."""

from ..kit.processes import run_script

SCRIPT = """
    import dask, dask.array as da, numpy as np, pytest, numkern as nk, numkern.dask as nkd
    from tests.kit.accuracy import assert_close
    from tests.kit.laziness import computed, nothing_computed

    x, indices = np.random.default_rng(0).standard_normal((6, 4)), np.array([5, 0, 2, 2])
    calls = [
        lambda ops, put: ops.logsumexp(put(x), 1),
        lambda ops, put: ops.softmax(put(x), 1, where=put(x > -1)),
        lambda ops, put: ops.logcumsumexp(put(x), 1),
        lambda ops, put: ops.logsumexp(put(x), 0, groups=[1, 0, 1, 1, 0, 0]),
        lambda ops, put: ops.kl_div(put(x), np.exp(x)),
        lambda ops, put: ops.kl_div_logits(put(x), put(2 * x)),
        lambda ops, put: ops.embedding(put(indices), put(x)),
        lambda ops, put: ops.embedding_bag(put(indices), put(x), put(np.array([0, 1]))),
        lambda ops, put: ops.MultivariateNormal(put(x), np.eye(4)).expand((2, 6)).log_prob(put(2 * x)),
        lambda ops, put: ops.DiagonalNormal.fit(put(x[:, None]), put(np.exp(x))).variance,
    ]
    for call in calls:
        with nothing_computed():
            lazy = call(nkd, lambda array: da.from_array(array, 2))
        assert_close(computed(lazy), call(nk, np.asarray))

    with dask.config.set({"array.chunk-size": "1KiB"}):
        draws = nkd.MultivariateNormal(x[0], np.eye(4)).sample(100, rng=0)
    assert len(np.unique(computed(draws))) == 400

    with pytest.raises(TypeError, match="numkern.dask"):
        nk.softmax(da.from_array(x))
    print("done")
"""


def test_ops_take_its_arrays(request):
    assert run_script(SCRIPT, request.config.rootpath, DASK_ARRAY__QUERY_PLANNING=True) == "done"
