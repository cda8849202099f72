"""Checks that a model can continue some prompts."""

from collections.abc import Sequence

from examples.llama import Llama


class PromptError(ValueError):
    """Prompts that the model cannot continue."""


def check(model: Llama, prompts: Sequence[Sequence[int]], max_tokens: int) -> None:
    vocab, context = model.config.vocab_size, model.config.max_position_embeddings
    if max_tokens < 1:
        raise PromptError(f"max_tokens must be positive, got {max_tokens}.")
    if len(prompts) == 0:
        raise PromptError("there are no prompts.")
    for number, prompt in enumerate(prompts, 1):
        if len(prompt) == 0:
            raise PromptError(f"prompt {number} is empty.")
        if not all(0 <= token < vocab for token in prompt):
            raise PromptError(f"prompt {number} has an id outside the model's {vocab} tokens.")
        if len(prompt) + max_tokens > context:
            raise PromptError(
                f"prompt {number} and its answer must fit in {context} tokens, "
                f"got {len(prompt)} and {max_tokens}."
            )
