"""Runs a backend's passes on the shards of a mesh."""
