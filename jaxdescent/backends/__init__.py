"""Ways to execute a tile of lanes."""
