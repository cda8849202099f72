"""From a mask to the tiles that a backend visits."""
