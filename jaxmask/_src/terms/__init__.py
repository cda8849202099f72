"""The terms: all that the planner and the backends know of a mask."""
