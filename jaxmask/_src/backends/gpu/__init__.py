"""Mosaic GPU kernels: one folder for each family of cards, over shared parts."""
