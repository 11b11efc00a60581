"""The bias of `local_attention`, on tensors."""

from typing import Any

from torch.compiler import is_dynamo_compiling

from patchfold.composite.attention import check_bias
from patchfold.frameworks.torch.dispatch import TORCH, as_tensor, in_graph


def biased(logits: Any, bias: Any) -> Any:
    if is_dynamo_compiling():
        return in_graph(__name__, "biased", logits, bias)
    bias = as_tensor(bias, "bias")
    check_bias(tuple(logits.shape), *TORCH.types([bias]))
    return logits + bias.to(logits)
