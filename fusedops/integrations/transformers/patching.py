"""Walks a model, and patches or restores the modules that fusedops has an equivalent for."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import nn
from transformers import PreTrainedModel

from fusedops.integrations.transformers import (
    attention,
    experts,
    linear_attention,
    loss,
    modules,
    trl_head,
)
from fusedops.integrations.transformers.configs import unshare_configs
from fusedops.integrations.transformers.hooks import PackingHooks, passes_keywords_on
from fusedops.integrations.transformers.peft.patching import dora_layers, patch_dora, unpatch_dora
from fusedops.integrations.transformers.recurrent import carries_state, ignores_padding
from fusedops.integrations.transformers.registration import IMPLEMENTATION, register
from fusedops.integrations.transformers.report import PatchReport, abbreviate

# The kinds that a config chooses for all of its layers at once, and transformers' word for each.
_CONFIG_SETTINGS = {"attention": "attn", "experts": "experts"}
_CHANGES_ATTRIBUTE = "_fusedops_changes"
_MASK_FROM_OUTSIDE = "its mask is made outside the model that it belongs to"


@dataclass
class _Changes:
    """What `patch` did to one transformers model, kept on that model for `unpatch`."""

    config_before: dict[str, str | None] = field(default_factory=dict)
    hooks: PackingHooks | None = None


class _Layer(NamedTuple):
    name: str
    module: Any
    owners: tuple[PreTrainedModel, ...]  # the transformers models that contain it, innermost first


def patch_model(model: nn.Module, wanted: Mapping[str, bool]) -> PatchReport:
    """Patch each kind of module that `wanted` enables."""
    layers = _layers_of(model)
    register()
    report = PatchReport(*patch_dora(model, wanted["dora"]))
    stateful = _recurrent_layers(layers)
    _replace_recurrent(stateful, wanted["recurrent"], report)
    recurrent = {name: layer for name, layer in stateful.items() if name in report.left}
    by_config: dict[tuple[str, int], list[_Layer]] = defaultdict(list)
    for layer in layers:
        name, module, _ = layer
        if name in stateful or (kind := _kind_of(module)) is None:
            continue
        if not wanted[kind]:
            report.left[name] = f"{kind}=False"
        elif kind in _CONFIG_SETTINGS:
            by_config[kind, id(getattr(module, "config", None))].append(layer)
        elif reason := modules.replace_forward(module):
            report.left[name] = reason
        else:
            report.replaced[name] = kind
    decided = list(_decide_groups(by_config, recurrent))
    if any(not reason and not _is_switched(kind, group[0]) for kind, group, reason in decided):
        unshare_configs(model)
    for kind, group, reason in decided:
        names = [layer.name for layer in group]
        if reason:
            report.left |= dict.fromkeys(names, reason)
            continue
        for layer in group:
            owners = _config_owners(layer)
            _switch(kind, layer)
            if kind == "attention":
                _add_hooks(owners, recurrent, layer.module)
        report.replaced |= dict.fromkeys(names, kind)
    _guard_what_is_left(layers, report, recurrent)
    for layer in stateful.values():
        decoder = layer.owners[0]
        _add_hooks([each for each in layer.owners if each.config is decoder.config], recurrent)
    if wanted["loss"]:
        _fuse_losses(layers, report)
    return report


def unpatch_model(model: nn.Module) -> None:
    """Undo `patch_model`."""
    layers = _layers_of(model)
    unpatch_dora(model)
    if any(vars(each.module).get(_CHANGES_ATTRIBUTE, _Changes()).config_before for each in layers):
        unshare_configs(model)  # a model may have been made from them since
    for _, module, _ in layers:
        modules.restore_forward(module)
        changes: _Changes = vars(module).pop(_CHANGES_ATTRIBUTE, _Changes())
        if changes.hooks is not None:
            changes.hooks.remove()
        for attribute, before in changes.config_before.items():
            if getattr(module.config, attribute) == IMPLEMENTATION:  # else the user chose since
                setattr(module.config, attribute, before)


def _guard_what_is_left(
    layers: list[_Layer], report: PatchReport, recurrent: dict[str, _Layer]
) -> None:
    """Make the model raise on packed sequences that its own attention would mix."""
    for layer in layers:
        if report.left.get(layer.name) == _MASK_FROM_OUTSIDE:
            _add_hooks([layer.owners[-1]], recurrent, why_refused="it has several decoders")
        elif layer.name in report.left and _is_causal_text_attention(layer):
            if _changes_of(layer.owners[0]).hooks is not None:
                continue
            reason = attention.why_no_mask_can_separate(layer.module, layer.owners[-1])
            _add_hooks(list(layer.owners), recurrent, layer.module, reason)


def _replace_recurrent(stateful: dict[str, _Layer], is_wanted: bool, report: PatchReport) -> None:
    """Replace all of a decoder's recurrent layers, or none."""
    for owners in dict.fromkeys(layer.owners for layer in stateful.values()):
        own = {name: layer.module for name, layer in stateful.items() if layer.owners == owners}
        reason = linear_attention.why_unsupported(own.values()) if is_wanted else "recurrent=False"
        if attention.is_foreign(owners[0].config._attn_implementation):
            reason = reason or "another library's attention may split a sequence over ranks"
        if reason:
            carries = "it carries state from token to token, also across packed sequences"
            report.left |= dict.fromkeys(own, f"{carries}, and {reason}")
            continue
        for changes in (vars(owner).get(_CHANGES_ATTRIBUTE) for owner in owners):
            if changes and changes.hooks:  # an earlier call's, which may refuse packing
                changes.hooks.remove()
                changes.hooks = None
        for module in own.values():
            linear_attention.replace_forward(module)
        report.replaced |= dict.fromkeys(own, "recurrent")


def _fuse_losses(layers: list[_Layer], report: PatchReport) -> None:
    """Fuse each LM head into the outermost model that has it, since that one takes the labels."""
    names, seen = {layer.module: layer.name for layer in layers}, set()
    for name, model, _ in layers:
        head = model.get_output_embeddings() if isinstance(model, PreTrainedModel) else None
        if head in names and head not in seen:
            seen.add(head)
            if reason := loss.fuse_loss(model, names[head].removeprefix(name and f"{name}.")):
                report.left[names[head]] = reason
            else:
                report.replaced[names[head]] = "loss"
    if not seen:
        report.left["lm_head"] = "the model has no LM head"
    elif reason := trl_head.why_unsupported():
        report.left["TRL's head"] = reason


def _layers_of(model: nn.Module) -> list[_Layer]:
    by_name = dict(model.named_modules()) if isinstance(model, nn.Module) else {}
    has_model = any(isinstance(module, PreTrainedModel) for module in by_name.values())
    if not has_model and not dora_layers(model):
        raise TypeError(f"model is of type {type(model).__name__}, expected a transformers model")

    def owners_of(name: str) -> Iterator[PreTrainedModel]:
        while name:
            name, _, _ = name.rpartition(".")
            if isinstance(by_name[name], PreTrainedModel):
                yield by_name[name]

    return [_Layer(name, module, tuple(owners_of(name))) for name, module in by_name.items()]


def _recurrent_layers(layers: list[_Layer]) -> dict[str, _Layer]:
    """Find the language model's recurrent layers, and not an audio encoder's convolutions."""
    found: dict[str, _Layer] = {}
    for layer in layers:
        if not carries_state(layer.module) or not _is_text(layer):
            continue
        if not any(layer.name.startswith(f"{name}.") for name in found):
            found[layer.name] = layer
    return found


def _is_text(layer: _Layer) -> bool:
    """Whether a layer is in the language model, as opposed to an image or audio encoder."""
    if not layer.owners:
        return False
    innermost, outermost = layer.owners[0].config, layer.owners[-1].config
    return type(innermost) is type(outermost.get_text_config(decoder=True))


def _is_causal_text_attention(layer: _Layer) -> bool:
    if not (_is_text(layer) and attention.is_attention(layer.module)):
        return False
    outermost = layer.owners[-1]
    is_causal = getattr(layer.module, "is_causal", None) is True or outermost.can_generate()
    return is_causal and not outermost.config.is_encoder_decoder


def _kind_of(module: nn.Module) -> str | None:
    name = type(module).__name__
    if attention.is_attention(module):
        return "attention"
    if name.endswith("Experts") or hasattr(module, "is_concatenated"):
        return "experts"
    if name.endswith("Norm"):
        return "norms"
    return "mlp" if name.endswith("MLP") and not hasattr(module, "experts") else None


def _config_owners(layer: _Layer) -> list[PreTrainedModel]:
    """Return the models that share a layer's config, innermost first."""
    return [
        owner for owner in layer.owners if owner.config is getattr(layer.module, "config", None)
    ]


def _decide_groups(
    by_config: Mapping[tuple[str, int], list[_Layer]], recurrent: dict[str, _Layer]
) -> Iterator[tuple[str, list[_Layer], str | None]]:
    """Yield the kind and the layers of each config, and the reason to leave them if there is one.

    If the attention over a model's text is left, all of that model's attention is. Otherwise the
    report would claim attention for a model that still mixes packed sequences.
    """
    decided, with_text_left = [], set()
    for (kind, _), group in by_config.items():
        reasons = (_why_not_switchable(kind, layer, recurrent) for layer in group)
        reason, outermost = next(filter(None, reasons), None), group[0].owners[-1:]
        decided.append((kind, group, reason, outermost))
        # A decoder that is handed its mask is a part of the text model, whatever its config is.
        if kind == "attention" and reason and (_is_text(group[0]) or reason == _MASK_FROM_OUTSIDE):
            with_text_left.add(outermost)
    for kind, group, reason, outermost in decided:
        if kind == "attention" and outermost in with_text_left:
            reason = reason or "the text model's attention is left alone"
        yield kind, group, reason


def _why_not_switchable(kind: str, layer: _Layer, recurrent: dict[str, _Layer]) -> str | None:
    can_set = f"_can_set_{_CONFIG_SETTINGS[kind]}_implementation"
    no_registry = f"the model doesn't choose its {kind} through transformers' registry"
    if kind == "attention" and layer.owners and not getattr(layer.owners[0], can_set)():
        return no_registry  # such models don't say whether their attention is causal, either
    if reason := (attention if kind == "attention" else experts).why_unsupported(layer.module):
        return reason
    owners = _config_owners(layer)
    if not owners or not getattr(owners[0], can_set)():
        return no_registry
    if kind != "attention":
        return None
    if any(hasattr(owner, "create_masks_for_generate") for owner in layer.owners):
        return "the model makes masks of its own"
    if not attention.builds_masks(owners[-1]):
        return _MASK_FROM_OUTSIDE
    # Our attention gives padding other values than the model's does, and these would spread them.
    leaky = [name for name, each in recurrent.items() if ignores_padding(each.module)]
    return f"padding enters the state of {abbreviate(leaky)}" if leaky else None


def _changes_of(model: PreTrainedModel) -> _Changes:
    return vars(model).setdefault(_CHANGES_ATTRIBUTE, _Changes())


def _setting_of(kind: str) -> str:
    # transformers' own setter would also reach a vision tower's config.
    return f"_{_CONFIG_SETTINGS[kind]}_implementation_internal"


def _is_switched(kind: str, layer: _Layer) -> bool:
    return getattr(layer.module.config, _setting_of(kind), None) == IMPLEMENTATION


def _switch(kind: str, layer: _Layer) -> None:
    if not _is_switched(kind, layer):
        owner, attribute = _config_owners(layer)[0], _setting_of(kind)
        _changes_of(owner).config_before[attribute] = getattr(owner.config, attribute, None)
        setattr(owner.config, attribute, IMPLEMENTATION)


def _add_hooks(
    owners: list[PreTrainedModel],
    recurrent: dict[str, _Layer],
    watched: nn.Module | None = None,
    why_refused: str | None = None,
) -> None:
    """Hook a decoder, which is the first of `owners`, and each head that hides inputs from it."""
    decoder, *heads = owners
    if _changes_of(decoder).hooks is not None:
        return
    if inside := [name for name, layer in recurrent.items() if decoder in layer.owners]:
        why_refused = f"state carries over in {abbreviate(inside, shown=3)}"
    hooks = _changes_of(decoder).hooks = PackingHooks(decoder, why_refused)
    if watched is not None:
        hooks.watch(watched)
    # Hooks on the outermost module cost `torch.compile` a graph each, so other heads get none.
    for head in heads:
        hides_inputs = head.config is not decoder.config or not passes_keywords_on(head, decoder)
        if hides_inputs and (changes := _changes_of(head)).hooks is None:
            changes.hooks = PackingHooks(head, why_refused)
