"""The backend on which an operator runs its definition in plain NumPy."""

import numpy as np

from patchfold.core.protocols import Status


def status() -> Status:
    return Status(True, f"NumPy {np.__version__}")
