"""The figures from GPUs' data sheets, from which costs are estimated."""

from dataclasses import dataclass


@dataclass(frozen=True)
class GpuDatasheet:
    """A GPU's dense peak rates and its memory. They are for the SXM part where there is one."""

    bf16_tflops: float
    int8_tops: float
    memory_gb: float
    memory_gb_s: float
    has_fp8: bool = True  # at int8's rate; without it, fp8 is simulated in 16 bits


SHEETS = {
    "H100": GpuDatasheet(989, 1979, 80, 3350),
    "H200": GpuDatasheet(989, 1979, 141, 4800),
    "A100": GpuDatasheet(312, 624, 80, 2039, has_fp8=False),
    "L40S": GpuDatasheet(362, 733, 48, 864),
}
LINK_GBIT_S = 200
