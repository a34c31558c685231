"""An op's list of implementations."""

import inspect

import pytest
import torch

from fusedops.runtime.devices import INTERPRETER, KNOWN_DEVICES
from fusedops.runtime.op import Implementation, Op
from fusedops.runtime.registry import OPS
from tests.support import needs_triton


def op_with(*implementations):
    return Op("_example", torch.clone, implementations, fake=torch.empty_like)


def test_the_first_implementation_that_supports_a_call_runs_it():
    op = op_with(
        Implementation("torch:sin", lambda facts, x: facts.has_wgmma, is_interpretable=False),
        Implementation("torch:cos", lambda facts, x: len(x) > 1),
        Implementation("torch:tan"),
    )
    short, long = [torch.ones(1)], [torch.ones(2)]
    assert op.launcher_for(KNOWN_DEVICES["sm_90"], long) is torch.sin
    assert op.launcher_for(KNOWN_DEVICES["sm_80"], long) is torch.cos
    assert op.launcher_for(INTERPRETER, long) is torch.cos
    assert op.launcher_for(INTERPRETER, short) is torch.tan


def test_a_call_that_none_supports_names_the_op_and_the_card():
    op = op_with(Implementation("torch:sin", lambda facts, x: False))
    with pytest.raises(NotImplementedError, match=r"^example has no kernel .* NVIDIA B200"):
        op.launcher_for(KNOWN_DEVICES["sm_100"], [torch.ones(1)])


@needs_triton
@pytest.mark.parametrize("name", sorted(OPS))
def test_launchers_take_the_parameters_of_the_reference(name):
    expected = list(inspect.signature(OPS[name].reference).parameters)
    for implementation in OPS[name].implementations:
        parameters = inspect.signature(implementation.load()).parameters.values()
        assert [each.name for each in parameters][: len(expected)] == expected
        assert all(each.default is not each.empty for each in list(parameters)[len(expected) :])
