"""Name the pointers of an im2col or col2im kernel: image, columns, weights and bias."""

from patchfold.codegen.cpu.builder import VectorBuilder
from patchfold.codegen.cpu.frame import Frame


class ColumnsFrame(Frame):
    def __init__(self, b: VectorBuilder) -> None:
        super().__init__(b)
        self.image, self.cols, self.weights, self.bias = self.arrays
