"""Planning `Tiled`: which tiles, and how a block shares one among its threads."""
