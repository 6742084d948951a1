"""`python -m numkern info` and `warm`."""

import re

import numba
import numpy as np
import pytest

import numkern as nk
from numkern.__main__ import main
from numkern._cpu.runtime.compiler import CACHE

from ..kit.processes import run_script

OTHERS = "logsumexp", "softmax", "logcumsumexp", "kl_div", "embedding"

# None of these shapes is one that `warm` uses.
ORDINARY_CALLS = """
    import numpy as np, numkern as nk
    from numba.core import event

    def calls(x, axis):
        for name in ("logsumexp", "softmax", "log_softmax", "logcumsumexp"):
            yield name, (x,), {"axis": axis}
        yield "logcumsumexp", (x,), {"axis": axis, "reverse": True}
        yield "kl_div_logits", (x, x + x), {"axis": axis, "temperature": 2.0}
        for reduction in ("mean", "batchmean", "none"):
            yield "kl_div", (-x, x), {"reduction": reduction}
        if x.ndim == 2:
            indices = np.arange(len(x) * 6).reshape(-1, 3) % len(x)
            yield "embedding", (indices, x), {}
            for mode in ("sum", "mean", "max"):
                yield "embedding_bag", (indices, x), {"mode": mode}
                yield "embedding_bag", (indices.ravel(), x, np.array([0, 2])), {"mode": mode}

    with event.install_recorder("numba:compile") as recorder:
        for shape in [(7,), (10**6,), (2, 3), (256, 1024), (30_000, 10), (8, 50_257), (20, 30, 40)]:
            for dtype, axis in [(dtype, axis) for dtype in "fd" for axis in range(len(shape))]:
                for name, arguments, options in calls(np.ones(shape, dtype), axis):
                    if name.startswith(PREFIX):
                        op, v = getattr(nk, name), np.ones(shape, dtype)
                        linear, g = nk.linearize(op, *arguments, **options), op(*arguments, **options)
                        linear.value, linear.vjp(), linear.vjp(g), linear.jvp(v), linear.hvp(g, v)
                        assert not recorder.buffer, (name, shape, dtype, options)
                        print(name)
"""


@pytest.fixture
def nowhere_to_write(monkeypatch, tmp_path):
    (tmp_path / "a file").touch()  # not even root can make a folder in that
    monkeypatch.setattr(CACHE, "folders", [tmp_path / "a file/cache"])


def test_info(tmp_path):
    script = "from numkern.__main__ import main; main(['info'])"
    settings = {"NUMBA_CACHE_DIR": tmp_path, "NUMBA_NUM_THREADS": 3}
    printed = run_script(script, **settings, NUMBA_CPU_NAME="generic", NUMBA_CPU_FEATURES="")
    facts = {line[:17].strip(): line[17:] for line in printed.splitlines()}
    assert [facts[each.__name__] for each in (nk, numba, np)] == [
        each.__version__ for each in (nk, numba, np)
    ]
    assert facts["vector width"] == "128 bits"
    assert facts["threading layer"] == "numkern's own, 3 threads"
    assert facts["cache folder"].startswith(str(tmp_path))
    assert facts["devices"].startswith("CPU")


@pytest.mark.parametrize(
    "prefix", ["log_softmax", *(pytest.param(prefix, marks=pytest.mark.slow) for prefix in OTHERS)]
)
def test_ordinary_calls_compile_nothing_after_warm(prefix, tmp_path):
    script = f"from numkern.__main__ import main; assert main(['warm', {prefix!r}]) == 0"
    progress = run_script(script, NUMBA_CACHE_DIR=tmp_path).splitlines()
    assert progress[0].startswith(f"[ 1/{len(progress) - 1}] {prefix}")
    assert str(tmp_path) in progress[-1]
    assert run_script(ORDINARY_CALLS.replace("PREFIX", repr(prefix)), NUMBA_CACHE_DIR=tmp_path)


@pytest.mark.usefixtures("nowhere_to_write")
def test_both_say_so_if_no_cache_folder_can_be_written(capsys):
    assert main(["warm"]) == 1
    assert "Set NUMBA_CACHE_DIR" in capsys.readouterr().out
    assert main(["info"]) == 0
    assert "none can be written" in capsys.readouterr().out


def test_warm_names_the_ops_if_none_matches(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["warm", "cosine"])
    assert re.search("no op starts with cosine; there are .*embedding, ", capsys.readouterr().err)
