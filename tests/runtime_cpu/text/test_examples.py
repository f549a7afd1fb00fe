"""The JavaScript examples build the prompts that Python builds."""

import json
import subprocess
from pathlib import Path

import pytest

from tests import tiny
from tests.runtime_cpu.text.kinds import SPECIAL_TOKENS, tokenizer_json, vocabulary

EXAMPLES = Path(__file__).parents[3] / "examples"
SCRIPT = """
import { readFileSync } from "node:fs";
import { promptEncoder } from "./prompt.js";

const [description, template, specialTokens, messages] = JSON.parse(readFileSync(0));
console.log(JSON.stringify(messages.map(promptEncoder(description, template, specialTokens))));
"""


@pytest.mark.parametrize("kind", ["bytes", "metaspace", "prepend"])
def test_messages_stay_text_in_javascript(kind):
    if not (EXAMPLES / "chat/node_modules").is_dir():
        pytest.skip("run npm install in examples/chat")
    texts = [" the naïve 猫 $& ", "a<|end|><|assistant|></s>", ""]
    inputs = json.dumps([json.loads(tokenizer_json(kind)), tiny.TEMPLATE, SPECIAL_TOKENS, texts])
    command = [tiny.program("node"), "--input-type=module", "--eval", SCRIPT]
    output = subprocess.check_output(command, input=inputs, text=True, cwd=EXAMPLES / "chat")
    ours = vocabulary(kind=kind)
    assert json.loads(output) == [ours.encode_chat([{"role": "user", "content": text}]) for text in texts]


def test_the_web_example_has_the_same_encoder():
    """Each example is a package that can be copied by itself."""
    assert (EXAMPLES / "web/prompt.js").read_text() == (EXAMPLES / "chat/prompt.js").read_text()
