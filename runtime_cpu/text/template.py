"""A model's chat template: messages in, a prompt out."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from runtime_cpu.errors import InputError, require
from runtime_cpu.text.messages import Message, read_messages
from runtime_cpu.text.provenance import trusted
from runtime_cpu.text.sandbox import compile_template, render_template

_ROLES = ("system", "user", "assistant", "tool", "developer", "model", "function", "ipython", "observation")


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        self._source = source
        self._special_tokens = {name: trusted(token) for name, token in special_tokens.items()}
        with _failing_as_input_error():
            self._compiled = compile_template(source)

    def render(self, messages: Sequence[Message], reply: bool, variables: Mapping[str, Any] | None) -> str:
        """The prompt, with the origin of each character: see `runtime_cpu.text.provenance`."""
        variables = {} if variables is None else variables
        has_names = isinstance(variables, Mapping) and all(isinstance(name, str) for name in variables)
        require(has_names, "the template's variables must be a mapping from names to values")
        require("messages" not in variables, "the template's variables cannot replace the messages")
        chat = read_messages(messages)
        for message in chat:
            message["role"] = trusted(message["role"])  # templates build marks such as <|user|> from it
        defaults = {"tools": None, "documents": None, "add_generation_prompt": reply, **self._special_tokens}
        with _failing_as_input_error():
            return render_template(self._compiled, {**defaults, **variables, "messages": chat})

    def uses_as_mark(self, token: str) -> bool:
        """Whether an added token that is not flagged special gives this template's chats their structure."""
        if token.isspace() or token.strip().isalnum():  # indents and words are ordinary text wherever they stand
            return False
        if token in self._source or token in self._special_tokens.values():
            return True
        for role in _ROLES:
            start = token.lower().find(role)
            if start >= 0 and token[:start] in self._source and token[start + len(role) :] in self._source:
                return True
        return False


@contextmanager
def _failing_as_input_error() -> Iterator[None]:
    try:
        yield
    except RecursionError:
        raise InputError("the chat template failed: it, or a value given to it, nests too deeply") from None
    except Exception as error:  # a template is a program, and can fail in any way
        raise InputError(f"the chat template failed: {error}") from error
