"""Pictures of a mask and its tiles. They build on the planner, and nothing builds on them."""
