"""Forward hooks that show the mask function a decoder's inputs. `packing.py` says why."""

import ast
import inspect
import textwrap
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel

from fusedops.integrations.transformers.packing import (
    Packing,
    find_starts,
    positions_from_cu_seqlens,
    running,
)
from fusedops.integrations.transformers.refusals import refuse_unless
from fusedops.integrations.transformers.registration import IMPLEMENTATION, register
from fusedops.integrations.transformers.report import abbreviate


class PackingHooks:
    """Keeps `packing.running` set for the length of each of one decoder's forward passes.

    Under a model's own attention no mask function of ours runs, so the hooks themselves refuse the
    packed batches that recurrent layers would mix.
    """

    def __init__(self, decoder: PreTrainedModel, recurrent_layers: list[str]) -> None:
        _self, *self.parameters = inspect.signature(type(decoder).forward).parameters
        self.is_recurrent = bool(recurrent_layers)
        self.why_refused = None
        if recurrent_layers:
            self.why_refused = f"state carries over in {abbreviate(recurrent_layers, shown=3)}"
        elif "position_ids" not in self.parameters:
            self.why_refused = f"{type(decoder).__name__} takes no position_ids"
        # Handles, like the bound methods, follow the model through deepcopy and pickle.
        self.handles = [
            decoder.register_forward_pre_hook(self.before_forward, with_kwargs=True),
            decoder.register_forward_hook(self.after_forward, always_call=True),
        ]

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
        packing = Packing(position_ids, cu_seqlens, self.why_refused)
        is_switched = decoder.config._attn_implementation == IMPLEMENTATION
        if (is_switched or self.is_recurrent) and position_ids is None and cu_seqlens is None:
            _refuse_several_sequences(inputs.get("seq_idx"))
        if not is_switched:
            if self.is_recurrent and tokens is not None:
                _refuse_packing(packing, tokens, inputs.get("attention_mask"))
            return args, kwargs
        takes_positions = "position_ids" in self.parameters and "position_ids" not in by_position
        lacks_positions = takes_positions and position_ids is None
        if lacks_positions and cu_seqlens is not None and tokens is not None:
            # The model would count positions along the whole row.
            kwargs = kwargs | {"position_ids": positions_from_cu_seqlens(cu_seqlens, tokens)}
        running.config, running.packing = decoder.config, packing
        return args, kwargs

    def after_forward(self, decoder: PreTrainedModel, args: object, output: object) -> None:
        running.config = running.packing = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        register()  # the config that is unpickled beside this names the implementation
        vars(self).update(state)


def _refuse_packing(packing: Packing, tokens: Tensor, mask: object) -> None:
    if mask is None:
        mask = tokens.new_ones(tokens.shape[:2])
    # `generate` passes ready-made masks, in which padding can't be told from a new sequence.
    if isinstance(mask, Tensor) and mask.ndim == 2 and tokens.shape[1] > 1:
        find_starts(mask[:, -tokens.shape[1] :] != 0, packing)


def _refuse_several_sequences(seq_idx: Tensor | None) -> None:
    if seq_idx is not None:
        what = "sequences that are packed by seq_idx alone: pass position_ids too"
        refuse_unless((seq_idx == seq_idx[..., :1]).all(), what)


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
