"""Runs transformers models on fusedops. transformers is imported only when these are called."""

import importlib.util
import os
from collections.abc import Mapping
from typing import Any

from torch import nn

from fusedops.integrations.transformers.report import PatchReport

__all__ = ["PatchReport", "from_quantized", "patch", "register", "split_batch", "unpatch"]


def register() -> None:
    """Let ``from_pretrained`` load the folders that ``fusedops quantize`` writes.

    It also lets ``attn_implementation`` and ``experts_implementation`` be ``"fusedops"``.
    """
    _require_transformers()
    from fusedops.integrations.transformers import by_name, registration

    registration.register()
    by_name.register()


def from_quantized(
    model: str | os.PathLike[str],
    *,
    format: str | None = None,
    act_bits: int | None = None,
    model_class: Any = None,
    **options: Any,
) -> nn.Module:
    """Load a quantized checkpoint, or round a float one, as a transformers model for QLoRA.

    Its linear layers and experts stay packed and frozen, and gradients pass through them.

    Args:
        model: a Hub name, or a folder of safetensors.
        format: for a float checkpoint, one of `quantize_weight`'s formats. Its layers are rounded
            to nearest one at a time as they load, so the floats never have to fit in memory.
        act_bits: 4, 8 or 16. By default it is what `LLM` would choose, and 16 with ``format``.
        model_class: ``AutoModelForCausalLM`` by default, or ``AutoModelForImageTextToText`` for
            a vision model that has no such class.
        options: for its ``from_pretrained``, such as ``dtype`` and ``device_map``.
    """
    register()
    from fusedops.integrations.transformers.quantizer import load_model

    return load_model(model, format, act_bits, model_class, options)


def patch(
    model: nn.Module,
    *,
    attention: bool = True,
    experts: bool = True,
    norms: bool = True,
    mlp: bool = True,
    recurrent: bool = True,
    loss: bool = False,
    dora: bool = True,
) -> PatchReport:
    """Switch a transformers model's attention, experts, norms and MLP activation to fusedops.

    It works in place, also under a PEFT wrapper, and leaves the state dict as it was. A part whose
    maths it doesn't recognise is left alone. An input that it can't honour, such as a custom 4-D
    mask, or packed sequences that the model would mix, raises when the model is called.
    ``model.config`` becomes a copy, so other models that shared it don't change.

    PEFT's DoRA layers get `dora_norm` and `dora_compose`, so patch after adding the adapters.
    ``recurrent`` covers hybrid models' linear attention and short convolutions, which then keep
    packed sequences apart too.

    With ``loss=True``, a call that brings ``labels`` fuses the LM head with its cross-entropy. The
    output's ``logits`` is then None, and memory doesn't grow with them. A call in eval mode with
    gradients off, as in ``Trainer.predict``, still gives the logits.

    Returns:
        A printable report of the modules replaced, and of those left alone and why.
    """
    register()
    from fusedops.integrations.transformers.patching import patch_model

    wanted = {"attention": attention, "experts": experts, "norms": norms, "mlp": mlp, "loss": loss}
    return patch_model(model, wanted | {"recurrent": recurrent, "dora": dora})


def unpatch(model: nn.Module) -> None:
    """Undo `patch` in place: give the model back its own attention, experts, norms, MLPs and loss.

    The weights stay as they are now. A model that isn't patched is left unchanged.
    """
    _require_transformers()
    from fusedops.integrations.transformers.by_name import add_hooks
    from fusedops.integrations.transformers.patching import unpatch_model

    unpatch_model(model)
    add_hooks(model)  # if it named our attention before it was patched, it still runs it


def split_batch(model: nn.Module, batch: Mapping[str, Any], group: Any = None) -> dict[str, Any]:
    """This rank's share of a batch, as keywords for a patched model: context parallelism.

    The rows are joined into one without their padding, and cut into equal slices, one for each
    rank. The model's attention then runs `context_parallel_attention`. The mean of the ranks'
    losses is the whole batch's loss, so DDP and FSDP give the whole batch's gradients.

    Args:
        model: a patched model, which may be inside PEFT, DDP or FSDP.
        batch: the whole batch, the same on every rank: ``input_ids`` or ``inputs_embeds``, and any
            of ``labels``, ``attention_mask``, ``position_ids`` and ``cu_seq_lens_q``.
        group: a ``torch.distributed`` process group; the default group if None.
    """
    _require_transformers()
    from fusedops.integrations.transformers import context_parallel

    return context_parallel.split_batch(model, batch, group)


def _require_transformers() -> None:
    if importlib.util.find_spec("transformers") is None:
        raise ImportError("transformers is missing: install fusedops[engine]")
