"""What the manual states outside its doctests."""

import inspect
import operator
import re
from pathlib import Path

import pytest

import numkern as nk

ROOT = Path(__file__).parents[1]
TEXT = "\n".join(page.read_text() for page in sorted(ROOT.glob("docs/*.rst")))
BLOCKS = re.findall(r"^\.\. code-block:: python\n\n((?:    .+\n)+)", TEXT, re.MULTILINE)
SIGNATURES = [call for block in BLOCKS for call in re.split(r"\n(?=    \S)", block.rstrip())]


@pytest.mark.parametrize("call", SIGNATURES, ids=lambda call: call.partition("(")[0].strip())
def test_a_block_of_python_is_a_true_signature(call):
    """Any other Python in the manual is a doctest, so that it runs. `dist` stands for a Gaussian."""
    owner, name, parameters = re.fullmatch(r"\s*(nk|dist)\.([\w.]+)\((.*)\)", call, re.DOTALL).groups()
    function = operator.attrgetter(name)(nk if owner == "nk" else nk.MultivariateNormal([0.0], [[1.0]]))
    stated, real = inspect.signature(eval(f"(lambda {parameters}: None)")), inspect.signature(function)
    essentials = operator.attrgetter("name", "kind", "default")
    assert list(map(essentials, stated.parameters.values())) == list(
        map(essentials, real.parameters.values())
    )


def test_every_public_function_has_its_signature_stated():
    stated = {call.partition("(")[0].strip().removeprefix("nk.") for call in SIGNATURES}
    assert set(nk.__all__) - stated == {"Linearization", "SparseRows"}  # users do not call these


def test_every_example_has_a_job():
    named = set(re.findall(r"``(\w+\.py)``", (ROOT / "docs/jobs.rst").read_text()))
    assert named == {path.name for path in ROOT.glob("examples/*.py")}
