"""A model whose config and tokenizer are read, and whose weights are yet to be."""

import os

import torch

import fusedops.checkpoints.extra  # noqa: F401
from fusedops.checkpoints.checkpoint import Checkpoint
from fusedops.checkpoints.errors import blame
from fusedops.checkpoints.folder import open_checkpoint
from fusedops.checkpoints.schemes import reader_for
from fusedops.checkpoints.settings import find_quantization_config, skip_draft_layers
from fusedops.checkpoints.sharding import Shard
from fusedops.checkpoints.source import ModelSource
from fusedops.engine.loading.config import model_config, read_hf_config, text_config
from fusedops.engine.loading.dummy import RandomCheckpoint
from fusedops.engine.loading.generation_config import GenerationConfig
from fusedops.engine.loading.loader import CheckpointLoader
from fusedops.engine.loading.tokenizer import load_tokenizer
from fusedops.engine.placement import auto_dtype

_MAX_ROPE_VALUES = 2**28  # 1 GiB of cosines and sines


class OpenedModel:
    """Everything about a model that is known before its weights are downloaded."""

    def __init__(
        self, model: str | os.PathLike[str], revision: str | None = None, is_dummy: bool = False
    ) -> None:
        self.is_dummy = is_dummy
        self.source = ModelSource(model, revision)
        folder = self.source.folder
        self._hf = hf = read_hf_config(folder)
        text = text_config(hf)
        with blame(str(folder / "config.json")):
            self.model_type, self.config = text.model_type, model_config(hf)
        path, scheme = find_quantization_config(folder, hf)
        with blame(str(path)):
            self.reader = reader_for(scheme)
        dtype = hf.dtype or text.dtype
        self.stored_dtype = dtype if isinstance(dtype, torch.dtype) else None
        self.tokenizer = load_tokenizer(folder, hf)
        self.generation_config = GenerationConfig(folder)
        tokenizer_eos = None if self.tokenizer is None else self.tokenizer.eos_token_id
        config_eos = getattr(hf, "eos_token_id", None)
        config_eos = text.eos_token_id if config_eos is None else config_eos
        self.end_tokens = self.generation_config.end_tokens(config_eos, tokenizer_eos)
        self._is_length_capped = self.config.max_positions < text.max_position_embeddings

    def checked_max_model_len(self, requested: int | None) -> int:
        """Return the requested length if the model can run it, or by default the longest."""
        longest = self.config.max_positions
        if requested is not None and requested > longest:
            reason = ": longrope's long_factor is not supported" if self._is_length_capped else ""
            raise ValueError(f"max_model_len is {requested}, expected 1 to {longest}{reason}")
        length = requested or longest
        ropes = (layer.attention.rope for layer in self.config.layers)
        widest = max((2 * len(rope.inv_freq) for rope in ropes if rope), default=1)
        if length * widest > _MAX_ROPE_VALUES:
            raise ValueError(
                f"max_model_len is {length}, past the limit of {_MAX_ROPE_VALUES // widest} for "
                "this model's RoPE table: set it below max_position_embeddings"
            )
        return length

    def loader(
        self,
        dtype: torch.dtype | None,
        device: torch.device,
        *,
        act_bits: int | None = None,
        max_model_len: int | None = None,
        shard: Shard | None = None,
    ) -> CheckpointLoader:
        """Fetch the weights, and return their loader.

        `act_bits` quantizes a float checkpoint, and overrides what a quantized one says.
        """
        config, reader, shard = self.config, self.reader, shard or Shard()
        dtype = dtype or auto_dtype(self.stored_dtype, device)
        weight_format = "int4"
        if self.is_dummy:
            checkpoint: Checkpoint = RandomCheckpoint(dtype, device)
            if reader is not None:
                weight_format, act_bits = reader.weight_format, act_bits or reader.act_bits
            reader = None
        else:
            checkpoint = open_checkpoint(self.source.fetch_weights())
            skip_draft_layers(checkpoint, self._hf)
            checkpoint.skip(*config.draft_modules, *config.vision_modules)
        if shard.world_size > 1:
            sizes = {block.row_parallel_k for block in config.blocks}
            k_groups = reader.k_groups(checkpoint, sizes) if reader else set()
            config.check_tensor_parallel_size(shard.world_size, k_groups)
        max_model_len = max_model_len or config.max_positions
        return CheckpointLoader(
            checkpoint, reader, dtype, device, act_bits, max_model_len, shard,
            weight_format=weight_format,
        )  # fmt: skip
