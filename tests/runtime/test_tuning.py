import importlib
import itertools
import json
import os
from pathlib import Path

import pytest

from fusedops.devtools.workloads import FAMILIES
from fusedops.norm.configs import NormConfig, norm_config
from fusedops.runtime import tables
from fusedops.runtime.devices import KNOWN_DEVICES
from fusedops.runtime.tuning import TUNABLES, Lookup, forget_choices

H100 = KNOWN_DEVICES["sm_90"]
RULE = NormConfig(1, 8)
RELEASED = json.loads(Path(__file__).with_name("released_candidates.json").read_bytes())
# Users keep files like this one. Every later release must open it whole.
VERSION_1 = {
    "format": "fusedops tuned table",
    "version": 1,
    "card": "NVIDIA H100 80GB HBM3",
    "entries": {
        "norm": {"hidden=4096": {"block_rows": 1, "num_warps": 4}},
        "activation": {"width=14336": {"block_rows": 1, "block_columns": 1024}},
        "attention": {
            "rows=128 head_dim=128 value_dim=128 itemsize=2": {
                "block_rows": 128,
                "block_keys": 128,
                "num_warps": 8,
                "num_stages": 2,
            }
        },
        "grouped_gemm": {
            "rows=16 columns=1536 depth=2048 itemsize=2": {
                "block_rows": 16,
                "block_columns": 64,
                "block_depth": 256,
                "num_warps": 4,
                "num_stages": 3,
            }
        },
        "decode_chain": {"": {"dependent_launch": True}},
        "planned_attention": {"rows=16 head_dim=128 value_dim=128 itemsize=2": {"block_keys": 32}},
        "attention_query_grad": {"head_dim=128 value_dim=128 itemsize=2": {"block_keys": 64}},
        "attention_key_grad": {"head_dim=64 value_dim=64 itemsize=2": {"block_rows": 64}},
        "moe_activation_grad": {"rows=128 columns=768 depth=2048 itemsize=2": {"block_depth": 128}},
        "moe_weight_grad": {"rows=1536 columns=2048 itemsize=2": {"block_columns": 128, "band": 8}},
        "w4a4_gemm": {
            "tokens=16 channels=4096 depth=4096 float_scales=0": {"splits": 8, "band": 8},
            "tokens=256 channels=4096 depth=14336 float_scales=0": {
                "block_tokens": 128,
                "block_channels": 256,
                "num_warps": 8,
                "num_stages": 3,
            },
        },
    },
}


@pytest.fixture(autouse=True)
def every_tunable():
    others = "runtime.pdl", "attention.backward_configs"
    for module in (*(f"{family}.configs" for family in FAMILIES), *others):
        importlib.import_module(f"fusedops.{module}")


@pytest.fixture
def path():
    return tables.user_table_path(H100.name)


def with_norm_entry(entry):
    return json.dumps(VERSION_1 | {"entries": {"norm": {"hidden=4096": entry}}})


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_version_1_table_opens_whole(path, encoding):
    path.write_text(json.dumps(VERSION_1), encoding=encoding)
    for kernel, entries in VERSION_1["entries"].items():
        for shape_class, fields in entries.items():
            key = [int(pair.partition("=")[2]) for pair in shape_class.split()]
            assert Lookup(kernel, (*key, H100)).shape_class == shape_class
            assert (
                TUNABLES[kernel].stored_fields(TUNABLES[kernel](*key, H100)).items()
                >= fields.items()
            )


@pytest.mark.parametrize("kernel", RELEASED)
def test_every_config_that_a_released_tuner_could_store_is_still_accepted(kernel):
    tunable, refused = TUNABLES[kernel], []
    for key, cards, configs in RELEASED[kernel]["key, cards, configs"]:
        for arch, values in itertools.product(cards.split(), configs):
            fields = dict(zip(RELEASED[kernel]["fields"], values, strict=True))
            if tunable.match(Lookup(kernel, (*key, KNOWN_DEVICES[arch])), fields) is None:
                refused.append((key, arch, values))
    assert refused == []


def test_the_users_table_then_the_shipped_one_then_the_rule(path, tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "SHIPPED", tmp_path)
    assert norm_config(4096, H100) == RULE
    for file, warps in ((tmp_path / "nvidia-h100-80gb-hbm3.json", 16), (path, 4)):
        file.write_text(with_norm_entry({"block_rows": 1, "num_warps": warps}))
        forget_choices()
        assert norm_config(4096, H100) == NormConfig(1, warps)
    assert norm_config(2048, H100) == norm_config.rule(2048, H100)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (json.dumps(VERSION_1)[:50], "not a usable tuned table"),
        ("[" * 100000, "not a usable tuned table"),
        ("[1]", "did not write it"),
        (json.dumps(VERSION_1 | {"version": 2}), "version 2, expected 1"),
        (json.dumps(VERSION_1 | {"card": "A100"}), "tuned on 'A100'"),
        (json.dumps(VERSION_1 | {"entries": {"norm": 3}}), "malformed"),
        (with_norm_entry({"block_rows": 3, "num_warps": 4}), "invalid entry for norm hidden=4096"),
        (with_norm_entry("fast"), "invalid entry"),
    ],
    ids=[
        "cut",
        "nested",
        "other-json",
        "newer",
        "other-card",
        "malformed",
        "bad-tile",
        "bad-entry",
    ],
)
def test_a_corrupt_or_foreign_table_warns_by_name(path, text, reason):
    path.write_text(text)
    with pytest.warns(UserWarning, match=f"{path}.*{reason}"):
        assert norm_config(4096, H100) == RULE


def test_a_failed_write_leaves_the_old_table(path, monkeypatch):
    def full_disk(_):
        raise OSError("no space left")

    path.write_text("old")
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="no space"):
        tables.Table(path, H100.name).save()
    assert [(file, file.read_text()) for file in path.parent.iterdir()] == [(path, "old")]
