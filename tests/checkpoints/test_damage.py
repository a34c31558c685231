"""Whatever is done to a folder, each loader gives the right result or names the cause."""

import json
import random
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.checkpoints.loaders import engine, in_transformers, plug_in, quantize
from tests.engine.makers import GPT_OSS, MAKERS, save_quantized
from tests.engine.tiny import add_byte_tokenizer, save_tiny
from tests.integrations.test_quantized import our_folder

SMALL = {"num_hidden_layers": 2, "intermediate_size": 64, "hidden_size": 64}
EXPERTS = SMALL | {"num_local_experts": 2}


def floats(folder):
    save_tiny(folder, vocab_size=257, max_position_embeddings=16, attention_bias=False)
    add_byte_tokenizer(folder)
    return folder


def foreign(maker, family, choose=None, **sizes):
    def save(folder):
        save_quantized(folder, maker, family, choose, **sizes)
        shutil.rmtree(folder / "plain")
        return folder

    return save, (engine, in_transformers)


def float_experts(module, usual):
    return None if ".experts." in module else usual


FOLDERS = {
    "floats": (floats, (engine, quantize)),
    "ours": (lambda f: our_folder(f, num_hidden_layers=2), (engine, in_transformers, plug_in)),
    "ours-experts": (lambda f: our_folder(f, "granitemoe"), (engine, in_transformers)),
    "gptq": foreign(MAKERS["gptq"], "llama", **SMALL),
    "gptq-act-order": foreign(MAKERS["gptq-act-order"], "qwen2", **SMALL),
    "awq-float-experts": foreign(MAKERS["awq"], "mixtral", float_experts, **EXPERTS),
    "ct-asymmetric": foreign(MAKERS["ct-asymmetric"], "phi3", **SMALL),
    "ct-nvfp4": foreign(MAKERS["ct-nvfp4"], "mixtral", **EXPERTS),
    "modelopt": foreign(MAKERS["modelopt"], "qwen3", **SMALL),
    "fp8": foreign(MAKERS["fp8"], "deepseek_v3", **SMALL, moe_intermediate_size=32),
    "mxfp4": foreign(GPT_OSS, "gpt_oss", **EXPERTS),
}
# Each takes the tensors and the config, changes them, and returns what a refusal must name.


def in_one_of(*names):
    """A fused projection or one of its tensors may be named, so this matches their block."""
    blocks = (re.match(r"model\.layers\.\d+\.|\w+(\.[a-z_]+)?(?=\.)", name)[0] for name in names)
    return "|".join(map(re.escape, blocks))


def drop(rng, tensors, config):
    del tensors[name := rng.choice(sorted(tensors))]
    return in_one_of(name)


def drop_module(rng, tensors, config):
    module = rng.choice(sorted(tensors)).rpartition(".")[0]
    for name in [name for name in tensors if name.startswith(f"{module}.")]:
        del tensors[name]
    return in_one_of(f"{module}.weight")


def other_name(rng, name, tensors):
    """Another key, layer, expert or module, as a careless conversion would give."""
    module, _, key = name.rpartition(".")
    choices = [f"{module}.{each}" for each in ("bias", "weight", "scale", "lora_A.weight")]
    choices += [re.sub(r"\.\d+\.", ".7.", name, count=1), re.sub(r"s\.\d+\.w", "s.7.w", name)]
    choices += [f"{module}_2.{key}"]
    return rng.choice([each for each in choices if each not in tensors])


def add(rng, tensors, config):
    like = rng.choice(sorted(tensors))
    tensors[name := other_name(rng, like, tensors)] = torch.rand(64) + 1
    return re.escape(name) + "|" + in_one_of(like)


def duplicate(rng, tensors, config):
    old = rng.choice(sorted(tensors))
    tensors[new := other_name(rng, old, tensors)] = tensors[old].clone()
    return in_one_of(old, new)


def rename(rng, tensors, config):
    old = rng.choice(sorted(tensors))
    new = other_name(rng, old, tensors)
    tensors[new] = tensors.pop(old)
    return in_one_of(old, new)


def flip(rng, tensors, config):
    """Only settings that the tensors can contradict: with any other, the model is another one."""
    scheme = config.get("quantization_config", {})
    scheme = scheme["config_groups"]["g"]["weights"] if "config_groups" in scheme else scheme
    flips = {key: not config[key] for key in ("attention_bias", "mlp_bias") if key in config}
    flips |= {key: config[key] * 2 for key in ("vocab_size", "intermediate_size")}
    flips["num_hidden_layers"] = rng.choice([1, 3])
    if config["tie_word_embeddings"] or "lm_head.weight" in tensors:
        flips["tie_word_embeddings"] = not config["tie_word_embeddings"]
    flips |= {key: not scheme[key] for key in ("sym", "symmetric", "desc_act") if key in scheme}
    flips |= {key: scheme[key] // 2 for key in ("group_size", "bits") if key in scheme}
    if scheme.get("sym"):
        flips["checkpoint_format"] = "gptq_v2"
    key = rng.choice(sorted(flips))
    (scheme if key in scheme else config)[key] = flips[key]
    if key == "num_hidden_layers" and config.get("layer_types"):
        config["layer_types"] = (config["layer_types"] * 3)[: flips[key]]
    return rf"{key}|tensors?:? (model\.|lm_head)"


def save_in_shards(rng, tensors, folder):
    """Two shards, of which the second repeats a tensor, perhaps with other values."""
    names = sorted(tensors)
    repeated, half = rng.choice(names[: len(names) // 2]), len(names) // 2
    shards = {"a.safetensors": names[:half], "b.safetensors": [*names[half:], repeated]}
    for file, own in shards.items():
        save_file({name: tensors[name] for name in own}, folder / file, {"format": "pt"})
        if rng.random() < 0.5:
            tensors[repeated] = torch.zeros_like(tensors[repeated])
    weight_map = {name: file for file, own in reversed(shards.items()) for name in own}
    index = {"metadata": {}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    (folder / "model.safetensors").unlink()
    return re.escape(repeated)


def damage(rng, kind, folder):
    tensors = {name: x.clone() for name, x in load_file(folder / "model.safetensors").items()}
    if kind is save_in_shards:
        return save_in_shards(rng, tensors, folder)
    config = json.loads((folder / "config.json").read_text())
    cause = kind(rng, tensors, config)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return cause


KINDS = drop, drop_module, add, duplicate, rename, flip, save_in_shards


@pytest.mark.parametrize(
    "seeds", [range(14), pytest.param(range(14, 140), marks=pytest.mark.slow)], ids=["few", "many"]
)
@pytest.mark.parametrize("name", FOLDERS)
def test_a_damaged_folder_is_right_or_refused_by_all_loaders(tmp_path, name, seeds):
    save, loaders = FOLDERS[name]
    sound = save(tmp_path / "sound")
    right = [load(shutil.copytree(sound, tmp_path / load.__name__)) for load in loaders]
    for seed in seeds:
        folder, kind = shutil.copytree(sound, tmp_path / str(seed)), KINDS[seed % len(KINDS)]
        cause, refusals = damage(random.Random(f"{name} {seed}"), kind, folder), []
        case = f"seed {seed}, {kind.__name__}, {cause}"
        for load, expected in zip(loaders, right, strict=True):
            try:
                result = load(folder)
            except ValueError as error:
                refusals.append(str(error))
                continue
            if isinstance(result, dict):  # tying changes whether there is a head to write
                result = {key: result[key] for key in expected}
            torch.testing.assert_close(result, expected, rtol=0, atol=1e-4, msg=case)
        assert len(refusals) in (0, len(loaders)), (case, refusals)
        assert all(re.search(cause, each) for each in refusals), (case, refusals)
