"""col2im's arithmetic on the CPU, whose NaNs allow a shortcut in the epilogue."""

from patchfold.codegen.values import F32, U32, Value
from patchfold.operators.columns.folding import Folder


class CpuFolder(Folder):
    def finish(
        self,
        total: Value,
        divisor: Value | None,
        bias: Value | None,
        old: Value | None,
        high: Value | None = None,
    ) -> Value:
        """A plain sum of bfloat16 is rounded with no test for NaN.

        A CPU's NaN is one of the terms or the default. Their low halves are 0, so they round down.
        """
        types = self.types
        plain = all(x is None for x in (divisor, bias, old, types.weights)) and not self.arithmetic.saturate
        if not (plain and total.kind == F32 and types.cols.name == types.image.name == "bfloat16"):
            return super().finish(total, divisor, bias, old, high)
        bits = total.bits_as(U32)
        return (bits + (((bits >> 16) & 1) + 0x7FFF)) >> 16
