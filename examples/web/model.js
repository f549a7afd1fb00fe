// Greedy generation from a folder written by `svdllm-export --target onnx`.
import { Tokenizer } from "@huggingface/tokenizers";
import * as ort from "onnxruntime-web";
import { promptEncoder } from "./prompt.js";

const MAX_NEW_TOKENS = 256;

const row = (values) => new ort.Tensor("int64", BigInt64Array.from(values, BigInt), [1, values.length]);
const argmax = (values) => values.reduce((best, value, index) => (value > values[best] ? index : best), 0);

export async function loadModel(folder) {
  const read = async (name) => {
    const response = await fetch(`${folder}/${name}`);
    if (!response.ok) throw new Error(`cannot fetch ${folder}/${name}`);
    return response.text();
  };
  const names = ["genai_config.json", "tokenizer.json", "tokenizer_config.json"];
  const [{ model }, vocabulary, tokens] = (await Promise.all(names.map(read))).map((text) => JSON.parse(text));
  const tokenizer = new Tokenizer(vocabulary, tokens);
  const encodePrompt = promptEncoder(vocabulary, await read("chat_template.jinja"), tokens);
  const session = await ort.InferenceSession.create(`${folder}/model.onnx`, {
    logSeverityLevel: 3,
    externalData: [{ path: "model.onnx.data", data: `${folder}/model.onnx.data` }],
  });
  const pastNames = session.inputNames.filter((name) => name.startsWith("past_key_values"));
  const emptyShape = [1, model.decoder.num_key_value_heads, 0, model.decoder.head_size];

  return {
    // Yields the whole reply so far after each token, since a token can end inside a character.
    async *reply(question) {
      const feeds = Object.fromEntries(pastNames.map((name) => [name, new ort.Tensor("float32", [], emptyShape)]));
      const written = [];
      let ids = encodePrompt(question);
      let cached = 0;
      if (ids.length > model.context_length) throw new Error("the question is longer than the model's context");
      while (written.length < MAX_NEW_TOKENS && cached + ids.length <= model.context_length) {
        feeds.input_ids = row(ids);
        feeds.position_ids = row(ids.map((_, index) => cached + index));
        cached += ids.length;
        feeds.attention_mask = row(Array(cached).fill(1));
        const outputs = await session.run(feeds);
        for (const name of pastNames) feeds[name] = outputs[name.replace("past_key_values", "present")];
        ids = [argmax(outputs.logits.data)];
        if (model.eos_token_id.includes(ids[0])) return;
        written.push(ids[0]);
        yield tokenizer.decode(written, { skip_special_tokens: true });
      }
    },
  };
}
