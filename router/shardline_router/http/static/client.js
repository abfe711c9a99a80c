// Talking to the server. A call is a `path` and a `body`, as a program would send them; the page streams that same call.
// Every error that is thrown here has words that tell the user what to do.

const UNREACHABLE = "The server cannot be reached. Check that it is running, then send again.";
const LOST = "The connection to the server was lost before the answer ended. Check that it is running, then send again.";

export async function describeServer() {
  try {
    return await (await fetch("info")).json();
  } catch {
    throw new Error("The server cannot be reached. Check that it is running, then reload this page.");
  }
}

export function chatCall(messages, { maxTokens, ...sampling }) {
  return { path: "v1/chat/completions", body: { messages, ...sampling, max_tokens: maxTokens } };
}

export function rawCall(inputs, { maxTokens, ...sampling }) {
  return { path: "generate", body: { inputs, parameters: { ...sampling, do_sample: true, max_new_tokens: maxTokens } } };
}

export function asCurl({ path, body }, hasKey) {
  const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  // The key itself stays out of the clipboard, from where it would travel to chats and tickets.
  const key = hasKey ? ['-H "Authorization: Bearer $API_KEY"'] : [];
  const json = JSON.stringify(body);
  // Linux allows 128 kB in one argument, which a picture exceeds.
  const data = json.length < 30_000 ? `-d ${quoted(json)}` : `-d @- <<'END'\n${json}\nEND`;
  const url = quoted(new URL(path, location.href).href);
  return [`curl ${url}`, "-H 'Content-Type: application/json'", ...key, data].join(" \\\n  ");
}

/**
 * Yield the steps of an answer. Each has its `tokens`, the `pieces` of text that can be shown by now, and at the end
 * `cutOff`. A piece has `text`, `reasoning`, and the `token` that it came from.
 */
export function generate(call, server) {
  return call.body.messages ? chatSteps(call, server) : rawSteps(call, server);
}

async function* rawSteps({ body }, server) {
  const parameters = { ...body.parameters, top_n_tokens: server.alternatives };
  for await (const event of events("generate_stream", { ...body, parameters }, server)) {
    const { id, text, logprob, special, skipped } = event.token;
    const top = (event.top_tokens ?? []).map((other) => [other.text, other.logprob, other.id === id]);
    const token = { text, logprob, special, speculated: skipped, top };
    yield { tokens: [token], pieces: [{ text, token }], cutOff: event.finish_reason === "length" };
    if (event.finished) return;
  }
  throw new Error(LOST);
}

async function* chatSteps({ path, body }, server) {
  const streamed = { ...body, stream: true, logprobs: true, top_logprobs: server.alternatives };
  const unshown = [];
  let wasReasoning;
  for await (const { choices } of events(path, streamed, server)) {
    const [{ delta, logprobs, finish_reason: reason }] = choices;
    const tokens = (logprobs?.content ?? []).map((entry, index, step) => {
      const isChosen = (other) => String(other.bytes) === String(entry.bytes);
      const top = entry.top_logprobs.map((other) => [other.token, other.logprob, isChosen(other)]);
      // A chunk holds the tokens of one step, of which all but the last were drafts.
      return { text: entry.token, logprob: entry.logprob, speculated: index < step.length - 1, top };
    });
    unshown.push(...tokens.map((token) => ({ text: token.text, token })));
    const reasoning = Boolean(delta.reasoning_content);
    const text = delta.reasoning_content || delta.content;
    const pieces = text ? attribute(text, unshown, reasoning !== wasReasoning) : [];
    if (text) wasReasoning = reasoning;
    yield { tokens, pieces: pieces.map((piece) => ({ ...piece, reasoning })), cutOff: reason === "length" };
    if (reason) return;
  }
  throw new Error(LOST);
}

/** Cut `text` where its tokens meet, and take those from `unshown`, which also has markers that are never shown. */
function attribute(text, unshown, followsMarker) {
  const all = unshown.map((piece) => piece.text).join("");
  const start = followsMarker ? all.lastIndexOf(text) : all.indexOf(text);
  if (start < 0) return [{ text }];
  const pieces = [];
  for (let at = 0, end = start + text.length; at < end; ) {
    const { text: whole, token } = unshown.shift();
    const part = whole.slice(Math.max(start - at, 0), end - at);
    if (part) pieces.push({ text: part, token });
    if (at + whole.length > end) unshown.unshift({ text: whole.slice(end - at), token });
    at += whole.length;
  }
  return pieces;
}

async function* events(path, body, server) {
  const reader = (await post(path, body, server)).body.pipeThrough(new TextDecoderStream()).getReader();
  for (let pending = ""; ; ) {
    const { done, value } = await reader.read().catch(() => ({ done: true }));
    if (done || server.signal.aborted) return;
    const lines = (pending + value).split("\n");
    pending = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: {"))) {
      const event = JSON.parse(line.slice("data:".length));
      if (event.error) throw new Error(`The server could not finish the answer. ${messageOf(event)}`);
      yield event;
    }
  }
}

async function post(path, body, server) {
  const { key, signal } = server;
  if (/[^ -~]/.test(key)) throw new Error("The API key has a character that no key can have. Paste it again.");
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { method: "POST", headers, body: JSON.stringify(body), signal }).catch(() => {
    throw new Error(UNREACHABLE);
  });
  if (response.ok) return response;
  throw new Error(explain(response.status, await response.json().catch(() => ({})), Boolean(body.messages), server));
}

const messageOf = (failure) => (failure.error?.message ?? failure.message ?? "").replace("Input validation error: ", "");

function explain(status, failure, isChat, { key, info }) {
  const message = messageOf(failure);
  const shorten = isChat ? "Shorten the message, or clear the chat" : "Shorten it";
  if (status === 401 && key) return "The key was refused. Check the API key in the settings.";
  if (status === 401) return "This server needs its API key. Enter it in the settings.";
  if (status === 413) return `That is more than the server takes in one request. ${shorten}.`;
  if (status === 429) return "The server is busy. Send again in a moment.";
  if (status >= 502) return "The server is starting or stopping. Send again in a moment.";
  if (/^`inputs` must have less|`prompt` must have less/.test(message)) {
    return `The prompt is too long: this server takes ${info.max_input_tokens} tokens. ${shorten}.`;
  }
  if (/^`inputs` tokens \+|`prompt` tokens \+/.test(message)) {
    const room = `this server has room for ${info.max_total_tokens} tokens, with the answer`;
    return `The prompt is too long: ${room}. ${shorten}, or lower Max tokens.`;
  }
  if (/has no chat template/.test(message)) return "This model has no chat template. Use Raw prompt.";
  return message ? `The server refused this: ${message}` : `The server answered ${status}.`;
}
