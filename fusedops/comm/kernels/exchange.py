"""Launches the one-shot or two-shot AllReduce over peer memory."""

from torch import Tensor

from fusedops.comm.call import AllReduceCall
from fusedops.comm.configs import exchange_config
from fusedops.comm.kernels.barrier import Call, Signals
from fusedops.comm.kernels.one_shot import one_shot_kernel
from fusedops.comm.kernels.rows import Operands, Spec
from fusedops.comm.kernels.two_shot import two_shot_kernel
from fusedops.comm.link import AllReduceLink
from fusedops.comm.reference import collective
from fusedops.runtime.arguments import as_matrix, constants, strided
from fusedops.runtime.launch import launch
from fusedops.runtime.sizes import ceil_div, clamp, next_power_of_2

_KINDS = {"one_shot": 1, "two_shot": 2, "multimem": 3}


def all_reduce_rms_norm(call: AllReduceCall) -> tuple[Tensor, Tensor]:
    x, link = call.x, call.link
    link.begin_call()
    assert link.regions is not None
    buffer = link.regions.inputs[link.ranks.rank]
    residual, weight = (
        tensor.clone() if _lies_in(tensor, buffer) else tensor
        for tensor in (call.residual, call.weight)
    )
    y, new_residual = x.new_empty(x.shape), residual.new_empty(residual.shape)
    operands = Operands(
        as_matrix(x), as_matrix(residual), strided(weight), y, new_residual, call.eps
    )
    _launch(operands, link, call.resolved_algorithm, call.is_sharded)
    return y, new_residual


def all_reduce(x: Tensor, name: str) -> Tensor:
    link = AllReduceLink.named(name)
    link.begin_call()
    tokens = x.numel() // link.hidden
    fits = x.shape[-1:] == (link.hidden,) and x.dtype == link.dtype and tokens <= link.max_tokens
    algorithm = link.resolve("auto", tokens) if fits else "collective"
    if algorithm == "collective":
        return collective(x, link)
    reduced = x.new_empty(x.shape)
    _launch(Operands(as_matrix(x), None, None, None, reduced, 0.0), link, algorithm, False)
    return reduced


def _launch(operands: Operands, link: AllReduceLink, algorithm: str, is_sharded: bool) -> None:
    regions, rank, x = link.regions, link.ranks.rank, operands.x[0]
    assert regions is not None
    config = exchange_config(link.hidden, algorithm)
    spec = constants(
        Spec, HIDDEN=link.hidden, BLOCK_ROWS=config.block_rows,
        BLOCK_HIDDEN=next_power_of_2(link.hidden),
    )
    signals = Signals(
        regions.flags, regions.flags[rank], link.rounds, link.failure, link.failure_on_host
    )
    results = regions.scratch[link.dtype if is_sharded else operands.reduced.dtype]
    is_wide = results[0].dtype != x.dtype
    signature = len(x) << 4 | _KINDS[algorithm] << 2 | is_sharded << 1 | is_wide
    call = Call(rank, len(x), signature, link.max_polls)

    def grid(rows: int) -> tuple[int]:
        # A call with no rows meets its peers too, or they would pair with its next one.
        return (clamp(ceil_div(rows, config.block_rows), 1, link.max_programs),)

    if algorithm == "one_shot":
        buffers = regions.scratch[link.dtype]
        launch(
            one_shot_kernel, grid(len(x)), operands, buffers, buffers[rank],
            len(buffers[rank]) // 2, signals, spec, *call, num_warps=config.num_warps,
        )
        return
    own_input = regions.inputs[rank]
    is_in_place = x.data_ptr() == own_input.data_ptr() and x.is_contiguous() and not x.is_meta
    if not is_in_place and _lies_in(x, own_input):
        operands = operands._replace(x=as_matrix(x.clone()))
    launch(
        two_shot_kernel, grid(ceil_div(len(x), link.ranks.size)), operands, regions.inputs,
        None if is_in_place else own_input, results, results[rank],
        regions.multicast if algorithm == "multimem" else None, signals, spec, is_sharded, *call,
        # Left to itself, ptxas spills to fit a second program on an SM, where none will come.
        num_warps=config.num_warps, maxnreg=128,
    )


def _lies_in(tensor: Tensor, buffer: Tensor) -> bool:
    """Whether `tensor` is inside the staging buffer, which would overwrite it before it is read."""
    return 0 <= tensor.data_ptr() - buffer.data_ptr() < buffer.nbytes
