"""One folder for each family of operators. The frameworks register all that are listed here."""

from typing import Any

from patchfold.core.operator import CompiledOperator
from patchfold.operators.columns.chosen.definition import COL2IM_AT, IM2COL_AT
from patchfold.operators.columns.definition import COL2IM, IM2COL
from patchfold.operators.reductions.definition import REDUCE, SOURCE_SUMS, SOURCES
from patchfold.operators.weighted.definition import ADAPTIVE_CONV, CORRELATION, LOGIT_GRADIENT, TRANSPOSE

ALL: tuple[CompiledOperator[Any], ...] = (
    IM2COL,
    COL2IM,
    IM2COL_AT,
    COL2IM_AT,
    ADAPTIVE_CONV,
    CORRELATION,
    TRANSPOSE,
    LOGIT_GRADIENT,
    REDUCE,
    SOURCES,
    SOURCE_SUMS,
)
