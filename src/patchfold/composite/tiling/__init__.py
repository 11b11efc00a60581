"""Running a function over the overlapping tiles of an image of any size, and blending the results."""

from patchfold.composite.tiling.mapping import map_patches

__all__ = ["map_patches"]
