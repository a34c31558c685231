"""The steps of `fusedops quantize`, from a float model to a quantized folder."""

from collections.abc import Callable, Iterable
from itertools import chain
from pathlib import Path

import torch
from torch import Tensor

from fusedops.checkpoints.settings import FOLDED_SMOOTHING
from fusedops.engine.corpus import check_token_ids
from fusedops.engine.llm import LLM
from fusedops.engine.loading.loader import CheckpointLoader
from fusedops.engine.loading.opened import OpenedModel
from fusedops.engine.model.config import ModelConfig
from fusedops.engine.model.decoder import outer_tensor_names
from fusedops.engine.model.latent_attention import LatentAttentionSpec
from fusedops.engine.model.layer import DecoderLayer
from fusedops.engine.quantizing import folder, samples
from fusedops.engine.quantizing.calibration import quantized_layers
from fusedops.engine.quantizing.compressed_tensors import Nvfp4Layout
from fusedops.engine.quantizing.output_folder import new_folder
from fusedops.engine.quantizing.recipes import RECIPES
from fusedops.runtime.checks import check_choice, check_range
from fusedops.runtime.files import read_text

_FEWEST_TOKENS = 64
_MOST_SAMPLES = 1024


@torch.inference_mode()
def quantize_model(
    model: str,
    out: Path,
    *,
    calibration: Path | None,
    act_bits: int,
    recipe: str,
    count: int | None,
    seed: int,
    device: torch.device,
    progress: Callable[[Iterable[DecoderLayer], int], Iterable[DecoderLayer]],
) -> None:
    """Calibrate and quantize `model`, and write it to `out`. `count` is the number of windows."""
    check_choice("recipe", recipe, RECIPES)
    check_choice("act_bits", act_bits, RECIPES[recipe].act_bits)
    if count is not None:
        check_range("samples", count, 1, _MOST_SAMPLES)
    text = None if calibration is None else read_text(calibration)
    with new_folder(out) as draft:
        opened = OpenedModel(model)
        config = opened.config
        if opened.reader is not None:
            raise ValueError(f"model {model} is already quantized: start from its float weights")
        if any(isinstance(block, LatentAttentionSpec) for block in config.blocks):
            raise ValueError(
                f"model {model} has latent attention, which calibration does not support: "
                "round it as it loads, with the engine's quantization option"
            )
        layout = (
            Nvfp4Layout(config, opened.model_type, act_bits)
            if RECIPES[recipe].format == "nvfp4"
            else folder.Int4Layout(act_bits, recipe)
        )
        count, size = (
            count or samples.default_count(config),
            min(samples.WINDOW, config.max_positions),
        )
        if text is None:
            llm = LLM(model, device=device, max_model_len=size, max_num_seqs=count, seed=seed)
            windows = samples.generated(llm, count, size, seed)
            del llm
        else:
            windows = samples.from_text(text, opened.tokenizer, count, size)
            if len(windows[0]) < min(_FEWEST_TOKENS, size):
                raise ValueError(
                    f"{calibration} has {len(windows[0])} tokens, and needs {_FEWEST_TOKENS}"
                )
            check_token_ids(windows, config.vocab_size)

        # On CPU, GEMMs of many tokens are fastest, and exact, in fp32.
        dtype = torch.float32 if device.type == "cpu" else None
        loader = opened.loader(dtype, device, max_model_len=size)
        loader.repacks = False
        outer = _outer_tensors(config, loader)
        if text is not None:  # or else `LLM` has checked the checkpoint already
            _check_layers(config, loader)
        layers = quantized_layers(config, loader, windows, RECIPES[recipe], act_bits)
        tensors = map(layout.layer_tensors, progress(layers, len(config.layers)))
        folder.write_tensors(chain([outer], tensors), draft)
        settings: dict[str, object] = {"quantization_config": layout.quantization_config()}
        if isinstance(layout, Nvfp4Layout):
            settings[FOLDED_SMOOTHING] = True
        folder.write_settings(opened.source.folder, draft, settings)


def _outer_tensors(config: ModelConfig, loader: CheckpointLoader) -> dict[str, Tensor]:
    """The embedding, the final norm, the LM head and any vision tower, which stay as stored."""
    checkpoint, vision = loader.checkpoint, tuple(f"{name}." for name in config.vision_modules)
    tensors = {n: checkpoint.read_unchecked(n) for n in checkpoint if n.startswith(vision)}
    for name, stored in outer_tensor_names(config, loader).items():
        rows = [] if name.endswith("norm.weight") else [config.vocab_size]
        tensors[name] = checkpoint.read(stored, *rows, config.hidden_size)
    return tensors


def _check_layers(config: ModelConfig, loader: CheckpointLoader) -> None:
    """Load and drop each layer, so that a faulty one is refused before hours of calibration."""
    for index in range(len(config.layers)):
        DecoderLayer.load(config, loader, index)
    loader.checkpoint.check_all_used()
