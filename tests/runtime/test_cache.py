"""Compilation is lazy, and kept on disk without going stale."""

import functools
import os
import re
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import numkern as nk
from numkern._runtime.cache import Cache

from ..kit.processes import run_script

copy_tree = functools.partial(shutil.copytree, copy_function=shutil.copyfile)  # Wine lacks the default's call

COUNT_COMPILATIONS = """
    import numpy as np
    from numba.core import event
    with event.install_recorder("numba:compile") as recorder:
        import numkern as nk
        assert nk.logsumexp(np.zeros((100, 1024)), axis=1)[0] == np.log(1024)
    print(len(recorder.buffer))
"""

# On a busy machine, one process could otherwise fill the cache before the others have imported numkern.
WAIT_FOR_THREE = """
    import os, pathlib, time, numkern
    pathlib.Path(f"{os.getpid()}.ready").touch()
    while len(list(pathlib.Path().glob("*.ready"))) < 3:
        time.sleep(0.001)
"""


@pytest.fixture(scope="module")
def warm_install(tmp_path_factory):
    """A copy of the package, with the cache of one call."""
    folder = tmp_path_factory.mktemp("install")
    copy_tree(Path(nk.__file__).parent, folder / "numkern", ignore=shutil.ignore_patterns("__pycache__"))
    assert compilations(folder) > 0
    return folder


@pytest.fixture
def install(warm_install, tmp_path):
    return copy_tree(warm_install, tmp_path / "install")


def compilations(folder, NUMBA_CACHE_DIR="", first="", **environment):
    return int(run_script(first + COUNT_COMPILATIONS, folder, NUMBA_CACHE_DIR=NUMBA_CACHE_DIR, **environment))


def test_importing_loads_no_gpu_back_end_and_no_optional_package():
    loaded = run_script("import sys, numkern; print(*sys.modules)").split()
    assert not {"numkern._cuda", "cupy", "ml_dtypes", "torch", "jax"} & set(loaded)


def test_a_second_process_compiles_nothing(install):
    assert compilations(install) == 0


def test_editing_a_helper_file_compiles_again(install):
    with (install / "numkern/_lanes/coefficients.py").open("a") as file:
        file.write("# edited\n")
    assert compilations(install) > 0


def test_a_truncated_file_is_replaced(install):
    damaged = next(install.glob("numkern/__pycache__/numkern_cpu-*/*logsumexp*"))
    damaged.write_bytes(damaged.read_bytes()[:-100])
    assert compilations(install) > 0
    assert compilations(install) == 0


def test_several_processes_fill_one_empty_cache(install, tmp_path):
    cache = tmp_path / "cache"
    with ThreadPoolExecutor(3) as pool:
        counts = list(pool.map(lambda _: compilations(install, cache, first=WAIT_FOR_THREE), range(3)))
    assert sum(count > 0 for count in counts) > 1, "the processes did not overlap"
    assert compilations(install, cache) == 0
    assert not list(cache.rglob("*.tmp"))


@pytest.mark.skipif(sys.platform != "linux", reason="the user's cache is moved by XDG_CACHE_HOME")
def test_a_read_only_install_uses_the_users_cache_or_none(install, tmp_path):
    blocked = install / "numkern/__pycache__"
    shutil.rmtree(blocked)
    blocked.touch()  # permissions would not stop root
    assert compilations(install, XDG_CACHE_HOME=blocked) > 0
    assert compilations(install, XDG_CACHE_HOME=tmp_path / "home") > 0
    assert compilations(install, XDG_CACHE_HOME=tmp_path / "home") == 0


def test_nowhere_to_write_and_the_jit_switched_off(install):
    (install / "a file").touch()  # not even root can make a folder in that
    assert compilations(install, install / "a file/cache", NUMBA_DISABLE_JIT=1) > 0


@pytest.mark.parametrize(
    "name", ["codegen.Codegen.unserialize_library", "codegen.CPUCodeLibrary.serialize_using_object_code"]
)
def test_a_numba_that_cannot_store_code_runs_uncached_and_says_so(name, tmp_path):
    script = f"""
        import warnings, numba
        saved = numba.core.{name}
        del numba.core.{name}
        import numkern as nk
        numba.core.{name} = saved  # Numba itself still needs it
        with warnings.catch_warnings(record=True) as caught:
            print(nk.kl_div([0.0], [1.0]), *(each.message for each in caught))
    """
    assert re.fullmatch(
        r"0.0 numkern does not know Numba .* compiles again[^,]*, or .*",
        run_script(script, NUMBA_CACHE_DIR=tmp_path),
    )
    assert not list(tmp_path.iterdir())


def test_a_numba_without_an_essential_name_gets_one_clear_message():
    script = """
        import numba
        del numba.core.compiler_lock.global_compiler_lock
        try:
            import numkern
        except ImportError as error:
            print(error)
    """
    assert re.match(r"numkern does not know Numba .* lacks .*global_compiler_lock", run_script(script))


def test_a_folder_that_refuses_files_is_asked_once(monkeypatch, tmp_path):
    """As on Windows, where `os.access` calls such a folder writable, so that `tempfile` keeps trying."""
    cache, attempts = Cache("_cpu", "a target"), []

    def refuse(path, *arguments, **options):
        attempts.append(path)
        raise PermissionError(path)

    cache.folders = [tmp_path]
    assert cache.writable_folder() == tmp_path
    assert not list(tmp_path.iterdir())
    with monkeypatch.context() as patch:
        patch.setattr(os, "open", refuse)
        patch.setattr(os, "name", "nt")
        folder = cache.writable_folder()
    assert (folder, len(attempts)) == (None, 1)
