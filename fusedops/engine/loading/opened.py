"""A model whose settings and tokenizer are read, and whose weights are yet to be."""

import dataclasses
import os

import torch

from fusedops.engine.loading.checkpoint import Checkpoint
from fusedops.engine.loading.dummy import RandomCheckpoint
from fusedops.engine.loading.packed import grouped_inputs
from fusedops.engine.loading.settings import model_config, read_transformers_config
from fusedops.engine.loading.source import ModelSource
from fusedops.engine.loading.tokenizer import load_tokenizer
from fusedops.engine.loading.weights import WeightLoader
from fusedops.engine.placement import auto_dtype
from fusedops.engine.sharding import Shard, check_divides


class OpenedModel:
    def __init__(self, model: str | os.PathLike[str], is_dummy: bool = False) -> None:
        self.is_dummy = is_dummy
        self.source = ModelSource(model)
        settings = read_transformers_config(self.source.folder)
        self.config = model_config(settings, self.source.folder)
        self.tokenizer = load_tokenizer(self.source.folder, settings)

    def loader(
        self,
        dtype: torch.dtype | None,
        device: torch.device,
        act_bits: int | None = None,
        shard: Shard | None = None,
    ) -> WeightLoader:
        """`act_bits` quantizes a float checkpoint, and overrides what a quantized one says."""
        if act_bits is None and self.config.quantization is not None:
            act_bits = self.config.quantization.act_bits
        dtype = dtype or auto_dtype(self.config.dtype, device)
        shard = shard or Shard()
        if self.is_dummy:
            config = dataclasses.replace(self.config, quantization=None)
            return WeightLoader(
                RandomCheckpoint(dtype, device), config, dtype, device, act_bits, shard
            )
        checkpoint = Checkpoint(self.source.fetch_weights())
        if shard.world_size > 1:
            check_divides(self.config, shard.world_size, grouped_inputs(checkpoint, self.config))
        return WeightLoader(checkpoint, self.config, dtype, device, act_bits, shard)
