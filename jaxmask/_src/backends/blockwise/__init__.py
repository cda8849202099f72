"""Attention in jnp, tile by tile with an online softmax. Any platform, linear memory."""
