// Shows turns. Whatever comes from the server or the user enters the page through `textContent`, never as markup.

const log = document.getElementById("transcript");
const tip = document.getElementById("alternatives");
const tokens = new WeakMap(); // by element
let following = true;
let lastScroll = 0;
let described = null;

export function element(tag, className, text = "") {
  return Object.assign(document.createElement(tag), { className, textContent: text });
}

export function pictureOf(url) {
  return Object.assign(element("img", "picture"), { src: url, alt: "Your picture" });
}

export function showTurns(mode, turns) {
  log.replaceChildren();
  showAlternatives(null);
  for (const turn of turns) addTurn(mode, turn);
}

/** Show a turn and scroll to it. Return a function that shows more pieces of its answer. */
export function addTurn(mode, { prompt, pictures, pieces }) {
  const answer = element("p", mode === "chat" ? "turn assistant" : "turn raw");
  if (mode === "chat") {
    const question = element("p", "turn user");
    question.append(...pictures.map(pictureOf), prompt);
    log.append(question);
  } else {
    answer.append(element("span", "given", prompt));
  }
  log.append(answer);

  let thoughts;
  const entered = new Set();
  function show(more) {
    for (const piece of more) {
      const holder = piece.reasoning ? (thoughts ??= addReasoning(answer)) : answer;
      if (!piece.token) {
        holder.append(piece.text);
        continue;
      }
      // Tab stops once in each text, and the arrow keys go on from there.
      holder.append(tokenElement(piece, entered.has(holder) ? -1 : 0));
      entered.add(holder);
    }
  }
  show(pieces);
  following = true;
  follow();
  return show;
}

/** This makes the browser lay the page out, so it is for once in a frame and not for every token. */
export function follow() {
  if (!following) return;
  log.scrollTop = log.scrollHeight;
  lastScroll = log.scrollTop;
}

function addReasoning(answer) {
  const box = Object.assign(element("details", "reasoning"), { open: true });
  const thoughts = element("p", "turn");
  box.append(element("summary", "", "Reasoning"), thoughts);
  answer.before(box);
  return thoughts;
}

function tokenElement({ text, token }, tabIndex) {
  const span = Object.assign(element("span", "token", text), { tabIndex });
  span.classList.toggle("special", Boolean(token.special));
  span.classList.toggle("speculated", token.speculated);
  span.style.setProperty("--surprise", `${Math.round(75 * (1 - Math.exp(token.logprob)) ** 2)}%`);
  tokens.set(span, token);
  return span;
}

/** For the token that is pointed at, or else for the one that has the focus. */
function showAlternatives(pointedAt) {
  described?.removeAttribute("aria-describedby");
  described = [pointedAt, document.activeElement].find((each) => tokens.has(each));
  tip.hidden = !described;
  if (!described) return;
  described.setAttribute("aria-describedby", tip.id);
  const { text, logprob, top } = tokens.get(described);
  const rows = top.some(([, , chosen]) => chosen) ? top : [...top, [text, logprob, true]];
  tip.replaceChildren(...rows.flatMap(alternativeCells));
  const box = described.getBoundingClientRect();
  const view = log.getBoundingClientRect();
  tip.hidden = box.bottom < view.top || box.top > view.bottom;
  const below = box.bottom + 8 + tip.offsetHeight < innerHeight;
  tip.style.top = `${below ? box.bottom + 8 : box.top - 8 - tip.offsetHeight}px`;
  tip.style.left = `${Math.max(8, Math.min(box.left, innerWidth - tip.offsetWidth - 8))}px`;
}

function alternativeCells([text, logprob, isChosen]) {
  const chosen = isChosen ? " chosen" : "";
  const percent = 100 * Math.exp(logprob);
  const bar = element("span", `bar${chosen}`);
  bar.style.width = `${percent}%`;
  const share = element("span", `share${chosen}`, `${percent.toFixed(1)}%`);
  return [element("span", `candidate${chosen}`, JSON.stringify(text)), bar, share];
}

log.addEventListener("pointerover", (event) => showAlternatives(event.target));
log.addEventListener("pointerleave", () => showAlternatives(null));
log.addEventListener("click", ({ target }) => tokens.has(target) && target.focus()); // Safari would not, on a tap.
log.addEventListener("focusout", () => showAlternatives(null));
log.addEventListener("focusin", ({ target }) => {
  if (!tokens.has(target)) return;
  target.parentElement.querySelector("[tabindex='0']").tabIndex = -1;
  target.tabIndex = 0;
  showAlternatives(target);
});
log.addEventListener("keydown", (event) => {
  if (!tokens.has(event.target)) return;
  if (event.key === "Escape") tip.hidden = true;
  const { previousElementSibling, nextElementSibling } = event.target;
  const next = { ArrowLeft: previousElementSibling, ArrowRight: nextElementSibling }[event.key];
  if (!tokens.has(next)) return;
  event.preventDefault();
  next.focus();
});
log.addEventListener("scroll", () => {
  // Only the reader scrolls up. The distance from the end says nothing, since the answer may have grown meanwhile.
  const atEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 20;
  following = atEnd || (following && log.scrollTop >= lastScroll);
  lastScroll = log.scrollTop;
});
addEventListener("scroll", () => described && showAlternatives(described), { capture: true, passive: true });
