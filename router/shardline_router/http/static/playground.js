// The page's controls, and the conversations that they act on.

import { asCurl, chatCall, describeServer, generate, rawCall } from "./client.js";
import { readPicture } from "./pictures.js";
import { addTurn, element, follow, pictureOf, showTurns } from "./transcript.js";

const $ = (id) => document.getElementById(id);
const settings = $("settings").elements;
const randomSeed = () => crypto.getRandomValues(new Uint32Array(1))[0];
const emptyConversation = () => ({ turns: [], draft: "", pictures: [], lastCall: null, summary: "" });

// A turn has its `prompt`, its `pictures` and the `pieces` of its answer. Raw mode keeps only the latest.
let state = { mode: "chat", chat: emptyConversation(), raw: emptyConversation(), settings: {} };
const conversation = () => state[state.mode];
let info = null;
let running = null; // the AbortController of the answer being streamed
let nextSeed = randomSeed(); // Drawn here and not by the server, so that a copied command has it.

// Calls

function sampling(seed) {
  const number = (name) => (settings[name].value === "" ? undefined : Number(settings[name].value));
  const stop = settings.stop.value.replaceAll("\\n", "\n");
  seed = settings.seed.value.trim() || seed;
  return {
    temperature: number("temperature"),
    top_p: number("top_p"),
    top_k: number("top_k"),
    repetition_penalty: number("repetition_penalty"),
    // JavaScript would round a larger number, and the server takes it in quotes too.
    seed: Number.isSafeInteger(Number(seed)) ? Number(seed) : seed,
    stop: stop ? [stop] : undefined,
    maxTokens: number("max_tokens"),
  };
}

function userMessage({ prompt, pictures }) {
  const images = pictures.map((url) => ({ type: "image_url", image_url: { url } }));
  return { role: "user", content: images.length ? [...images, { type: "text", text: prompt }] : prompt };
}

/** The call for what is in the composer. */
function nextCall(seed = nextSeed) {
  const { turns, draft, pictures } = conversation();
  if (state.mode === "raw") return rawCall(draft, sampling(seed));
  const messages = settings.system.value ? [{ role: "system", content: settings.system.value }] : [];
  for (const turn of turns) {
    const content = turn.pieces.map((piece) => (piece.reasoning ? "" : piece.text)).join("");
    messages.push(userMessage(turn), { role: "assistant", content });
  }
  return chatCall([...messages, userMessage({ prompt: draft, pictures })], sampling(seed));
}

/** The call behind the answer that is shown, unless the composer has moved on from it. */
function callToCopy() {
  const { draft, lastCall } = conversation();
  if (!lastCall) return nextCall();
  const unchanged = JSON.stringify(nextCall(lastCall.body.parameters?.seed)) === JSON.stringify(lastCall);
  return !draft || unchanged ? lastCall : nextCall();
}

// Answers

/** Return a function that takes each step of an answer, and describes the answer so far. */
function speedometer(seed) {
  const started = performance.now();
  let first;
  let count = 0;
  let speculated = 0;
  return ({ tokens, cutOff }) => {
    const now = performance.now();
    count += tokens.length;
    speculated += tokens.filter((token) => token.speculated).length;
    first ??= now;
    return [
      now - first > 20 && `${((1000 * (count - 1)) / (now - first)).toFixed(1)} tokens/s`,
      `first in ${Math.round(first - started)} ms`,
      `${count} tokens`,
      speculated && `${speculated} speculated`,
      cutOff && "cut off",
      seed !== null && `seed ${seed}`,
    ].filter(Boolean).join(" · ");
  };
}

async function send() {
  const current = conversation();
  const before = { ...current };
  const turn = { prompt: current.draft, pictures: current.pictures, pieces: [] };
  const call = nextCall();
  const { temperature, seed } = call.body.parameters ?? call.body;
  const describe = speedometer(temperature ? seed : null);
  nextSeed = randomSeed();
  if (state.mode === "chat") Object.assign(current, { draft: "", pictures: [] });
  else showTurns("raw", (current.turns = []));
  Object.assign(current, { turns: [...current.turns, turn], lastCall: call, summary: "" });
  showComposer();
  showError("");
  setRunning(new AbortController());
  const showPieces = addTurn(state.mode, turn);
  try {
    if (!info) await showModel();
    const alternatives = Math.min(5, info.max_top_n_tokens);
    const server = { key: settings.key.value.trim(), info, alternatives, signal: running.signal };
    for await (const step of generate(call, server)) {
      turn.pieces.push(...step.pieces);
      showPieces(step.pieces);
      current.summary = describe(step);
      showProgress();
    }
  } catch (error) {
    if (!running.signal.aborted) showError(error.message);
  }
  setRunning(null);
  if (!current.summary) {
    // Nothing came, so the prompt goes back to where it can be sent again.
    Object.assign(current, before, { draft: current.draft || before.draft });
    showConversation();
  }
  save();
}

// The page

let frame = null;

function showProgress() {
  frame ??= requestAnimationFrame(() => {
    frame = null;
    $("speed").textContent = conversation().summary;
    follow();
  });
}

function setRunning(controller) {
  const hadFocus = [$("send"), $("stop")].includes(document.activeElement);
  running = controller;
  $("send").hidden = Boolean(controller);
  $("stop").hidden = !controller;
  $("modes").disabled = $("clear").disabled = Boolean(controller);
  $("transcript").ariaBusy = String(Boolean(controller));
  if (hadFocus) $(controller ? "stop" : "send").focus();
}

function showError(message) {
  $("error").textContent = message;
  $("error").hidden = !message;
  showProgress();
}

function showComposer() {
  const { draft, pictures } = conversation();
  const isChat = state.mode === "chat";
  $("prompt").value = draft;
  $("prompt").placeholder = isChat ? "Message (Enter sends)" : "Text to continue (Ctrl+Enter sends)";
  $("attach").hidden = !(isChat && info?.accepts_images);
  $("pictures").replaceChildren(
    ...pictures.map((url, index) => {
      const button = Object.assign(element("button", ""), { type: "button", title: "Remove", ariaLabel: "Remove picture" });
      button.append(pictureOf(url));
      button.addEventListener("click", () => {
        conversation().pictures = pictures.filter((_, other) => other !== index);
        showComposer();
      });
      return button;
    }),
  );
}

function showConversation() {
  $("modes").querySelector(`[value=${state.mode}]`).checked = true;
  $("system-field").hidden = state.mode !== "chat";
  $("speed").textContent = conversation().summary;
  showComposer();
  showTurns(state.mode, conversation().turns);
}

function showSliderValues() {
  for (const slider of document.querySelectorAll("[type=range]")) {
    const greedy = slider.name === "temperature" && slider.valueAsNumber === 0;
    slider.previousElementSibling.textContent = greedy ? "greedy" : slider.valueAsNumber.toFixed(2);
  }
}

async function showModel() {
  info = await describeServer();
  const backend = `${info.backend} ${info.instruction_set}`.trim();
  $("model").textContent = [info.model_id, info.model_dtype, backend].join(" · ");
  showComposer();
}

async function attach(files) {
  for (const file of files) state.chat.pictures = [...state.chat.pictures, await readPicture(file)];
  showError("");
  showComposer();
}

async function copyCurl() {
  const command = asCurl(callToCopy(), Boolean(settings.key.value));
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

// What the tab remembers until it is closed. The key is never stored.

const STORAGE = `playground ${location.pathname}`;

function save() {
  const { key, ...others } = Object.fromEntries(new FormData($("settings")));
  state.settings = others;
  // Storage holds a few megabytes. Without the tokens' alternatives, a long conversation may still fit.
  for (const dropped of [null, "token"]) {
    try {
      sessionStorage.setItem(STORAGE, JSON.stringify(state, (name, value) => (name === dropped ? undefined : value)));
      return;
    } catch {
      // It is full, or the browser forbids it.
    }
  }
}

function restore() {
  try {
    state = JSON.parse(sessionStorage.getItem(STORAGE)) ?? state;
  } catch {
    // The browser forbids it.
  }
  for (const [name, value] of Object.entries(state.settings)) settings[name].value = value;
}

const showFailure = (error) => showError(error.message);
// Send and Stop take each other's place, so the second click of a double click would undo the first.
const isSecondClick = (event) => event.detail > 1;

$("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  if (!running && $("settings").reportValidity()) send();
});
$("prompt").addEventListener("input", () => (conversation().draft = $("prompt").value));
$("prompt").addEventListener("keydown", (event) => {
  const sends = event.ctrlKey || event.metaKey || (state.mode === "chat" && !event.shiftKey);
  if (event.key !== "Enter" || event.isComposing || !sends) return;
  event.preventDefault();
  $("composer").requestSubmit();
});
$("prompt").addEventListener("paste", ({ clipboardData }) => {
  if (!$("attach").hidden) attach([...clipboardData.files]).catch(showFailure);
});
$("attach").addEventListener("click", () => $("file").click());
$("file").addEventListener("change", ({ target }) => {
  attach([...target.files]).catch(showFailure);
  target.value = "";
});
$("send").addEventListener("click", (event) => isSecondClick(event) && event.preventDefault());
$("stop").addEventListener("click", (event) => isSecondClick(event) || running?.abort());
$("clear").addEventListener("click", () => {
  state[state.mode] = { ...emptyConversation(), draft: conversation().draft };
  showError("");
  showConversation();
});
$("copy").addEventListener("click", () => copyCurl().catch(showFailure));
$("modes").addEventListener("change", ({ target }) => {
  state.mode = target.value;
  showError("");
  showConversation();
});
$("settings").addEventListener("input", showSliderValues);
addEventListener("pagehide", save);

restore();
showConversation();
showSliderValues();
showModel().catch(showFailure);
