"""The figures from GPUs' data sheets, from which costs are estimated."""

from dataclasses import dataclass


@dataclass(frozen=True)
class GpuDatasheet:
    """A GPU's dense peak rates and its memory. They are for the SXM part where there is one."""

    bf16_tflops: float
    int8_tops: float
    memory_gb: float
    memory_gb_s: float
    peer_gb_s: float  # each way to another GPU of the node, over NVLink or PCIe
    has_fp8: bool = True  # at int8's rate; without it, fp8 is simulated in 16 bits


SHEETS = {
    "H100": GpuDatasheet(989, 1979, 80, 3350, 450),
    "H200": GpuDatasheet(989, 1979, 141, 4800, 450),
    "A100": GpuDatasheet(312, 624, 80, 2039, 300, has_fp8=False),
    "L40S": GpuDatasheet(362, 733, 48, 864, 32),
}
LINK_GBIT_S = 200
