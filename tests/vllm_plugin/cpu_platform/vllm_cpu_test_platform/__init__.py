"""Lets the Python of vLLM's CUDA wheel run on a CPU, through vLLM's interface for platforms."""


def platform_name():
    return f"{__name__}.cpu.CpuTestPlatform"
