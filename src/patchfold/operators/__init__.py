"""One folder for each family of operators. The frameworks register all that are listed here."""

from typing import Any

from patchfold.core.operator import CompiledOperator
from patchfold.operators.columns.definition import COL2IM, IM2COL

ALL: tuple[CompiledOperator[Any], ...] = (IM2COL, COL2IM)
