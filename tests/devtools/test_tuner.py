import pytest
import torch

import fusedops
from fusedops.devtools import tuner
from fusedops.devtools.inputs import Inputs
from fusedops.devtools.shapes import TINY
from fusedops.devtools.workloads import Workload, workloads
from fusedops.norm.configs import NormConfig, norm_config
from fusedops.runtime.agreement import disagreement
from fusedops.runtime.devices import INTERPRETER, facts_of
from fusedops.runtime.tables import read_table, user_table_path
from fusedops.runtime.tuning import forced, lookups_of
from tests.support import DEVICE

CPU = torch.device("cpu")


def test_the_fastest_correct_candidate_is_saved_and_used(monkeypatch):
    wrong, fastest = NormConfig(128, 16), NormConfig(32, 2)

    def prepare(make):
        x = make.normal(300, 64)
        return lambda: fusedops.rms_norm(x, x[0]) * (2 if in_use() == wrong else 1)

    def in_use():
        return norm_config(64, INTERPRETER)

    monkeypatch.setattr(tuner, "median_seconds", lambda *_: {wrong: 1, fastest: 2}.get(in_use(), 3))
    path, planted = user_table_path(INTERPRETER.name), [Workload("rms_norm", TINY, "", prepare)]
    (outcome,) = tuner.tune(planted, CPU, path)
    assert list(outcome.rejected) == [wrong]
    assert outcome.best == in_use() == fastest
    assert read_table(path, INTERPRETER.name).entries == {"norm": {"hidden=64": vars(fastest)}}
    assert list(tuner.tune(planted, CPU, path, keep=True)) == []


def test_an_op_that_updates_its_state_in_place_can_be_tuned(tmp_path):
    steps = [each for each in workloads(TINY) if each.op == "gated_delta_rule_decode"]
    outcomes = list(tuner.tune(steps, CPU, tmp_path / "table.json"))
    assert "delta_decode" in {outcome.lookup.kernel for outcome in outcomes}
    assert [outcome.rejected for outcome in outcomes if outcome.rejected] == []


def test_a_file_that_is_no_table_is_not_overwritten(tmp_path):
    path = tmp_path / "notes.json"
    path.write_text("{}")
    with pytest.raises(ValueError, match=r"notes\.json is not a usable"):
        list(tuner.tune(workloads(TINY), CPU, path))
    assert path.read_text() == "{}"


def test_one_bad_row_among_many_is_a_disagreement():
    expected = torch.randn(40000, 8)
    assert disagreement(expected.bfloat16(), expected) is None
    for damage in (0.0, torch.nan):
        result = expected.clone()
        result[-1] = damage
        assert "output 0 has a row" in disagreement(result, expected)


@pytest.mark.slow
def test_every_candidate_of_the_small_workloads_is_correct(kernels):
    checked = set()
    for workload in workloads(TINY):
        call, reference_call = (workload.prepare(Inputs(DEVICE)) for _ in range(2))
        with fusedops.backend("reference"):
            expected = reference_call()
        for lookup in set(lookups_of(call)) - checked:
            assert lookup.key[-1] == facts_of(torch.device(DEVICE))
            checked.add(lookup)
            for config in lookup.candidates():
                fresh_call = workload.prepare(Inputs(DEVICE))  # some ops write their inputs
                with forced(lookup, config):
                    assert disagreement(fresh_call(), expected) is None, (workload.name, config)
    assert len(checked) >= 8


def test_a_candidate_that_fails_in_mlir_is_rejected_and_the_rest_go_on(monkeypatch):
    broken = NormConfig(128, 16)

    def prepare(make):
        x = make.normal(300, 64)

        def call():
            if norm_config(64, INTERPRETER) == broken:
                raise RuntimeError("a page of MLIR\nPassManager::run failed")
            return fusedops.rms_norm(x, x[0])

        return call

    planted = [Workload("rms_norm", TINY, "", prepare)]
    (outcome,) = tuner.tune(planted, CPU, user_table_path(INTERPRETER.name))
    assert outcome.rejected == {broken: "does not compile or fit: PassManager::run failed"}
    assert outcome.best is not None
