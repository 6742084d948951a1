"""embedding, embedding_bag and SparseRows. Tests share dtypes and layouts, since each mix compiles."""

import tracemalloc

import ml_dtypes
import numba
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import numkern as nk
from numkern._formulas.tables.embedding import Gather

from ..kit import embedding_reference as reference
from ..kit.accuracy import assert_accurate, assert_close
from ..kit.derivatives import check_op
from ..kit.kinds import LAYOUTS

ROWS, COLUMNS = 11, 37  # whole vectors and a tail
BOTH = "weight", "per_sample_weights"


@pytest.fixture
def table(rng):
    return normal(rng, ROWS, COLUMNS)


def normal(rng, *shape):
    return rng.standard_normal(shape).astype("f4")


def ragged(rng):
    """Empty bags first, within and last; one of padding alone; one of many chunks; and a row never hit."""
    indices = rng.zipf(1.5, 1100) % (ROWS - 1)
    indices[3:5] = 2
    return indices, np.array([0, 0, 3, 5, 5, 70, 1090, 1100])


def sparse_gradient(device, op, g, *args, **options):
    linear = nk.linearize(op, *map(device.put, args), **options, sparse=True)
    return linear.vjp(device.put(g))


@pytest.mark.parametrize("shape", [(), (0,), (5,), (2, 0, 3), (4, 3, 2)])
def test_lookup(device, table, rng, shape):
    indices = rng.integers(ROWS, size=shape)
    assert_array_equal(device.call(nk.embedding, indices, table), table[indices], strict=True)


@pytest.mark.parametrize("dtype", ["i1", "u2", "i4", "u8"])
def test_indices_of_any_integer_dtype(device, table, dtype):
    indices = np.array([10, 0, 3], dtype)
    assert_array_equal(device.call(nk.embedding, indices, table), table[indices])


def test_any_kind_of_array(kind, table, rng):
    indices, g = rng.integers(ROWS, size=(4, 3)), normal(rng, 4, 3, COLUMNS)
    linear = nk.linearize(nk.embedding, kind.put(indices), kind.put(table))
    assert_array_equal(kind.get(linear.value), table[indices])
    want = reference.lookup(indices, table).gradients(g.reshape(12, -1))[0]
    assert_close(kind.get(linear.vjp(kind.put(g))), want)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_half_tables(device, table, rng, dtype):
    indices, table, g = rng.integers(ROWS, size=(4, 300)), table.astype(dtype), normal(rng, 4, COLUMNS)
    assert device.call(nk.embedding, indices, table).tobytes() == table[indices].tobytes()
    linear, want = (
        device.linearize(nk.embedding_bag, indices, table, mode="sum"),
        reference.Bags(indices, table, mode="sum"),
    )
    for got, exact in (linear.value, want.value()), (linear.vjp(g), want.gradients(g)[0]):
        assert got.dtype == dtype
        assert_close(got, exact, multiple=1)


def test_an_integer_table_gives_float64(device):
    assert_array_equal(device.call(nk.embedding, [1], np.array([[1, 2], [3, 4]])), [[3.0, 4.0]], strict=True)


def test_a_mapped_table_is_read_in_place(tmp_path):
    table = np.memmap(tmp_path / "table", np.float16, "w+", shape=(100_000, 64))
    table[7] = 3
    nk.embedding([7], table)
    tracemalloc.start()
    try:
        assert_array_equal(nk.embedding([7], table), 3)
        assert tracemalloc.get_traced_memory()[1] < table.nbytes / 100
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("padding_idx", [2, 2 - ROWS])
def test_padding_ignores_what_is_stored_or_sent(device, table, padding_idx):
    indices, g = np.array([2, 1, 2]), np.ones((3, COLUMNS), "f4")
    table[2] = g[0] = np.nan
    for zero_padding in True, False:
        linear = device.linearize(nk.embedding, indices, table, padding_idx, zero_padding=zero_padding)
        zeroed = np.nan_to_num(table[indices])
        assert_array_equal(linear.value, zeroed if zero_padding else table[indices])
        assert_array_equal(linear.jvp(table), zeroed)
        assert_array_equal(linear.vjp(g), np.outer(np.arange(ROWS) == 1, np.ones(COLUMNS)))


@pytest.mark.parametrize("scaled", [False, True])
def test_lookup_derivatives(device, table, rng, scaled):
    indices, options = ragged(rng)[0], {"padding_idx": 2, "scale_grad_by_freq": scaled}
    g, v = normal(rng, indices.size, COLUMNS), normal(rng, ROWS, COLUMNS)
    linear, want = (
        device.linearize(nk.embedding, indices, table, **options),
        reference.lookup(indices, table, **options),
    )
    assert_close(linear.vjp(g), want.gradients(g)[0], multiple=4)
    assert_accurate(linear.jvp(v), want.jvp(v))
    assert_array_equal(linear.hvp(g, v), np.zeros_like(table), strict=True)


@pytest.mark.parametrize(("mode", "scaled"), [("sum", False), ("mean", True), ("max", True)])
def test_ragged_bags(device, table, rng, mode, scaled):
    indices, offsets = ragged(rng)
    g, v = normal(rng, offsets.size, COLUMNS), normal(rng, ROWS, COLUMNS)
    options = {"mode": mode, "padding_idx": 2, "scale_grad_by_freq": scaled}
    linear = device.linearize(nk.embedding_bag, indices, table, offsets, **options)
    want = reference.Bags(indices, table, offsets, **options)
    assert_accurate(linear.value, want.value(), want.forward(abs(want.weight), want.factors))
    assert_close(linear.vjp(g), want.gradients(g)[0], multiple=4)
    assert_close(linear.jvp(v), want.jvp(v), multiple=4)


@pytest.mark.parametrize("columns", [1, 16, 17, 32, 65, 300, 1030, 2100])
def test_bags_of_any_width(rng, columns):
    (indices, offsets), table, g = ragged(rng), normal(rng, ROWS, columns), normal(rng, 8, columns)
    linear = nk.linearize(nk.embedding_bag, indices, table, offsets, mode="sum")
    want = reference.Bags(indices, table, offsets, mode="sum")
    assert_close(linear.value, want.value())
    assert_close(linear.vjp(g), want.gradients(g)[0])


def test_weighted_bags_and_their_mixed_terms(device, table, rng):
    indices, factors = rng.integers(ROWS, size=(6, 5)), normal(rng, 6, 5)
    indices[1] = 2
    g, v = normal(rng, 6, COLUMNS), (normal(rng, ROWS, COLUMNS), normal(rng, 6, 5))
    options = {"per_sample_weights": factors, "padding_idx": 2, "scale_grad_by_freq": True}
    want = reference.Bags(indices, table, **options)
    table[2] = v[0][2] = factors[1] = v[1][1] = g[1] = np.nan  # which padding keeps from every result
    clean = [np.nan_to_num(each) for each in (g, *v)]
    linear = device.linearize(nk.embedding_bag, indices, table, **options, wrt=BOTH)
    got = linear.value, linear.jvp(v), *linear.vjp(g), *linear.hvp(g, v)
    exact = want.value(), want.jvp(*clean[1:]), *want.gradients(clean[0]), *want.gradients(*clean)
    for each, wanted in zip(got, exact, strict=True):
        assert_close(each, wanted, multiple=4)
    for name, direction in zip(BOTH, v, strict=True):  # alone, each is linear
        alone = device.linearize(nk.embedding_bag, indices, table, **options, wrt=name)
        assert_array_equal(alone.hvp(g, direction, out=np.ones_like(direction)), 0)


@pytest.mark.parametrize("case", ["lookup", "mean", "max"])
def test_derivatives_by_finite_differences(device, rng, case):
    point = {"weight": rng.permutation(ROWS * 5).reshape(ROWS, 5) / 7}  # no near ties
    options = {"indices": rng.integers(ROWS, size=(6, 4)), "padding_idx": 1}
    if case == "mean":
        point["per_sample_weights"] = rng.standard_normal((6, 4))
    if case == "lookup":
        check_op(device, nk.embedding, point, **options)
    else:
        check_op(device, nk.embedding_bag, point, mode=case, **options)


def test_max_takes_the_first_of_a_tie_and_any_nan(device):
    table = np.array([[1, -np.inf, 5, np.nan], [1, -np.inf, np.nan, np.nan], [0, -np.inf, 9, 1]], "f4")
    linear = device.linearize(nk.embedding_bag, np.array([[1, 0, 2]]), table, mode="max")
    assert_array_equal(linear.value, [[1, -np.inf, np.nan, np.nan]])
    assert_array_equal(linear.vjp(), [[0] * 4, [1] * 4, [0] * 4])


def test_sums_keep_infinities(device):
    table = np.array([[np.inf, np.inf, 1], [1, -np.inf, 2]], "f4")
    assert_array_equal(
        device.call(nk.embedding_bag, [[0, 1] * 20], table, mode="sum"), [[np.inf, np.nan, 60]]
    )


def test_sums_do_not_overflow_on_the_way(device, rng):
    indices, offsets = ragged(rng)
    table, g = (np.float32(3e38) * np.sign(normal(rng, rows, COLUMNS)) for rows in (ROWS, offsets.size))
    table[:, 1], table[0, 2] = 1e-30, np.inf  # beside sums that do overflow
    options = {"padding_idx": 2, "scale_grad_by_freq": True}
    linear = device.linearize(nk.embedding_bag, indices, table, offsets, **options)
    value = linear.value
    assert_array_equal(value[5, 2], np.inf)
    table[:, 2] = value[:, 2] = 0
    want = reference.Bags(indices, table, offsets, **options)
    assert_accurate(value, want.value(), want.forward(abs(want.weight), want.factors))
    g = np.broadcast_to(g[0], (indices.size, COLUMNS)).copy()
    got = device.linearize(nk.embedding, indices, table, **options).vjp(g)
    assert_accurate(got, reference.lookup(indices, table, **options).gradients(g)[0])


def test_products_do_not_overflow_on_the_way(device):
    table, factors = np.full((2, COLUMNS), 2.0**100, "f4"), np.array([[2.0**100, -(2.0**100), 0]], "f4")
    options = {"per_sample_weights": factors, "wrt": BOTH}
    linear = device.linearize(nk.embedding_bag, np.array([[0, 0, 1]]), table, **options)
    assert_array_equal(linear.value, 0)
    g = np.zeros((1, COLUMNS), "f4")
    g[0, :2] = 2.0**28
    assert_accurate(linear.vjp(g)[1], np.full((1, 3), 2.0**129 / 3))


def test_zero_cancels_an_infinite_derivative_but_not_nan(device):
    table, factors = np.ones((3, COLUMNS), "f4"), np.array([[np.inf, 1], [np.nan, 1], [2, 1]], "f4")
    table[:2, 0] = np.inf, np.nan
    indices, g = np.array([[0, 2], [1, 2], [2, 2]]), np.outer([0, 0, 1], np.ones(COLUMNS)).astype("f4")
    linear = device.linearize(nk.embedding_bag, indices, table, per_sample_weights=factors, wrt=BOTH)
    v = np.zeros_like(table), np.zeros_like(factors)
    v[0][2] = 2
    by_table, by_factors = linear.vjp(g)
    assert_array_equal(by_table, np.outer([0, np.nan, 1.5], np.ones(COLUMNS)))
    assert_array_equal(by_factors, [[0, 0], [np.nan, 0], [COLUMNS / 2] * 2])
    assert_array_equal(linear.jvp(v), np.outer([1, np.nan, 3], np.ones(COLUMNS)))
    value = device.call(nk.embedding_bag, indices, table, per_sample_weights=v[1])
    assert_array_equal(value[:, 0], [np.nan, np.nan, 0])  # a weight is no tangent


@pytest.mark.parametrize("integers", BOTH)
def test_the_gradient_of_integers_has_the_accuracy_of_float64(rng, integers):
    point = {"weight": normal(rng, ROWS, COLUMNS), "per_sample_weights": normal(rng, 4, 3)}
    point[integers] = (10 * point[integers]).astype("i1")
    indices, g = rng.integers(ROWS, size=(4, 3)), rng.standard_normal((4, COLUMNS))
    got = nk.linearize(nk.embedding_bag, indices, **point, wrt=integers).vjp(g)
    assert got.dtype == np.float64
    assert_close(got, reference.Bags(indices, **point).gradients(g)[BOTH.index(integers)])


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_checking_while_pooling_changes_nothing(table, rng, mode):
    """Without `out`, the CPU checks in the same launch."""
    indices, offsets = (each[:1000].copy() for each in ragged(rng))
    offsets, out = np.minimum(offsets, 1000), np.ones((offsets.size, COLUMNS), "f4")
    options = {"mode": mode, "padding_idx": 2}
    want = nk.embedding_bag(indices, table, offsets, **options, out=out).copy()
    assert_array_equal(nk.embedding_bag(indices, table, offsets, **options), want)
    for bad in [0, 2**62, 5], [0, -(2**62), 5], [0, 5, 4], [1, 2, 3]:
        with pytest.raises(ValueError, match="offsets"):
            nk.embedding_bag(indices, table, np.array(bad), **options)
    for indices[999] in -1, ROWS, 2**62:
        for given in None, out:
            with pytest.raises(IndexError, match=r"indices\[999\]"):
                nk.embedding_bag(indices, table, offsets, **options, out=given)
        with pytest.raises(IndexError, match=r"indices\[999\]"):
            nk.embedding(indices, table, zero_padding=False)
    assert_array_equal(out, want)


@pytest.mark.parametrize("last", [100, 300], ids=["in one launch", "in chunks"])
def test_many_ragged_bags_give_the_same_bits_with_out(table, rng, last):
    offsets = np.cumsum([0, *rng.integers(120, size=40)])
    indices = rng.integers(ROWS, size=offsets[-1] + last)
    got = nk.embedding_bag(indices, table, offsets)
    assert_close(
        got, [reference.wide(table[bag]).sum(0) / max(len(bag), 1) for bag in np.split(indices, offsets[1:])]
    )
    assert_array_equal(nk.embedding_bag(indices, table, offsets, out=np.empty_like(got)), got)
    offsets[5] = offsets[4] - 1
    with pytest.raises(ValueError, match=r"offsets\[5\]"):
        nk.embedding_bag(indices, table, offsets)


def test_a_misspelt_operand_is_an_error():
    Gather.check_operands(["table", "ids", "out"])
    with pytest.raises(TypeError, match="no operand 'factor'"):
        Gather.check_operands(["table", "ids", "factor", "out"])
    with pytest.raises(TypeError, match="needs the operand 'ids'"):
        Gather.check_operands(["table", "out"])


def test_a_row_with_very_many_hits(device, request):
    hits = 30_000 if "gpu" in request.node.name else 1_000_000  # the emulator is slow
    g = np.full((hits, 2), 0.1, "f4")
    got = device.linearize(nk.embedding, np.ones(hits, int), np.zeros((3, 2), "f4")).vjp(g)
    assert_accurate(got, np.outer([0, hits, 0], reference.wide(g[0])), multiple=2)


def test_bits_do_not_depend_on_threads(rng):
    indices, g = rng.zipf(1.2, 50_000) % 5000, normal(rng, 50_000, COLUMNS)
    table, results, most = np.zeros((5000, COLUMNS), "f4"), [], numba.get_num_threads()
    try:
        for threads in 1, most:
            numba.set_num_threads(threads)
            results.append(nk.linearize(nk.embedding, indices, table).vjp(g))
    finally:
        numba.set_num_threads(most)
    assert_array_equal(*results)
    want = np.zeros(table.shape)
    np.add.at(want, indices, g)
    assert_close(results[0], want)


@pytest.mark.parametrize("count", [0, 1, 1100])
def test_sparse_gradient(device, table, rng, count):
    indices, g = np.append(2, ragged(rng)[0])[:count], normal(rng, count, COLUMNS)
    got = sparse_gradient(device, nk.embedding, g, indices, table, padding_idx=2)
    dense = device.linearize(nk.embedding, indices, table, 2).vjp(g)
    assert got.shape == table.shape
    assert_array_equal(device.get(got.rows), np.setdiff1d(indices, 2), strict=True)
    assert_array_equal(device.get(got.values), dense[device.get(got.rows)], strict=True)
    assert_array_equal(device.get(got.toarray()), dense, strict=True)


def test_sparse_gradient_of_a_table_that_would_fit_no_memory(rng):
    table, indices = np.broadcast_to(np.float32(0), (2**40, COLUMNS)), rng.integers(2**40, size=(50, 4))
    linear = nk.linearize(nk.embedding_bag, indices, table, mode="sum", sparse=True)
    g = normal(rng, 50, COLUMNS)
    assert_array_equal(linear.vjp(g).rows, np.sort(indices, None))
    assert_array_equal(linear.vjp(g).values, g[np.argsort(indices, None) // 4])
    assert_array_equal(linear.hvp(g, table).values, np.zeros((200, COLUMNS)))


def test_sparse_rows_sum_repeats_and_are_checked():
    assert_array_equal(nk.SparseRows([2, 0, 2], np.ones((3, 1), "f4"), (3, 1)).toarray(), [[1], [0], [2]])
    with pytest.raises(IndexError, match=r"rows\[0\] is 3"):
        nk.SparseRows([3], [[1.0]], (3, 1)).toarray()
    with pytest.raises(ValueError, match="values"):
        nk.SparseRows([0], [[1.0]], (3, 2)).toarray()


@pytest.mark.parametrize("layout", ["C", "F"])
def test_out_is_overwritten(device, table, rng, layout):
    indices = rng.integers(ROWS - 1, size=(4, 3))
    linear, g = device.linearize(nk.embedding, indices, table), normal(rng, 4, 3, COLUMNS)
    assert_array_equal(linear.vjp(g, out=LAYOUTS[layout](table + 1)), linear.vjp(g))
    assert_array_equal(device.call(nk.embedding, indices, table, out=LAYOUTS[layout](g)), table[indices])


def test_out_may_be_the_table(device, table):
    want, there = table[::-1].copy(), device.put(table)
    assert nk.embedding(list(range(ROWS))[::-1], there, out=there) is there
    assert_array_equal(device.get(there), want)


def test_nothing_to_pool(device, table):
    assert_array_equal(device.call(nk.embedding_bag, np.zeros((2, 0), int), table), np.zeros((2, COLUMNS)))
    assert device.call(nk.embedding_bag, [], table, []).shape == (0, COLUMNS)
    linear = device.linearize(
        nk.embedding_bag, [[0, 1]], table[:, :0], per_sample_weights=table[:1, :2], wrt=BOTH
    )
    assert linear.value.shape == (1, 0)
    assert_array_equal(linear.vjp()[1], [[0, 0]])


@pytest.mark.parametrize(("bad", "dtype"), [(ROWS, "i8"), (-1, "i8"), (-(2**63), "i8"), (2**64 - 1, "u8")])
def test_a_bad_index_is_named_and_nothing_is_written(device, table, bad, dtype):
    indices, out = np.array([[0, 1, 2], [3, bad, ROWS]], dtype), device.put(np.ones((2, 3, COLUMNS), "f4"))
    with pytest.raises(IndexError, match=rf"indices\[1, 1\] is {bad}, .* {ROWS} rows"):
        device.call(nk.embedding, device.put(indices), table, -1, out=out)
    assert_array_equal(device.get(out), 1)


def test_indices_are_checked_on_every_use(table):
    indices = np.array([0, 1])
    linear = nk.linearize(nk.embedding, indices, table)
    linear.vjp(table[:2])
    indices[1] = ROWS
    for use in linear.vjp, lambda: linear.jvp(table), lambda: linear.hvp(None, table), lambda: linear.value:
        with pytest.raises(IndexError):
            use()


@pytest.mark.parametrize(
    ("offsets", "message"),
    [([1, 2], "start at 0"), ([], "start at 0"), ([0, 2, 1], r"offsets\[2\] is 1"), ([0, 4], "past the end")],
)
def test_bad_offsets(device, table, offsets, message):
    with pytest.raises(ValueError, match=message):
        device.call(nk.embedding_bag, [0, 1, 2], table, offsets)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"indices": [[0.0]]}, TypeError, "indices must hold integers"),
        ({"indices": [[True]]}, TypeError, "indices must hold integers"),
        ({"indices": [0]}, ValueError, "indices must be 2-D"),
        ({"offsets": [0]}, ValueError, "1-D with offsets"),
        ({"indices": [0], "offsets": [0.0]}, TypeError, "offsets must hold integers"),
        ({"indices": [0], "offsets": [[0]]}, ValueError, "offsets must be 1-D"),
        ({"weight": [1.0]}, ValueError, "weight must be 2-D"),
        ({"weight": [[1j]]}, TypeError, "weight must be real"),
        ({"weight": np.ones((0, 2))}, IndexError, "0 rows"),
        ({"mode": "min"}, ValueError, "mode"),
        ({"mode": "max", "per_sample_weights": [[1.0]]}, ValueError, "per_sample_weights"),
        ({"per_sample_weights": [1.0]}, ValueError, "per_sample_weights has shape"),
        ({"padding_idx": 1}, IndexError, "padding_idx is 1"),
        ({"padding_idx": -2}, IndexError, "padding_idx is -2"),
        ({"padding_idx": 0.0}, TypeError, "padding_idx"),
        ({"out": np.ones((2, 2))}, ValueError, "out has shape"),
    ],
)
def test_bad_arguments(changes, error, message):
    with pytest.raises(error, match=message):
        nk.embedding_bag(**{"indices": [[0]], "weight": [[1.0]], **changes})


def test_what_has_no_derivative(table):
    with pytest.raises(NotImplementedError, match="indices"):
        nk.linearize(nk.embedding, [0], table, wrt="indices")
    with pytest.raises(NotImplementedError, match="complex"):
        nk.linearize(nk.embedding, [0], [[1j]])
    with pytest.raises(ValueError, match="sparse"):
        nk.linearize(nk.embedding, [0], table, sparse=True).vjp(out=table)


def test_sparse_concerns_only_the_tables_gradient():
    table, out = np.array([[1.0, 2], [3, 4]]), np.empty((1, 2))
    options = {"mode": "sum", "per_sample_weights": [[1.0, 1]], "sparse": True}
    nk.linearize(nk.embedding_bag, [[0, 1]], table, **options, wrt="per_sample_weights").vjp(out=out)
    assert out.tolist() == [[3, 7]]
    with pytest.raises(TypeError, match="toarray"):
        np.asarray(nk.linearize(nk.embedding_bag, [[0, 1]], table, **options).vjp())


def test_indices_may_be_integer_objects():
    assert nk.embedding(np.array([1, 0], object), [[1.0], [2.0]]).tolist() == [[2], [1]]


@pytest.mark.parametrize("columns", [1, 2, 3, 4, 7, 9, 17, 24, 25, 33, 48, 49, 65, 1100])
def test_every_way_to_split_a_vector(columns, rng):
    """Whole numbers add up exactly. The last bag overflows on the way, and so is summed again."""
    table, offsets = rng.integers(-9, 9, (12, columns)).astype("f4"), np.array([0, 0, 3, 19, 36, 90])
    table[10:, -1] = 2.0**127, -(2.0**127)
    indices = np.r_[rng.integers(10, size=90), 10, 10, 11]
    want = [table[bag].sum(0, dtype=float) for bag in np.split(indices, offsets[1:])]
    np.testing.assert_array_equal(nk.embedding_bag(indices, table, offsets, mode="sum"), np.float32(want))
    np.testing.assert_array_equal(nk.embedding(indices, table, 3), table[indices] * (indices != 3)[:, None])


def test_rows_and_entries_whose_numbers_do_not_fit_one_word_together(rng):
    table, rows = np.broadcast_to(np.float32(1), (2**58, 1)), np.array([5, 2**57, 2**57 + 5, 2**58 - 1])
    picks = rng.integers(4, size=1000)
    gradient = nk.linearize(nk.embedding, rows[picks], table, sparse=True).vjp()
    np.testing.assert_array_equal(gradient.rows, rows)
    np.testing.assert_array_equal(gradient.values[:, 0], np.bincount(picks))
