"""Forward hooks that show the mask function a decoder's inputs. `packing.py` says why."""

import ast
import inspect
import textwrap
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from fusedops.integrations.transformers import linear_attention
from fusedops.integrations.transformers.own_attention import check_kept_apart
from fusedops.integrations.transformers.packing import (
    Packing,
    find_starts,
    positions_from_cu_seqlens,
    running,
    why_config_refuses_packing,
)
from fusedops.integrations.transformers.refusals import refuse_unless
from fusedops.integrations.transformers.registration import IMPLEMENTATION, register
from fusedops.integrations.transformers.sequences import KEYWORD, find_sequences


class PackingHooks:
    """Keeps `packing.running` set for the length of each of one decoder's forward passes.

    Under a model's own attention no mask function of ours runs, so the hooks themselves refuse the
    packed batches that it, or recurrent layers, would mix. They also tell the recurrent layers
    that run on our ops where sequences start.
    """

    recurrent_layers: Sequence[nn.Module] = ()  # those that run on our ops
    passes_sequences = False  # only the innermost model that has them does

    def __init__(self, decoder: PreTrainedModel, why_refused: str | None) -> None:
        _self, *self.parameters = inspect.signature(type(decoder).forward).parameters
        self.why_refused = why_refused
        if why_refused is None and "position_ids" not in self.parameters:
            self.why_refused = f"{type(decoder).__name__} takes no position_ids"
        self.recurrent_layers = list(filter(linear_attention.is_replaced, decoder.modules()))
        inner = (each for each in decoder.modules() if isinstance(each, PreTrainedModel))
        self.passes_sequences = bool(self.recurrent_layers) and not any(
            self.recurrent_layers[0] in each.modules() for each in inner if each is not decoder
        )
        # Handles, like the bound methods, follow the model through deepcopy and pickle.
        self.handles = [
            decoder.register_forward_pre_hook(self.before_forward, with_kwargs=True),
            decoder.register_forward_hook(self.after_forward, always_call=True),
        ]

    def watch(self, attention: nn.Module) -> None:
        """Check the mask that one of the decoder's attention layers is given."""
        self.handles.append(attention.register_forward_pre_hook(check_kept_apart, with_kwargs=True))

    def remove(self) -> None:
        for handle in self.handles:
            handle.remove()

    def before_forward(
        self, decoder: PreTrainedModel, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        by_position = dict(zip(self.parameters, args, strict=False))
        inputs = by_position | kwargs
        position_ids, cu_seqlens = inputs.get("position_ids"), inputs.get("cu_seq_lens_q")
        tokens = inputs.get("input_ids")
        tokens = inputs.get("inputs_embeds") if tokens is None else tokens
        packing = Packing(position_ids, cu_seqlens, self.why_refused, bool(self.recurrent_layers))
        if position_ids is None and cu_seqlens is None:
            _refuse_several_sequences(inputs.get("seq_idx"))
        if self.passes_sequences and tokens is not None:
            # Another library may have taken a layer over since, and would not read `Sequences`.
            if torch.compiler.is_compiling() or self._has_all_layers():
                sequences = find_sequences(tokens, inputs.get("attention_mask"), packing)
                kwargs = kwargs | {KEYWORD: sequences}
            else:
                packing.why_refused = "something has replaced a recurrent layer's forward"
        if decoder.config._attn_implementation != IMPLEMENTATION:
            if tokens is not None:
                _note_starts(decoder, packing, tokens, inputs.get("attention_mask"))
            return args, kwargs
        takes_positions = "position_ids" in self.parameters and "position_ids" not in by_position
        lacks_positions = takes_positions and position_ids is None
        if lacks_positions and cu_seqlens is not None and tokens is not None:
            # The model would count positions along the whole row.
            kwargs = kwargs | {"position_ids": positions_from_cu_seqlens(cu_seqlens, tokens)}
        running.config, running.packing = decoder.config, packing
        return args, kwargs

    def _has_all_layers(self) -> bool:
        return all(map(linear_attention.is_replaced, self.recurrent_layers))

    def after_forward(self, decoder: PreTrainedModel, args: object, output: object) -> None:
        running.config = running.packing = running.starts_for_own_attention = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        register()  # the config that is unpickled beside this names the implementation
        vars(self).update(state)


def _note_starts(decoder: PreTrainedModel, packing: Packing, tokens: Tensor, mask: object) -> None:
    """Refuse packing where no mask could help, and leave the rest to `check_kept_apart`."""
    length, positions = tokens.shape[1], packing.position_ids
    fits = positions is not None and positions.ndim > 1 and positions.shape[-1] == length
    if length == 1 or not (fits or packing.cu_seqlens is not None):
        return
    if mask is None:
        mask = tokens.new_ones(tokens.shape[:2])
    # In a ready-made mask, as `generate` passes, padding can't be told from a new sequence.
    if isinstance(mask, Tensor) and mask.ndim == 2 and mask.shape[1] >= length:
        config = decoder.config.get_text_config(decoder=True)
        reason = why_config_refuses_packing(config, length, packing.separates_states)
        packing.why_refused = packing.why_refused or reason
        running.starts_for_own_attention = find_starts(mask[:, -length:] != 0, packing)


def _refuse_several_sequences(seq_idx: Tensor | None) -> None:
    if seq_idx is not None:
        what = "sequences that are packed by seq_idx alone"
        refuse_unless((seq_idx == seq_idx[..., :1]).all(), what, "Pass position_ids too")


def passes_keywords_on(head: PreTrainedModel, decoder: PreTrainedModel) -> bool:
    """Whether a head calls its decoder with `**kwargs`, so that `cu_seq_lens_q` gets there.

    `is_backend_compatible` promises this, but Moshi's head, for one, doesn't keep the promise.
    """
    callees = {f"self.{name}" for name, each in head.named_modules() if each is decoder}
    try:
        forward = ast.parse(textwrap.dedent(inspect.getsource(type(head).forward)))
    except (OSError, SyntaxError, TypeError):
        return False
    return any(
        isinstance(node, ast.Call)
        and ast.unparse(node.func) in callees
        and any(keyword.arg is None for keyword in node.keywords)
        for node in ast.walk(forward)
    )
