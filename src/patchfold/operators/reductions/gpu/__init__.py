"""Window reductions on a GPU. A block owns a tile, and neighbouring threads lie along its last axis."""
