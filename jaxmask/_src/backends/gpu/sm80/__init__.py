"""The portable kernels, on cp.async and mma.sync, for every NVIDIA GPU from Ampere on."""
