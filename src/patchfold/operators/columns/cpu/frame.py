"""The arrays that every CPU kernel of this family is called with."""

from patchfold.codegen.cpu.builder import VectorBuilder
from patchfold.codegen.cpu.frame import Frame


class ColumnsFrame(Frame):
    def __init__(self, b: VectorBuilder) -> None:
        super().__init__(b)
        self.image, self.cols, self.weights, self.bias = self.arrays
