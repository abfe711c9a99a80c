// Talking to the server. A call is a `path` and a `body`, as a program would send them; the page streams that same call.
// Every error that is thrown here has words that tell the user what to do.

import { explain, messageOf } from "./refusals.js";

const UNREACHABLE = "The server cannot be reached. Check that it is running, then send again.";
const LOST = "The connection to the server was lost before the answer ended. Check that it is running, then send again.";

/** The names of the models and adapters that generate text. Without the key that a server needs, there are none. */
export async function listModels(key) {
  const cards = (await get("v1/models", key))?.data ?? [];
  return cards.filter((card) => card.tasks.includes("generate")).map((card) => card.id);
}

/** Null for a model that has not been loaded yet. */
export function describeModel(model, key) {
  return get(model ? `info?${new URLSearchParams({ model })}` : "info", key);
}

/** A call without a prompt only loads its model. */
export async function loadModel(model, server) {
  await post("api/generate", { model }, server);
}

// Both routes report the model's own probabilities, whatever the sampling settings are.

export function chatCall(messages, sampling) {
  return { path: "v1/chat/completions", body: { messages, ...sampling } };
}

export function rawCall(prompt, sampling) {
  return { path: "v1/completions", body: { prompt, ...sampling, skip_special_tokens: false } };
}

export function asCurl({ path, body }, hasKey) {
  const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  // The key itself stays out of the clipboard, from where it would travel to chats and tickets.
  const key = hasKey ? ['-H "Authorization: Bearer ${API_KEY:?set it to your API key}"'] : [];
  const json = JSON.stringify(body);
  // Linux allows 128 kB in one argument, which a picture exceeds.
  const data = json.length < 30_000 ? `-d ${quoted(json)}` : `-d @- <<'END'\n${json}\nEND`;
  const url = quoted(new URL(path, location.href).href);
  return [`curl ${url}`, "-H 'Content-Type: application/json'", ...key, data].join(" \\\n  ");
}

/**
 * Yield the steps of an answer. Each has its `tokens`, the `pieces` of text that can be shown by now, and at the end
 * `cutOff`. A piece has `text` and the `token` that it came from, and may be `reasoning` or `special`.
 */
export async function* generate({ path, body }, server) {
  const isChat = Boolean(body.messages);
  const logprobs = isChat ? { logprobs: true, top_logprobs: server.alternatives } : { logprobs: server.alternatives };
  const unshown = [];
  let wasReasoning;
  for await (const { choices } of events(path, { ...body, ...logprobs, stream: true }, server)) {
    const [choice] = choices;
    const { tokens, text, reasoning } = isChat ? readChatChunk(choice) : readRawChunk(choice);
    if (!tokens.length && !text && !choice.finish_reason) continue;
    // A chunk holds the tokens of one step, of which all but the last were drafts.
    tokens.forEach((token, index) => (token.speculated = index < tokens.length - 1));
    unshown.push(...tokens.map((token) => ({ text: token.text, token })));
    const pieces = [];
    if (text) {
      pieces.push(...attribute(text, unshown, reasoning !== wasReasoning).map((piece) => ({ ...piece, reasoning })));
      wasReasoning = reasoning;
    }
    if (choice.finish_reason && !isChat) {
      // What ended the text: the model's last token, or the stop string.
      pieces.push(...unshown.map((piece) => ({ ...piece, special: true })));
    }
    yield { tokens, pieces, cutOff: choice.finish_reason === "length" };
    if (choice.finish_reason) return;
  }
  throw new Error(LOST);
}

function readChatChunk({ delta, logprobs }) {
  const tokens = (logprobs?.content ?? []).map((entry) => {
    const isChosen = (other) => String(other.bytes) === String(entry.bytes);
    const top = entry.top_logprobs.map((other) => [other.token, other.logprob, isChosen(other)]);
    return { text: entry.token, logprob: entry.logprob, top };
  });
  return { tokens, text: delta.reasoning_content || delta.content, reasoning: Boolean(delta.reasoning_content) };
}

function readRawChunk({ text, logprobs }) {
  const tokens = logprobs.tokens.map((chosen, index) => {
    const top = Object.entries(logprobs.top_logprobs[index]).map(([other, logprob]) => [other, logprob, other === chosen]);
    top.sort((one, other) => other[1] - one[1]); // JavaScript moves keys that are numbers to the front.
    return { text: chosen, logprob: logprobs.token_logprobs[index], top };
  });
  return { tokens, text };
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
    const beginsCharacter = whole === "" && at >= start;
    if (part || beginsCharacter) pieces.push({ text: part, token });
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

function authorization(key) {
  if (/[^ -~]/.test(key)) throw new Error("The API key has a character that no key can have. Paste it again.");
  return key ? { Authorization: `Bearer ${key}` } : {};
}

/** Return the reply's JSON, or null if the server refuses. */
async function get(path, key) {
  const response = await fetch(path, { headers: authorization(key) }).catch(() => {
    throw new Error("The server cannot be reached. Check that it is running, then reload this page.");
  });
  return response.ok ? response.json() : null;
}

async function post(path, body, server) {
  const { key, signal } = server;
  const headers = { "Content-Type": "application/json", ...authorization(key) };
  const response = await fetch(path, { method: "POST", headers, body: JSON.stringify(body), signal }).catch(() => {
    throw new Error(UNREACHABLE);
  });
  if (response.ok) return response;
  throw new Error(explain(response.status, await response.json().catch(() => ({})), body, server));
}
