"""The simulator's libraries in this process, and calls into them."""

import ctypes
import functools
import os
from typing import Any

from gpusim.build import DEVICE_LIBRARY, DRIVER_LIBRARY
from gpusim.cards import CARDS, Card


def simulated_card() -> Card | None:
    """The card that this process runs on, if `scripts/simulate` started it."""
    name = os.environ.get("GPUSIM_CARD")
    if name and os.environ.get("GPUSIM_STUB") == "1":
        return CARDS[name]._replace(executes=False)
    return CARDS[name] if name else None


def default_seed() -> int:
    """The seed of the order that programs run in, or -1 for one after another."""
    return int(os.environ.get("GPUSIM_SEED", -1))


@functools.cache
def driver() -> ctypes.CDLL:
    if simulated_card() is None:
        raise RuntimeError("this needs the simulator: start the command with scripts/simulate")
    return ctypes.CDLL(os.path.join(os.environ["GPUSIM_BUILD"], DRIVER_LIBRARY))


@functools.cache
def device() -> ctypes.CDLL:
    return ctypes.CDLL(os.path.join(os.environ["GPUSIM_BUILD"], DEVICE_LIBRARY))


def call(name: str, *arguments: Any) -> None:
    """Call a function of driver/control_api.cpp, whose integers all have 64 bits."""
    converted = (ctypes.c_int64(each) if isinstance(each, int) else each for each in arguments)
    if code := getattr(driver(), f"gpusim_{name}")(*converted):
        message = ctypes.c_char_p()
        driver().cuGetErrorString(code, ctypes.byref(message))
        raise RuntimeError((message.value or b"").decode())


def load(card: Card) -> None:
    """Load both libraries. torch must not be imported yet, as it looks for its backends once."""
    limits = card[1:]
    call("install", (ctypes.c_int64 * len(limits))(*limits), int(os.environ["GPUSIM_GPUS"]))
    call("set_schedule", default_seed(), 0)
    device()
