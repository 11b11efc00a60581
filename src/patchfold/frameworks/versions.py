"""The oldest releases of the frameworks that work. They are optional, so no installer checks them."""

import re
from typing import Any

from patchfold.core.errors import BackendError

OLDEST = {
    "torch": "2.6",  # 2.4 cannot register a rule for vmap, and 2.5 fails in second derivatives.
    "jax": "0.6.2",  # Before it, a primitive cannot say how its result is sharded as ours do.
}


def check(library: Any) -> None:
    name, oldest = library.__name__, OLDEST[library.__name__]
    if _numbers(library.__version__) < _numbers(oldest):
        raise BackendError(
            f"patchfold needs {name} {oldest} or later, but {library.__version__} is installed; run "
            f"pip install '{name}>={oldest}', or pass NumPy arrays"
        )


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]
