"""What each kind of GPU can compute and move at most.

A table beats a measurement here: ranks and runs must agree on their plans, and a busy or throttled
device measures differently each time. A GPU that is not in it is rated from its own properties.
"""

from __future__ import annotations

import re
from typing import Any, NamedTuple


class Rates(NamedTuple):
    """Dense, with sums in float32."""

    half_tflops: float
    tf32_tflops: float
    single_tflops: float
    gigabytes_per_second: float


A100, H100 = Rates(312, 156, 19.5, 2000), Rates(990, 495, 67.5, 3333)

# From the makers' data sheets. The first whose words are in the device's name counts.
_BY_NAME = {
    "A100.*40GB": Rates(312, 156, 19.5, 1555),
    "A[18]00": A100,
    "H[18]00 PCIe": Rates(756, 378, 51, 2000),
    "H100 NVL": Rates(835, 417, 60, 3900),
    "H[18]00": H100,
    "G?H200": Rates(990, 495, 67.5, 4800),
    "H20": Rates(148, 74, 44, 4000),
    "G?B200": Rates(2250, 1125, 75, 8000),
    "L40S": Rates(362, 183, 91.6, 864),
    "L40": Rates(181, 90.5, 90.5, 864),
    "L4": Rates(121, 60, 30.3, 300),
    "A10G": Rates(70, 35, 35, 600),
    "A10": Rates(125, 62.5, 31.2, 600),
    "T4": Rates(65, 8.1, 8.1, 320),
    "V100S?": Rates(125, 15.7, 15.7, 900),
    "MI250X?": Rates(191, 47.9, 47.9, 1638),
    "MI300X": Rates(1307, 653, 163, 5300),
}
# By compute capability: a multiprocessor's flops in a cycle, in the order of `Rates`.
_PER_CYCLE = {
    (0, 0): (256, 256, 256),
    (7, 0): (1024, 128, 128),
    (8, 0): (2048, 1024, 128),
    (8, 6): (1024, 512, 256),
    (9, 0): (4096, 2048, 256),
    (10, 0): (8192, 4096, 256),
    (11, 0): (1024, 512, 256),
}
# By major compute capability: three quarters of what 16 lanes of its generation of PCIe carry.
_LINKS = {0: 12, 8: 24, 9: 48}
# GeForce cards sum 16-bit products in float32 at half the rate of their professional twins.
_GEFORCE_DIVISOR = 2


def rates_of(device: Any) -> Rates:
    """From `torch.cuda.get_device_properties`."""
    for words, rates in _BY_NAME.items():
        if re.search(rf"\b{words}\b", device.name):
            return rates
    names = "clock_rate", "memory_clock_rate", "memory_bus_width"
    kilohertz, memory_kilohertz, bus_bits = (getattr(device, name, 0) for name in names)
    if not (kilohertz and memory_kilohertz and bus_bits):
        return A100
    half, tf32, single = _PER_CYCLE[max(c for c in _PER_CYCLE if c <= (device.major, device.minor))]
    if "GeForce" in device.name:
        half, tf32 = (max(each // _GEFORCE_DIVISOR, single) for each in (half, tf32))
    cycles = device.multi_processor_count * kilohertz / 1e9
    transfers = 2 * memory_kilohertz / 1e6  # On both edges of the clock.
    return Rates(half * cycles, tf32 * cycles, single * cycles, transfers * bus_bits / 8)


def link_rate(device: Any) -> int:
    """The gigabytes a second that copies of pinned memory reach, in one direction."""
    return _LINKS[max(major for major in _LINKS if major <= device.major)]
