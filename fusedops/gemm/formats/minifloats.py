"""The 4-bit and 8-bit floats, as uint8 codes. It works on devices that have no such dtype."""

from typing import NamedTuple

import torch
from torch import Tensor


class Minifloat(NamedTuple):
    """A float with a sign bit, subnormals and no infinity."""

    bits: int
    mantissa_bits: int
    min_exponent: int  # of a normal number
    largest: float

    def encode(self, values: Tensor) -> Tensor:
        """Round to codes: to nearest, ties to even, and saturating. NaN gives 0."""
        magnitudes = values.float().abs().nan_to_num(0.0).clamp(max=self.largest)
        exponents = self._exponents(magnitudes)
        steps = (magnitudes * _power_of_two(self.mantissa_bits - exponents)).round().int()
        codes = ((exponents - self.min_exponent) << self.mantissa_bits) + steps
        return (codes | ((values < 0).int() << (self.bits - 1))).to(torch.uint8)

    def decode(self, codes: Tensor) -> Tensor:
        """The codes' fp32 values."""
        every = torch.arange(2 ** (self.bits - 1), dtype=torch.int32, device=codes.device)
        binades = ((every >> self.mantissa_bits) - 1).clamp(min=0)
        steps = every - (binades << self.mantissa_bits)
        magnitudes = steps * _power_of_two(binades + self.min_exponent - self.mantissa_bits)
        table = torch.cat([magnitudes, -magnitudes])
        return table.index_select(0, codes.flatten().int()).view(codes.shape)

    def nearest(self, values: Tensor) -> Tensor:
        """``decode(encode(values))``, for finite values."""
        values = values.clamp(-self.largest, self.largest)
        step = _power_of_two(self._exponents(values.abs()) - self.mantissa_bits)
        return (values / step).round() * step

    def _exponents(self, magnitudes: Tensor) -> Tensor:
        return ((magnitudes.view(torch.int32) >> 23) - 127).clamp(min=self.min_exponent)


E2M1 = Minifloat(bits=4, mantissa_bits=1, min_exponent=0, largest=6.0)
E4M3 = Minifloat(bits=8, mantissa_bits=3, min_exponent=-6, largest=448.0)


def decode_e8m0(codes: Tensor) -> Tensor:
    """2 ** (code - 127) in fp32, where code 0 is a subnormal."""
    return (codes.int() << 23).clamp(min=1 << 22).view(torch.float32)


def encode_e8m0(powers_of_two: Tensor) -> Tensor:
    return (powers_of_two.view(torch.int32) >> 23).to(torch.uint8)


def _power_of_two(exponents: Tensor) -> Tensor:
    return ((exponents + 127) << 23).view(torch.float32)
