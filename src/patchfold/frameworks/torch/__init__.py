"""PyTorch. `entries` takes any call. `guarded` takes the plainest, which need no registered operator."""

import torch

from patchfold.frameworks import versions

versions.check(torch)
