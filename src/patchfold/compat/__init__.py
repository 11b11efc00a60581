"""Other libraries' patch functions and filters, with their own signatures and element orders."""

from patchfold.compat.matlab import matlab_col2im, matlab_im2col
from patchfold.compat.onnx import onnx_col2im
from patchfold.compat.scipy import (
    maximum_filter,
    median_filter,
    minimum_filter,
    percentile_filter,
    rank_filter,
    uniform_filter,
)
from patchfold.compat.sklearn import extract_patches_2d, reconstruct_from_patches_2d
from patchfold.compat.tensorflow import extract_patches

__all__ = [
    "extract_patches",
    "extract_patches_2d",
    "matlab_col2im",
    "matlab_im2col",
    "maximum_filter",
    "median_filter",
    "minimum_filter",
    "onnx_col2im",
    "percentile_filter",
    "rank_filter",
    "reconstruct_from_patches_2d",
    "uniform_filter",
]
