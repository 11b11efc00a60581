"""Planning `Tiled`: the shape of the shared-memory tile, and the thread mapping within it."""
