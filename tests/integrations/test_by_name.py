"""A model that only names "fusedops" as its attention is as safe as a patched one."""

import copy

import pytest
import torch

import fusedops
from fusedops.integrations.transformers import register
from tests.integrations.pairs import CLOSE, tokens
from tests.integrations.tiny_families import tiny_model
from tests.support import DEVICE, ints


def built(stock):
    options = {"attn_implementation": "fusedops"}
    model = type(stock)._from_config(copy.deepcopy(stock.config), **options)
    model.load_state_dict(stock.state_dict())
    return model.to(DEVICE).eval()


def switched(stock):
    (model := copy.deepcopy(stock)).set_attn_implementation("fusedops")
    return model


def unpatched(stock):
    fusedops.patch(model := built(stock))
    fusedops.unpatch(model)
    return model


@torch.no_grad()
@pytest.mark.parametrize("choose", [built, switched, unpatched])
@pytest.mark.parametrize("family", ["ctrl", "qwen2_vl"])
def test_packed_texts_are_kept_apart(family, choose):
    register()
    stock, ids = tiny_model(family).to(DEVICE), tokens(1, 12).clamp(3, 90)
    alone = torch.cat([stock(input_ids=text).logits for text in ids.split([5, 7], 1)], 1)
    inputs = {"position_ids": ints([[*range(5), *range(7)]], torch.int64), "use_cache": True}
    torch.testing.assert_close(choose(stock)(input_ids=ids, **inputs).logits, alone, **CLOSE)


def test_a_model_whose_padding_would_change_its_results_is_refused():
    register()
    stock = tiny_model("recurrent_gemma")
    for choose in (built, switched):
        with pytest.raises(NotImplementedError, match="padding enters the state"):
            choose(stock)


def test_other_models_get_no_hooks():
    register()
    (model := tiny_model("llama")).set_attn_implementation("sdpa")
    assert not any(each._forward_pre_hooks for each in model.modules())
