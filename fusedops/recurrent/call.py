"""The arguments that the ops of linear attention share."""

from typing import NamedTuple

from torch import Tensor

from fusedops.runtime.schema import MutableTensor

QK_NORM_EPS = 1e-6


class DeltaCall(NamedTuple):
    q: Tensor  # [T, Hk, Dk]
    k: Tensor  # [T, Hk, Dk]
    v: Tensor  # [T, Hv, Dv]
    g: Tensor  # [T, Hv] or [T, Hv, Dk]
    beta: Tensor  # [T, Hv]
    scale: float | None
    normalize_qk: bool

    @property
    def state_shape(self) -> tuple[int, int, int]:
        return self.v.shape[1], self.k.shape[2], self.v.shape[2]

    @property
    def has_channel_decay(self) -> bool:
        return self.g.ndim == 3

    @property
    def query_scale(self) -> float:
        return self.q.shape[2] ** -0.5 if self.scale is None else self.scale


class DeltaGrads(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor
    beta: Tensor
    initial_state: Tensor  # empty, if there was none


class ConvCall(NamedTuple):
    x: Tensor  # [T, C]
    weight: Tensor  # [C, W]
    bias: Tensor | None  # [C]
    activation: str | None

    @property
    def state_shape(self) -> tuple[int, int]:
        return self.weight.shape[0], self.weight.shape[1] - 1


class ConvGrads(NamedTuple):
    x: Tensor
    weight: Tensor
    bias: Tensor  # empty, if there was none
    initial_state: Tensor  # empty, if there was none


class Sequences(NamedTuple):
    """Packed sequences, and the states that they start from."""

    cu_seqlens: Tensor  # [B + 1]
    initial_state: Tensor | None
    return_state: bool

    @property
    def batch(self) -> int:
        return self.cu_seqlens.shape[0] - 1

    @property
    def num_final_states(self) -> int:
        """An op always returns states, and there are none in it unless they were asked for."""
        return self.batch if self.return_state else 0

    def new_state_grad(self, like: Tensor) -> Tensor:
        state = self.initial_state
        return like.new_empty(0) if state is None else state.new_empty(state.shape)


class StatePool(NamedTuple):
    """Token t continues the sequence whose state is `states[state_indices[t]]`."""

    states: MutableTensor
    state_indices: Tensor  # [T]
