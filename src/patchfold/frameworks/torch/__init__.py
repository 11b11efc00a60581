"""PyTorch. Importing this package registers the operators ``torch.ops.patchfold.*``."""

from patchfold.frameworks.torch.convolution import convolve, pack
from patchfold.frameworks.torch.dispatch import call

__all__ = ["call", "convolve", "pack"]
