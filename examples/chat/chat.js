// node chat.js libsvdllm.so MODEL.gguf "message" [TOKENS [TEMPERATURE]]: from chat text to reply text.
// The GGUF file holds everything.
import { inflateSync } from "node:zlib";
import koffi from "koffi";
import { promptEncoder } from "./prompt.js";

const [library, path, message, limit = 256, temperature = 0.7] = process.argv.slice(2);
const native = koffi.load(library);
koffi.struct("sampling", { temperature: "float", top_k: "int32_t", top_p: "float", repeat_penalty: "float" });

const statusText = native.func("const char *svdllm_status_text(int)");
const isStop = native.func("int svdllm_is_stop(void *, int32_t)");
const checked = (declaration) => {
  const call = native.func(`int svdllm_${declaration}`);
  return (...values) => {
    const status = call(...values);
    if (status) throw new Error(statusText(status));
  };
};
// For the functions whose last parameters are a result, or the address and size of some bytes.
const result = (call) => (...values) => {
  const out = [null];
  call(...values, out);
  return out[0];
};
const bytes = (call) => (...values) => {
  const [data, size] = [[null], [0]];
  call(...values, data, size);
  return Buffer.from(size[0] ? koffi.decode(data[0], "uint8_t", size[0]) : []);
};

const open = result(checked("open(const char *, _Out_ void **)"));
const newContext = result(checked("context_new(void *, int32_t, int32_t, _Out_ void **)"));
const feed = checked("feed(void *, const int32_t *, int32_t)");
const sample = result(checked("sample(void *, const sampling *, _Out_ int32_t *)"));
const entry = bytes(checked("entry(void *, const char *, _Out_ void **, _Out_ size_t *)"));
const tokenText = bytes(checked("token_text(void *, int32_t, _Out_ void **, _Out_ size_t *)"));

const model = open(path);
const encodePrompt = promptEncoder(
  JSON.parse(inflateSync(entry(model, "tokenizer.json.zlib"))),
  entry(model, "tokenizer.chat_template").toString(),
  JSON.parse(entry(model, "tokenizer.special_tokens")),
);

const context = newContext(model, 0, 0);
const sampling = { temperature: Number(temperature), top_k: 40, top_p: 0.95, repeat_penalty: 1 }; // as `svdllm run`
const decoder = new TextDecoder("utf-8", { ignoreBOM: true }); // a character can span tokens
let ids = encodePrompt(message);
for (let count = 0; count < limit; count++) {
  feed(context, ids, ids.length);
  ids = [sample(context, sampling)];
  if (isStop(model, ids[0])) break;
  process.stdout.write(decoder.decode(tokenText(model, ids[0]), { stream: true }));
}
process.stdout.write(`${decoder.decode()}\n`);
native.func("void svdllm_context_free(void *)")(context);
native.func("void svdllm_close(void *)")(model);
