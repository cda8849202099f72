"""Arrays, pytrees, limits, and facts about devices and meshes."""
