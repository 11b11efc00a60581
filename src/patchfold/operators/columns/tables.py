"""What col2im asks of the shapes and types of its weights and bias."""

from patchfold.core.dtypes import DType
from patchfold.core.errors import DTypeError, GeometryError


def check_weights(shape: tuple[int, ...], dtype: DType, kernel: tuple[int, ...]) -> None:
    if dtype.kind == "c":
        raise DTypeError(f"weights has type {dtype} but must be real; multiply cols by it instead")
    if shape != kernel:
        raise GeometryError(
            f"weights has shape {shape} but needs the kernel's shape, {kernel}; pass one value per tap, or "
            "'hann' or 'gaussian'"
        )


def check_bias_shape(shape: tuple[int, ...], channels: int) -> None:
    if shape not in ((channels,), ()):
        raise GeometryError(
            f"bias has shape {shape} but the image has {channels} channel(s); pass one value per channel, "
            f"shape {(channels,)}"
        )


def check_bias_type(bias: DType, result: DType) -> None:
    if bias.kind == "c" and result.kind != "c":
        raise DTypeError(
            f"bias has type {bias} but the result is {result}; pass a real bias or a complex dtype"
        )
