"""Stream a reply from an exported folder, with nothing installed but onnxruntime-genai.

python genai_chat.py SmolLM2-135M-Instruct-2bit-onnx "What is the capital of France?" [--greedy]
"""

import json
import os
import sys
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # must come before the import

import onnxruntime_genai as genai

MAX_NEW_TOKENS = 512

folder, question, *flags = sys.argv[1:]
model = genai.Model(folder)
tokenizer = genai.Tokenizer(model)

# GenAI's tokenizer turns every spelling of a special token into that token, so such a question could forge turns.
added_tokens = json.loads(Path(folder, "tokenizer.json").read_bytes())["added_tokens"]
for token in added_tokens:
    if token["special"] and token["content"] in question:
        sys.exit(f"error: the question holds {token['content']}, which GenAI cannot read as text")
prompt = tokenizer.apply_chat_template(json.dumps([{"role": "user", "content": question}]), add_generation_prompt=True)

settings = genai.GeneratorParams(model)
if "--greedy" not in flags:  # a small model that always takes its likeliest token tends to loop
    settings.set_search_options(do_sample=True)
generator = genai.Generator(model, settings)
generator.append_tokens(tokenizer.encode(prompt))
stream = tokenizer.create_stream()
for _ in range(MAX_NEW_TOKENS):
    generator.generate_next_token()
    if generator.is_done():
        break
    print(stream.decode(generator.get_next_tokens()[0]), end="", flush=True)
print()
