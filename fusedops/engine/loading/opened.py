"""A model whose config and tokenizer are read, and whose weights are yet to be."""

import os

import torch

from fusedops.engine.loading.checkpoint import Checkpoint
from fusedops.engine.loading.config import model_config, read_end_tokens, read_hf_config
from fusedops.engine.loading.dummy import RandomCheckpoint
from fusedops.engine.loading.errors import blame
from fusedops.engine.loading.loader import CheckpointLoader
from fusedops.engine.loading.readers import reader_for
from fusedops.engine.loading.source import ModelSource
from fusedops.engine.loading.tokenizer import load_tokenizer
from fusedops.engine.parallel.sharding import Shard
from fusedops.engine.placement import auto_dtype


class OpenedModel:
    """Everything about a model that is known before its weights are downloaded."""

    def __init__(self, model: str | os.PathLike[str], is_dummy: bool = False) -> None:
        self.is_dummy = is_dummy
        self.source = ModelSource(model)
        folder = self.source.folder
        hf = read_hf_config(folder)
        with blame(str(folder / "config.json")):
            self.config = model_config(hf)
            self.reader = reader_for(getattr(hf, "quantization_config", None))
        self.stored_dtype = hf.dtype if isinstance(hf.dtype, torch.dtype) else None
        self.tokenizer = load_tokenizer(folder, hf)
        self.end_tokens = read_end_tokens(hf, folder)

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
        if act_bits is None and reader is not None:
            act_bits = reader.act_bits
        if self.is_dummy:
            checkpoint: Checkpoint = RandomCheckpoint(dtype, device)
            reader = None
        else:
            checkpoint = Checkpoint(self.source.fetch_weights())
        if shard.world_size > 1:
            sizes = {block.row_parallel_k for block in config.blocks}
            k_groups = reader.k_groups(checkpoint, sizes) if reader else set()
            config.check_tensor_parallel_size(shard.world_size, k_groups)
        max_model_len = max_model_len or config.max_positions
        return CheckpointLoader(checkpoint, reader, dtype, device, act_bits, max_model_len, shard)
