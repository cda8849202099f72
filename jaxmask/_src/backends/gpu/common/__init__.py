"""The parts that kernels for any card share. None of them needs TMA or wgmma."""
