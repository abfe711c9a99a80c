// Whatever comes from the server or the user enters the page through `textContent`, never as markup.

const $ = (id) => document.getElementById(id);
const settings = $("settings").elements;
const mode = () => document.querySelector("[name=mode]:checked").value;

const details = new WeakMap(); // a token's element -> its event
let alternativeCount = 0;
let history = []; // the chat so far, without the system message
let lastSent = null; // what "Copy as curl" copies while the prompt is empty
let running = null; // the AbortController of the answer being streamed

function element(tag, className, text = "") {
  return Object.assign(document.createElement(tag), { className, textContent: text });
}

// Requests

function sampling() {
  const number = (name) => (settings[name].value === "" ? undefined : Number(settings[name].value));
  const stop = settings.stop.value.replaceAll("\\n", "\n");
  return {
    temperature: number("temperature"),
    top_p: number("top_p"),
    top_k: number("top_k"),
    repetition_penalty: number("repetition_penalty"),
    seed: number("seed"),
    stop: stop ? [stop] : undefined,
  };
}

const maxTokens = () => Number(settings.max_tokens.value) || undefined;
const nativeParameters = () => ({ ...sampling(), do_sample: true, max_new_tokens: maxTokens() });

/** The call that a program would make for this prompt. */
function publicCall(prompt) {
  if (mode() === "raw") return { path: "generate", body: { inputs: prompt, parameters: nativeParameters() } };
  const system = settings.system.value ? [{ role: "system", content: settings.system.value }] : [];
  const messages = [...system, ...history, { role: "user", content: prompt }];
  return { path: "v1/chat/completions", body: { messages, ...sampling(), max_tokens: maxTokens() } };
}

async function post(path, body, signal) {
  const headers = { "Content-Type": "application/json" };
  if (settings.key.value) headers.Authorization = `Bearer ${settings.key.value}`;
  const response = await fetch(path, { method: "POST", headers, body: JSON.stringify(body), signal });
  if (response.ok) return response;
  if (response.status === 401) throw new Error("This server needs its API key. Enter it in the settings.");
  const failure = await response.json().catch(() => ({}));
  throw new Error(failure.message ?? `The server answered ${response.status}.`);
}

/** Yield the tokens of an answer. A chat goes through the native stream too, which alone marks speculated tokens. */
async function* generate({ body }, signal) {
  const parameters = { ...nativeParameters(), top_n_tokens: alternativeCount, details: true };
  let inputs = body.inputs;
  if (body.messages) {
    inputs = (await (await post("chat_tokenize", { messages: body.messages }, signal)).json()).templated_text;
    parameters.add_special_tokens = false;
  }
  const response = await post("generate_stream", { inputs, parameters }, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let pending = ""; ; ) {
    const { done, value } = await reader.read();
    if (done) throw new Error("The connection closed before the answer ended.");
    const lines = (pending + value).split("\n");
    pending = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data:"))) {
      const event = JSON.parse(line.slice("data:".length));
      if (event.error) throw new Error(event.error);
      yield event;
      if (event.finished) return;
    }
  }
}

function asCurl({ path, body }) {
  const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  // The key itself stays out of the clipboard, from where it would travel to chats and tickets.
  const key = settings.key.value ? ['-H "Authorization: Bearer $API_KEY"'] : [];
  const url = quoted(new URL(path, location.href).href);
  return [`curl ${url}`, "-H 'Content-Type: application/json'", ...key, `-d ${quoted(JSON.stringify(body))}`].join(" \\\n  ");
}

// The transcript

function addToken(turn, event) {
  const { text, logprob, special, skipped } = event.token;
  const token = element("span", "token", text);
  token.classList.toggle("special", special);
  token.classList.toggle("speculated", skipped);
  token.style.setProperty("--surprise", `${Math.round(75 * (1 - Math.exp(logprob)) ** 2)}%`);
  details.set(token, event);
  const log = $("transcript");
  const following = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
  turn.append(token);
  if (following) log.scrollTop = log.scrollHeight;
}

function showAlternatives(target) {
  const tip = $("alternatives");
  const event = details.get(target);
  tip.hidden = !event;
  if (!event) return;
  const top = event.top_tokens ?? [];
  const rows = top.some(({ id }) => id === event.token.id) ? top : [...top, event.token];
  tip.replaceChildren(
    ...rows.flatMap(({ id, text, logprob }) => {
      const chosen = id === event.token.id ? " chosen" : "";
      const percent = 100 * Math.exp(logprob);
      const bar = element("span", `bar${chosen}`);
      bar.style.width = `${percent}%`;
      const share = element("span", `share${chosen}`, `${percent.toFixed(1)}%`);
      return [element("span", `candidate${chosen}`, JSON.stringify(text)), bar, share];
    }),
  );
  const box = target.getBoundingClientRect();
  const below = box.bottom + 8 + tip.offsetHeight < innerHeight;
  tip.style.top = `${below ? box.bottom + 8 : box.top - 8 - tip.offsetHeight}px`;
  tip.style.left = `${Math.max(8, Math.min(box.left, innerWidth - tip.offsetWidth - 8))}px`;
}

/** Return a function that takes each event of an answer and shows the speed so far. */
function speedometer() {
  const started = performance.now();
  let first;
  let speculated = 0;
  return ({ index, token, details }) => {
    const now = performance.now();
    first ??= now;
    speculated += token.skipped;
    $("speed").textContent = [
      now - first > 20 && `${((1000 * (index - 1)) / (now - first)).toFixed(1)} tokens/s`,
      `first in ${Math.round(first - started)} ms`,
      `${index} tokens`,
      speculated && `${speculated} speculated`,
      details?.finish_reason === "length" && "cut off",
    ].filter(Boolean).join(" · ");
  };
}

function setRunning(controller) {
  running = controller;
  $("send").hidden = Boolean(controller);
  $("stop").hidden = !controller;
  $("modes").disabled = $("clear").disabled = Boolean(controller);
  $("transcript").ariaBusy = String(Boolean(controller));
}

function showError(message) {
  $("error").textContent = message;
  $("error").hidden = !message;
}

async function send(prompt) {
  const chat = mode() === "chat";
  const question = element(chat ? "p" : "span", chat ? "turn user" : "given", prompt);
  const turn = element("p", chat ? "turn assistant" : "turn raw");
  if (chat) {
    $("transcript").append(question, turn);
    $("prompt").value = "";
  } else {
    turn.append(question);
    $("transcript").replaceChildren(turn);
  }
  turn.scrollIntoView({ block: "nearest" });
  lastSent = publicCall(prompt);
  showError("");
  setRunning(new AbortController());
  const showSpeed = speedometer();
  let answer = null;
  try {
    for await (const event of generate(lastSent, running.signal)) {
      answer = event.generated_text ?? (answer ?? "") + (event.token.special ? "" : event.token.text);
      addToken(turn, event);
      showSpeed(event);
    }
  } catch (error) {
    if (!running.signal.aborted) showError(error.message);
  }
  setRunning(null);
  if (answer === null) {
    // Nothing came, so the prompt goes back to where it can be sent again.
    question.remove();
    turn.remove();
    $("prompt").value ||= prompt;
  } else if (chat) {
    history.push({ role: "user", content: prompt }, { role: "assistant", content: answer });
  }
}

function reset() {
  history = [];
  lastSent = null;
  $("transcript").replaceChildren();
  $("speed").textContent = "";
  showError("");
  $("system-field").hidden = mode() !== "chat";
  $("prompt").placeholder = mode() === "chat" ? "Message (Enter sends)" : "Text to continue (Ctrl+Enter sends)";
}

async function copyCurl() {
  const command = asCurl(!$("prompt").value && lastSent ? lastSent : publicCall($("prompt").value));
  if (navigator.clipboard) {
    await navigator.clipboard.writeText(command);
  } else {
    // Browsers withhold the clipboard API from a page served over plain HTTP by another machine.
    const holder = element("textarea", "", command);
    document.body.append(holder);
    holder.select();
    document.execCommand("copy");
    holder.remove();
  }
  $("copy").textContent = "Copied";
  setTimeout(() => ($("copy").textContent = "Copy as curl"), 1500);
}

function showSliderValues() {
  for (const slider of document.querySelectorAll("[type=range]")) {
    const greedy = slider.name === "temperature" && slider.valueAsNumber === 0;
    slider.previousElementSibling.textContent = greedy ? "greedy" : slider.valueAsNumber.toFixed(2);
  }
}

async function showModel() {
  const info = await (await fetch("info")).json();
  alternativeCount = Math.min(5, info.max_top_n_tokens);
  const backend = `${info.backend} ${info.instruction_set}`.trim();
  $("model").textContent = [info.model_id, info.model_dtype, backend].join(" · ");
}

$("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  if (!running && $("settings").reportValidity()) send($("prompt").value);
});
$("prompt").addEventListener("keydown", (event) => {
  const sends = event.ctrlKey || event.metaKey || (mode() === "chat" && !event.shiftKey);
  if (event.key !== "Enter" || event.isComposing || !sends) return;
  event.preventDefault();
  $("composer").requestSubmit();
});
$("stop").addEventListener("click", () => running?.abort());
$("clear").addEventListener("click", reset);
$("copy").addEventListener("click", () => copyCurl().catch((error) => showError(error.message)));
$("modes").addEventListener("change", reset);
$("settings").addEventListener("input", showSliderValues);
$("transcript").addEventListener("pointerover", (event) => showAlternatives(event.target));
$("transcript").addEventListener("pointerleave", () => showAlternatives(null));

reset();
showSliderValues();
showModel().catch(() => showError("The server does not answer."));
