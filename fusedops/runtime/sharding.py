"""Sharding rules, which let ops take the DTensors of torch's tensor and sequence parallelism."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from fusedops.runtime import compat
from fusedops.runtime.schema import Signature

PARTIAL: Literal["partial"] = "partial"
# The dimension that is cut, PARTIAL for a sum still to be taken over the ranks, or None if whole.
Placement = int | Literal["partial"] | None


class Sharding(NamedTuple):
    """One way to run an op on each rank's part. The arguments that it leaves out are whole."""

    args: Mapping[str, Placement]
    results: Sequence[Placement]


# Takes the mesh's size and the op's arguments. Of a tensor it may read only `shape` and `ndim`.
ShardingRule = Callable[..., Iterable[Sharding]]


def register_sharding_rule(overload: Any, signature: Signature, rule: ShardingRule) -> None:
    """Tell DTensor about an op. It redistributes arguments that fit none of the rule's ways."""
    from torch.distributed.tensor import Partial, Replicate, Shard

    def convert(placement: Placement) -> Any:
        if placement is None:
            return Replicate()
        return Partial() if placement == PARTIAL else Shard(placement)

    def strategies(*flat: Any) -> list[tuple[list[Any], list[Any]]]:
        all_whole = Sharding({}, [None] * signature.num_results)
        return [
            (
                [convert(placement) for placement in sharding.results],
                [
                    convert(sharding.args.get(name)) if hasattr(arg, "mesh") else None
                    for name, arg in zip(signature.types, flat, strict=True)
                ],
            )
            for sharding in (all_whole, *rule(flat[0].mesh.size(), *signature.unflatten(flat)))
        ]

    compat.register_sharding(overload, strategies)


def always_whole(mesh_size: int, *args: Any) -> Iterable[Sharding]:
    """The rule of an op that every rank must run on whole tensors."""
    return ()
