"""What the public functions call on tensors. Importing it registers ``torch.ops.patchfold.*``."""

from patchfold.frameworks.torch.attention import biased
from patchfold.frameworks.torch.convolution import convolve, pack
from patchfold.frameworks.torch.dispatch import call
from patchfold.frameworks.torch.padding import is_variable, padded

__all__ = ["biased", "call", "convolve", "is_variable", "pack", "padded"]
