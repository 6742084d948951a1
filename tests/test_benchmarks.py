"""The asv benchmarks serve old commits too, so they use only the public API and skip what is missing."""

import ast
from pathlib import Path

import numba
import pytest

import numkern as nk
from asv_benchmarks.skipping import skips_what_is_missing
from asv_benchmarks.slice_ops import CASES
from numkern._op_types.op import OPS
from numkern._op_types.slices.op import SliceOp

from .kit.processes import run_script

ROOT = Path(__file__).parents[1]
FILES = sorted((ROOT / "asv_benchmarks").rglob("*.py"))


def nodes(kind):
    return [
        (file, node)
        for file in FILES
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, kind)
    ]


def test_nothing_private_is_used():
    used = [f"{node.module}.{each.name}" for _, node in nodes(ast.ImportFrom) for each in node.names]
    used += [each.name for _, node in nodes(ast.Import) for each in node.names]
    used += [ast.unparse(node) for _, node in nodes(ast.Attribute)]
    assert [name for name in used if name.startswith(("numkern._", "nk._"))] == []


def test_every_setup_skips_what_is_missing():
    setups = [(file, node) for file, node in nodes(ast.FunctionDef) if node.name == "setup"]
    assert setups
    assert [
        file.name
        for file, node in setups
        if "skips_what_is_missing" not in map(ast.unparse, node.decorator_list)
    ] == []


def test_they_load_beside_a_numkern_that_has_nothing():
    script = """
        import importlib, pkgutil, sys, types
        sys.modules["numkern"] = types.ModuleType("numkern")
        import asv_benchmarks
        for module in pkgutil.walk_packages(asv_benchmarks.__path__, "asv_benchmarks."):
            importlib.import_module(module.name)
        print("loaded")
    """
    assert run_script(script, ROOT) == "loaded"


def test_every_op_on_slices_has_a_case():
    declared = {name for name, op in OPS.items() if isinstance(op, SliceOp)}
    assert declared <= CASES.keys()


@pytest.mark.parametrize(
    ("setup", "error"),
    [
        (lambda: nk.a_later_op, NotImplementedError),
        (lambda: nk.MultivariateNormal.a_later_method, NotImplementedError),
        (lambda: nk.Groups([0]).a_later_property, NotImplementedError),
        (lambda: nk.softmax([1.0], a_later_option=1), NotImplementedError),
        (lambda: numba.njit(lambda: nk.a_later_op())(), NotImplementedError),
        (lambda: [].a_mistake, AttributeError),
        (lambda: nk.softmax("text"), TypeError),
        (lambda: nk.softmax([1.0], axis=2), ValueError),
    ],
)
def test_only_what_is_missing_is_skipped(setup, error):
    with pytest.raises(error):
        skips_what_is_missing(setup)()
