"""The log-probabilities of a language model's tokens."""

from torch import Tensor

from .._engine import Call, check, public
from .cross_entropy import Batch, CrossEntropy, run_class_loss


class TokenLogProbs(CrossEntropy):
    """The cross-entropy, with a negative weight on each row."""

    returns_float32 = True

    def row_weights(self, call: Call, x: Batch) -> tuple[Tensor, Tensor]:
        weights, counts = super().row_weights(call, x)
        return -weights, counts


@public
def token_log_probs(
    input: Tensor, target: Tensor, *, mask: Tensor | None = None, ignore_index: int = -100
) -> Tensor:
    """``log_softmax(input, -1)`` at each ``target``, as in GRPO, PPO and DPO.

    ``log_softmax`` and ``gather`` keep a tensor of the vocabulary's size for backward, fail on the
    padding label, and round the log-probability of a sure token to 0. This keeps a few numbers per
    token, and reads a slice such as ``logits[:, :-1]`` where it lies.

    >>> logits, tokens = torch.tensor([[20.0, 0.0]]), torch.tensor([0])
    >>> logits.log_softmax(-1).gather(-1, tokens[:, None])[:, 0]
    tensor([0.])
    >>> so.token_log_probs(logits, tokens)
    tensor([-2.0612e-09])

    Args:
        input: Logits, with the vocabulary in the last dimension. Half types give float32, since
            the difference of two log-probabilities needs its digits.
        target: Token indices, of the input's shape without its last dimension.
        mask: Which tokens count, or their weights, as in :func:`masked_mean`.
        ignore_index: An index whose tokens don't count.

    Edges:
        An ignored or masked-out token, even with NaN logits, gives 0 and gets gradient 0. A token
        on a ``-inf`` logit gives ``-inf``, with gradient ``one_hot - softmax``.
    """
    name = "token_log_probs"
    check.tensor(name, "input", input)
    check.tensor(name, "target", target)
    if not input.ndim or target.shape != input.shape[:-1]:
        raise ValueError(
            f"{name}: target must have the input's shape without its last dimension, the "
            f"vocabulary, got input {tuple(input.shape)} and target {tuple(target.shape)}. "
            "For the next token, pass logits[:, :-1] and tokens[:, 1:]."
        )
    ignore_index = check.integer(name, "ignore_index", ignore_index)
    op = TokenLogProbs(reduction="none", ignore_index=ignore_index)
    # The older ONNX exporter writes an invalid model for a negative axis here.
    logits = input.movedim(input.ndim - 1, 1) if input.ndim > 2 else input
    return run_class_loss(op, logits, target, weight=None, mask=mask, group=None)
