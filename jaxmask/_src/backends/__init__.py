"""The implementations of attention. All take one batch dim, and know masks only as terms."""
