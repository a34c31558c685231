import importlib
import itertools
import json
import os
from pathlib import Path

import pytest

from fusedops.devtools.workloads import FAMILIES
from fusedops.moe.configs import GroupedConfig
from fusedops.norm.configs import NormConfig, norm_config
from fusedops.runtime import tables
from fusedops.runtime.devices import KNOWN_DEVICES
from fusedops.runtime.tuning import TUNABLES, Lookup, forget_choices
from tests.caps import refused_within_caps

H100 = KNOWN_DEVICES["sm_90"]
RULE = NormConfig(1, 8)
RELEASED = json.loads(Path(__file__).with_name("released_candidates.json").read_bytes())
DELETED = {"w4a4_gemm": {"sm_90", "sm_100"}, "grouped_gemm": {"sm_90", "sm_100"}}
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


def chosen_for(kernel, shape_class, facts=H100):
    return TUNABLES[kernel](*(int(size.partition("=")[2]) for size in shape_class.split()), facts)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_version_1_table_opens_whole(path, encoding):
    path.write_text(json.dumps(VERSION_1), encoding=encoding)
    table = tables.read_table(path, H100.name)
    for kernel, entries in VERSION_1["entries"].items():
        migrated = table.entries[kernel].items()
        for (old_class, old), (shape_class, fields) in zip(entries.items(), migrated, strict=True):
            assert [*fields.values()] == [*old.values()]
            assert vars(chosen_for(kernel, old_class)).items() >= fields.items()
            assert Lookup(kernel, [*TUNABLES[kernel].chosen][-1]).shape_class == shape_class
    table.save()
    assert json.loads(path.read_bytes())["version"] == 2
    assert tables.read_table(path, H100.name) == table


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kernel", RELEASED)
def test_what_a_released_tuner_could_store_is_still_accepted(path, kernel):
    """Except on the cards in `DELETED`, which have lost candidates."""
    tunable, lost = TUNABLES[kernel], set()
    for key, cards, configs in RELEASED[kernel]["key, cards, configs"]:
        stored = {
            f"n={n}": dict(zip(RELEASED[kernel]["fields"], values, strict=True))
            for n, values in enumerate(configs)
        }
        path.write_text(json.dumps(VERSION_1 | {"entries": {kernel: stored}}))
        migrated = tables.read_table(path, H100.name).entries[kernel].values()
        for arch, fields in itertools.product(cards.split(), migrated):
            if tunable.match(Lookup(kernel, (*key, KNOWN_DEVICES[arch])), fields) is None:
                lost.add(arch)
    assert lost == DELETED.get(kernel, set())


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        ({"block_rows": 3, "num_warps": 4}, RULE),
        ({"block_rows": 1, "num_warps": 4, "deleted_option": True}, RULE),
        ({"block_rows": 1, "num_warps": 4, "deleted_option": False}, NormConfig(1, 4)),
    ],
)
def test_an_entry_that_names_a_deleted_candidate_or_field_falls_to_the_rule(path, entry, expected):
    entries = {"norm": {"hidden=4096": entry}, "deleted_kernel": {"n=1": {"block": 1}}}
    path.write_text(json.dumps(VERSION_1 | {"entries": entries}))
    assert norm_config(4096, H100) == expected


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("was_separate", "stages"), [(False, 6), (True, 4)])
def test_an_entry_from_when_the_gemm_could_quantize_still_opens(path, was_separate, stages):
    """The candidate with a separate quantizer was the rule's config in all else."""
    shape_class = "m=16 n=4096 k=4096 float_scales=0"
    fields = {"block_m": 16, "block_n": 64, "num_warps": 4, "num_stages": stages, "split_k": 4}
    entries = {"w4a4_gemm": {shape_class: fields | {"separate_quantizer": was_separate}}}
    path.write_text(json.dumps(VERSION_1 | {"version": 2, "entries": entries}))
    assert vars(chosen_for("w4a4_gemm", shape_class)).items() >= fields.items()


@pytest.mark.filterwarnings("error")
def test_a_table_that_chose_the_deleted_warp_specialised_grouped_gemm_keeps_the_rest(path):
    sizes = {"block_m": 128, "block_n": 256, "block_k": 64, "num_warps": 4, "num_stages": 3}
    entries = {
        "m=128 n=2048 k=768 itemsize=2": sizes | {"tma": True, "warp_specialize": True},
        "m=128 n=1536 k=2048 itemsize=2": sizes | {"block_n": 128, "warp_specialize": False},
    }
    path.write_text(json.dumps(VERSION_1 | {"version": 2, "entries": {"grouped_gemm": entries}}))
    tunable = TUNABLES["grouped_gemm"]
    assert tunable(128, 2048, 768, 2, H100) == tunable.rule(128, 2048, 768, 2, H100)
    assert tunable(128, 1536, 2048, 2, H100) == GroupedConfig(128, 128, 64, 4, 3)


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
        (json.dumps(VERSION_1 | {"version": 3}), "version 3, expected 1 or 2"),
        (json.dumps(VERSION_1 | {"card": "A100"}), "tuned on 'A100'"),
        (json.dumps(VERSION_1 | {"entries": {"norm": 3}}), "malformed"),
        (with_norm_entry("fast"), "invalid entry for norm hidden=4096"),
    ],
    ids=[
        "cut",
        "nested",
        "other-json",
        "newer",
        "other-card",
        "malformed",
        "bad-entry",
    ],
)
def test_a_corrupt_or_foreign_table_warns_by_name(path, text, reason):
    path.write_text(text)
    with pytest.warns(UserWarning, match=f"{path}.*{reason}"):
        assert norm_config(4096, H100) == RULE


def test_a_table_that_never_ends_is_refused():
    with refused_within_caps("larger than 16 MiB"):
        tables.read_table(Path("/dev/zero"), H100.name)


def test_a_failed_write_leaves_the_old_table(path, monkeypatch):
    def full_disk(_):
        raise OSError("no space left")

    path.write_text("old")
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="no space"):
        tables.Table(path, H100.name).save()
    assert [(file, file.read_text()) for file in path.parent.iterdir()] == [(path, "old")]
