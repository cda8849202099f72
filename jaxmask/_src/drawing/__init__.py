"""Pictures of a mask and its tiles. They build on the planner; `explain` shares their colours."""
