"""Each of the library's loaders, as a function from a folder to what it makes of it."""

import json

import torch
import transformers
from safetensors.torch import load_file

from fusedops import LLM
from fusedops.checkpoints.sharding import whole
from fusedops.engine.quantizing.pipeline import quantize_model
from fusedops.integrations.transformers import from_quantized
from fusedops.integrations.vllm._folder import QuantizedFolder
from tests.engine.tiny import all_logprobs

PROMPT = [5, 9, 30, 2, 17]


def engine(folder):
    is_quantized = "quantization_config" in json.loads((folder / "config.json").read_bytes())
    llm = LLM(folder, dtype="float32", device="cpu", quantization="w4a16" if is_quantized else None)
    return all_logprobs(llm, [PROMPT], 1)[0][1][0]


def logprobs_of(model):
    with torch.no_grad():
        return model(torch.tensor([PROMPT])).logits[0, -1].log_softmax(-1)


def in_transformers(folder):
    return logprobs_of(from_quantized(folder, act_bits=16, dtype="float32"))


def quantize(folder):
    """The tensors that it writes. With a text to calibrate on, it starts no `LLM`."""
    (text := folder / "text.txt").write_text("The quick brown fox jumps over the lazy dog. " * 2)
    quantize_model(
        str(folder), folder / "out", calibration=text, act_bits=16, recipe="integer", count=1,
        seed=0, device=torch.device("cpu"), progress=lambda layers, _: layers,
    )  # fmt: skip
    return load_file(folder / "out" / "model.safetensors")


def plug_in_folder(folder):
    config = transformers.AutoConfig.from_pretrained(folder)
    return QuantizedFolder(str(folder), None, config, config.quantization_config)


def plug_in(folder):
    """What the plug-in gives vLLM for a Llama of `our_folder`: its floats and its projections."""
    opened, config = plug_in_folder(folder), transformers.AutoConfig.from_pretrained(folder)
    hidden, inner = config.hidden_size, config.intermediate_size
    q, kv = (n * config.head_dim for n in (config.num_attention_heads, config.num_key_value_heads))
    shapes = {"self_attn.qkv_proj": (q + 2 * kv, hidden), "self_attn.o_proj": (hidden, q)}
    shapes |= {"mlp.gate_up_proj": (2 * inner, hidden), "mlp.down_proj": (hidden, inner)}
    tensors = dict(opened.float_tensors())
    for index in range(config.num_hidden_layers):
        for name, (n, k) in shapes.items():
            (module,) = opened.quantized_parts(f"model.layers.{index}.{name}")
            tensors[module] = opened.weight(module, [whole(n)], whole(k)).dequantize()
            if config.mlp_bias if "mlp" in name else config.attention_bias:
                tensors[f"{module}.bias"] = opened.bias(module, [whole(n)])
    return tensors
