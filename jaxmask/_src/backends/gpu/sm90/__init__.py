"""Kernels for Hopper, on TMA and wgmma."""
