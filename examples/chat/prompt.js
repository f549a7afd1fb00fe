// From a user's message to the ids of a prompt. A message that spells a control token, such as <|im_end|>, stays text.
import { Template } from "@huggingface/jinja";
import { Tokenizer } from "@huggingface/tokenizers";

// `description` is a parsed tokenizer.json, and `specialTokens` holds bos_token and the like.
export function promptEncoder(description, templateSource, specialTokens) {
  const template = new Template(templateSource);
  const render = (content) =>
    template.render({ ...specialTokens, messages: [{ role: "user", content }], add_generation_prompt: true });

  // The tokenizer knows the control tokens only by secret spellings, which go where the template wrote the real ones.
  const secret = crypto.getRandomValues(new Uint32Array(4)).join("");
  const isControl = ({ special, content }) =>
    special || (/[^\p{L}\p{N}\s]/u.test(content) && (templateSource + render("a")).includes(content));
  const controls = description.added_tokens.filter(isControl).sort((a, b) => b.content.length - a.content.length);
  const spellings = new Map(controls.map(({ content, id }) => [content, `<${secret}${id}>`]));
  const respell = (content) => spellings.get(content) ?? content;
  const pattern = new RegExp(controls.map(({ content }) => RegExp.escape(content)).join("|"), "g");
  const addedTokens = description.added_tokens.map((token) => ({ ...token, content: respell(token.content) }));
  const tokenizer = new Tokenizer({ ...description, added_tokens: addedTokens }, {});

  return (message) => {
    // The template sees a stand-in, with the message's outer spaces since it may trim them.
    const text = message.trim();
    const standIn = `${secret}-message`;
    const frame = render(text ? message.replace(text, standIn) : message);
    const prompt = frame.replace(pattern, respell).replaceAll(standIn, () => text);
    return tokenizer.encode(prompt, { add_special_tokens: false }).ids; // the template writes its own
  };
}
