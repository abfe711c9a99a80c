// The page's buttons, and the course of an answer.

import { asCurl, describeModel, generate, listModels, loadModel } from "./client.js";
import { attach, picturesRead, showComposer } from "./composer.js";
import { answerOf, beginTurn, clearTurns, conversation, nextCall, restore, save, shownCall, state } from "./conversations.js";
import { apiKey, chosenModel, fields, form, offerModels } from "./settings.js";
import { addTurn, element, follow, showTurns } from "./transcript.js";

const $ = (id) => document.getElementById(id);
let info = null;
let running = null; // the AbortController of the answer being streamed

// Answers

/** Return a function that takes the tokens of each step, and describes the answer so far. */
function speedometer({ temperature, seed }) {
  const started = performance.now();
  let first;
  let count = 0;
  let speculated = 0;
  return (tokens) => {
    const now = performance.now();
    count += tokens.length;
    speculated += tokens.filter((token) => token.speculated).length;
    first ??= now;
    return [
      now - first > 20 && count > 1 && `${((1000 * (count - 1)) / (now - first)).toFixed(1)} tokens/s`,
      `first in ${Math.round(first - started)} ms`,
      count === 1 ? "1 token" : `${count} tokens`,
      speculated && `${speculated} speculated`,
      temperature && `seed ${seed}`,
    ].filter(Boolean).join(" · ");
  };
}

async function send() {
  const controller = new AbortController();
  showError("");
  setRunning(controller);
  try {
    await picturesRead();
    if (!info) await showModels(); // before the call is made, since that names the model
    if (!controller.signal.aborted) await answer(controller.signal);
  } catch (error) {
    if (!controller.signal.aborted) showError(error.message);
  }
  setRunning(null);
  save();
}

async function answer(signal) {
  const current = conversation();
  const { turn, call, undo } = beginTurn();
  const describe = speedometer(call.body);
  if (state.mode === "raw") showTurns("raw", []);
  showComposer();
  const { showPieces, showNote } = addTurn(state.mode, turn);
  showNote("Waiting for the model…");
  showProgress();
  turn.note = "Interrupted."; // It stays if there is an error, or if the page is left before the end.
  try {
    if (!info) await showLoadedModel(signal);
    const server = { key: apiKey(), info, alternatives: Math.min(5, info.max_top_n_tokens), signal };
    let cutOff = false;
    for await (const step of generate(call, server)) {
      turn.pieces.push(...step.pieces);
      showPieces(step.pieces);
      if (step.pieces.length) showNote("");
      current.summary = describe(step.tokens);
      cutOff = step.cutOff;
      showProgress();
    }
    turn.note = "";
    if (cutOff) turn.note = "Cut off by Max tokens, or by the end of the context.";
    else if (!answerOf(turn).trim()) turn.note = "The model gave no answer.";
  } catch (error) {
    if (signal.aborted) turn.note = "Stopped.";
    if (!turn.pieces.length) {
      undo();
      showConversation();
    }
    throw error;
  } finally {
    showNote(turn.note);
    showProgress();
  }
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
  $("modes").disabled = $("clear").disabled = fields.model.inert = Boolean(controller);
  $("transcript").ariaBusy = String(Boolean(controller));
  if (hadFocus) $(controller ? "stop" : "send").focus();
}

function showError(message) {
  $("error").textContent = message;
  $("error").hidden = !message;
  showProgress();
}

function showAttachButton() {
  $("attach").hidden = !(state.mode === "chat" && info?.accepts_images);
}

function showConversation() {
  $("modes").querySelector(`[value=${state.mode}]`).checked = true;
  $("system-field").hidden = state.mode !== "chat";
  $("speed").textContent = conversation().summary;
  showAttachButton();
  showComposer();
  showTurns(state.mode, conversation().turns);
}

async function showModels() {
  offerModels(await listModels(apiKey()), state.settings.model);
  await showModel();
}

async function showModel() {
  const model = chosenModel();
  const described = await describeModel(model, apiKey());
  if (model !== chosenModel()) return; // The user has chosen another meanwhile.
  info = described;
  const backend = info && `${info.backend} ${info.instruction_set}`.trim();
  $("model").textContent = info ? [info.model_id, info.model_dtype, backend].join(" · ") : "";
  showAttachButton();
}

async function showLoadedModel(signal) {
  await loadModel(chosenModel(), { key: apiKey(), signal });
  await showModel();
}

function addPictures(files) {
  if (!files.length) return;
  showError("");
  attach([...files]).catch(showFailure);
}

/** If not, the browser points at the field that is wrong. */
function canSend() {
  return $("composer").reportValidity() && form.reportValidity();
}

async function copyCurl() {
  await picturesRead();
  if (!shownCall() && !canSend()) return;
  const hasKey = Boolean(apiKey());
  const command = asCurl(shownCall() ?? nextCall(), hasKey);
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
  $("copy").textContent = hasKey ? "Copied: set $API_KEY" : "Copied";
  setTimeout(() => ($("copy").textContent = "Copy as curl"), 3000);
}

const showFailure = (error) => showError(error.message);
// Send and Stop take each other's place, so the second click of a double click would undo the first.
const isSecondClick = (event) => event.detail > 1;

$("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  if (!running && canSend()) send();
});
$("prompt").addEventListener("paste", ({ clipboardData }) => {
  if (!$("attach").hidden) addPictures(clipboardData.files);
});
$("attach").addEventListener("click", () => $("file").click());
$("file").addEventListener("change", ({ target }) => {
  addPictures(target.files);
  target.value = "";
});
$("send").addEventListener("click", (event) => isSecondClick(event) && event.preventDefault());
$("stop").addEventListener("click", (event) => isSecondClick(event) || running?.abort());
$("clear").addEventListener("click", () => {
  clearTurns();
  showError("");
  showConversation();
});
$("copy").addEventListener("click", () => copyCurl().catch(showFailure));
$("modes").addEventListener("change", ({ target }) => {
  state.mode = target.value;
  showError("");
  showConversation();
});
fields.model.addEventListener("change", () => {
  info = null;
  showError("");
  $("model").textContent = "Loading…";
  showLoadedModel().catch(showFailure);
});
fields.key.addEventListener("change", () => showModels().catch(showFailure));
addEventListener("pagehide", save);

restore();
showConversation();
showModels().catch(showFailure);
