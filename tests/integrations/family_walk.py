"""Compares each of transformers' language model families, patched, with its stock self.

`python -m tests.integrations.family_walk` rewrites the table in docs/transformers.md.
"""

import copy
import re
from collections import defaultdict
from pathlib import Path

import torch

import fusedops
from tests.integrations.tiny_families import ALL_FAMILIES, tiny_model

DOCS = Path(__file__).parents[2] / "docs/transformers.md"
TABLE = re.compile(r"\| Attention \| Packed batches \|.*?\n(?=\n|\Z)", re.S)
CLOSE = {"rtol": 1e-4, "atol": 1e-4}

SEPARATED = "Replaced", "Kept apart"
REFUSED = "Replaced", "Raise"
LEFT_AND_REFUSED = "Left alone and reported, or none", "Raise"
LEFT = "Left alone and reported, or none", "Kept apart where transformers does so, or raise"


def check_family(family, **overrides):
    """Assert that the patched model is right or raises, and return its row of the table."""
    torch.manual_seed(0)
    stock = tiny_model(family, **overrides)
    patched = copy.deepcopy(stock)
    report = fusedops.patch(patched)
    ids = torch.randint(3, 100, (2, 12))
    with torch.no_grad():
        _check_padded(patched, stock, ids)
        left = [patched.get_submodule(name) for name in report.left]
        if "attention" not in report.replaced.values():
            is_reported = any("Attention" in type(module).__name__ for module in left)
            assert is_reported or "carries state" in str(report), str(report)
            outcome = _check_packed(patched, stock, ids)
            if "carries state" not in str(report):
                return LEFT
            assert outcome == REFUSED
            return LEFT_AND_REFUSED
        _check_decoding(patched, stock, ids)
        return _check_packed(patched, stock, ids)


def _check_padded(patched, stock, ids):
    mask = torch.tensor([[0] * 3 + [1] * 9, [1] * 10 + [0] * 2])
    ours, theirs = (
        model(input_ids=ids, attention_mask=mask, use_cache=False).logits[mask.bool()]
        for model in (patched, stock)
    )
    assert theirs.isfinite().all()
    torch.testing.assert_close(ours, theirs, **CLOSE)


def _check_decoding(patched, stock, ids):
    def decode(model):
        mask = torch.ones_like(ids)
        prefill = model(input_ids=ids[:, :-1], attention_mask=mask[:, :-1], use_cache=True)
        inputs = {"attention_mask": mask, "position_ids": torch.full((2, 1), 11), "use_cache": True}
        return model(
            input_ids=ids[:, -1:], past_key_values=prefill.past_key_values, **inputs
        ).logits

    torch.testing.assert_close(decode(patched), decode(stock), **CLOSE)


def _check_packed(patched, stock, ids):
    lengths = [[5, 7], [3, 1, 8]]
    alone, positions = [], []
    for row, row_lengths in zip(ids, lengths, strict=True):
        for text in row[None].split(row_lengths, 1):
            positions.append(torch.arange(text.shape[1]))
            inputs = {"position_ids": positions[-1][None], "attention_mask": torch.ones_like(text)}
            alone.append(stock(input_ids=text, **inputs).logits[0])
    expected = torch.cat(alone).unflatten(0, ids.shape)
    by_positions = {"position_ids": torch.cat(positions).view_as(ids)}
    cu_seqlens = torch.tensor([0, 5, 12, 15, 16, 24], dtype=torch.int32)
    by_offsets = {"cu_seq_lens_q": cu_seqlens, "cu_seq_lens_k": cu_seqlens}

    outcome = SEPARATED
    for inputs in (
        by_positions | {"use_cache": False},
        by_positions | {"use_cache": True, "attention_mask": torch.ones_like(ids)},
        by_positions | by_offsets,
        by_offsets,
    ):
        try:
            logits = patched(input_ids=ids, **inputs).logits
        except NotImplementedError as error:
            if "packed sequences in this model" not in str(error):
                raise
            outcome = REFUSED
        else:
            torch.testing.assert_close(logits, expected, **CLOSE)
    return outcome


def documented_rows():
    """Each family's row in the docs."""
    _, _, *lines = TABLE.search(DOCS.read_text()).group().splitlines()
    rows = [line.strip("| ").split(" | ") for line in lines]
    return {name: tuple(row) for *row, names in rows for name in names.split(", ")}


def write_table():
    families = defaultdict(list)
    for family in ALL_FAMILIES:
        families[check_family(family)].append(family)
    lines = ["| Attention | Packed batches | `model_type` |", "|---|---|---|"]
    for row in (SEPARATED, REFUSED, LEFT_AND_REFUSED, LEFT):
        lines.append(f"| {' | '.join(row)} | {', '.join(families[row])} |")
    DOCS.write_text(TABLE.sub("\n".join(lines) + "\n", DOCS.read_text()))


if __name__ == "__main__":
    write_table()
