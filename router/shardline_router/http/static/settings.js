// The form of settings.

export const form = document.getElementById("settings");
export const fields = form.elements;

export const apiKey = () => fields.key.value.trim();
/** Undefined where there is no choice. */
export const chosenModel = () => fields.model.value || undefined;

/** Offer these names, if there are several. The choice stays, or else becomes `preferred` if that is among them. */
export function offerModels(names, preferred) {
  const chosen = [chosenModel(), preferred, names[0]].find((name) => names.includes(name));
  const options = names.length > 1 ? names.map((name) => new Option(name, name, false, name === chosen)) : [];
  fields.model.replaceChildren(...options);
  document.getElementById("model-field").hidden = !options.length;
}

export function sampling(randomSeed) {
  const stop = fields.stop.value.replaceAll("\\n", "\n");
  const seed = fields.seed.value.trim() || randomSeed;
  return {
    model: chosenModel(),
    temperature: Number(fields.temperature.value),
    top_p: Number(fields.top_p.value),
    top_k: Number(fields.top_k.value), // An empty field gives 0, which is off. Left out, it would be the checkpoint's.
    repetition_penalty: Number(fields.repetition_penalty.value),
    // JavaScript would round a larger number, and the server takes it in quotes too.
    seed: Number.isSafeInteger(Number(seed)) ? Number(seed) : seed,
    stop: stop ? [stop] : undefined,
    max_tokens: Number(fields.max_tokens.value) || undefined,
  };
}

/** What may be stored, which is all but the key. */
export function storedSettings() {
  const { key, ...others } = Object.fromEntries(new FormData(form));
  return others;
}

export function restoreSettings(stored) {
  for (const [name, value] of Object.entries(stored)) fields[name].value = value;
  showSliderValues();
}

function showSliderValues() {
  for (const slider of form.querySelectorAll("[type=range]")) {
    const greedy = slider.name === "temperature" && slider.valueAsNumber === 0;
    slider.previousElementSibling.textContent = greedy ? "greedy" : slider.valueAsNumber.toFixed(2);
  }
}

form.addEventListener("input", showSliderValues);
