"""Asks the CUDA driver whether atomics on a peer's memory are atomic, which over PCIe they aren't.

The barriers signal with such atomics. A start-up trial would seldom meet the race, and torch has
no call that asks.
"""

import ctypes

import torch

from fusedops.comm.ranks import Ranks

_NATIVE_ATOMIC_SUPPORTED = 3  # of CUdevice_P2PAttribute


def why_no_peer_atomics(ranks: Ranks, device: torch.device) -> str | None:
    """What keeps this rank from using atomics on every peer's GPU, or None. All ranks call it."""
    visible = [
        str(torch.cuda.get_device_properties(index).uuid)
        for index in range(torch.cuda.device_count())
    ]
    peers = ranks.exchange(visible[device.index])
    if torch.version.hip is not None:
        return "only NVIDIA's driver is asked whether atomics on a peer's memory are native"
    for rank, peer in enumerate(peers):
        if peer not in visible:
            return f"rank {rank}'s GPU is hidden, so the driver can't vouch for atomics on it"
        if not _has_native_atomics(device.index, visible.index(peer)):
            return f"the link to rank {rank}'s GPU has no native atomics, as over PCIe"
    return None


def _has_native_atomics(source: int, target: int) -> bool:
    if source == target:
        return True
    driver = ctypes.CDLL("libcuda.so.1")
    start, end, is_native = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    error = (
        driver.cuDeviceGet(ctypes.byref(start), source)
        or driver.cuDeviceGet(ctypes.byref(end), target)
        or driver.cuDeviceGetP2PAttribute(
            ctypes.byref(is_native), _NATIVE_ATOMIC_SUPPORTED, start, end
        )
    )
    return not error and is_native.value == 1
