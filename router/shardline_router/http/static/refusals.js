// The server's refusals, in terms of this page's controls.

const PICTURE_AS_TEXT = 4000; // characters that take about as many tokens as a picture

export function messageOf(failure) {
  const message = failure.error?.message ?? failure.error ?? "";
  return message.replace("Input validation error: ", "");
}

export function explain(status, failure, body, { key, info }) {
  const message = messageOf(failure);
  if (status === 401 && key) return "The key was refused. Check the API key in the settings.";
  if (status === 401) return "This server needs its API key. Enter it in the settings.";
  if (status === 413) return `That is more than the server takes in one request. ${remedy(body, (url) => url.length)}.`;
  if (status === 429) return "The server is busy. Send again in a moment.";
  if (/^Model is unavailable: (?!the server)/.test(message)) return message;
  if (status >= 502) return "The server is starting or stopping. Send again in a moment.";
  if (failure.error?.code === "context_length_exceeded") {
    const shorten = remedy(body, () => PICTURE_AS_TEXT);
    if (!/tokens \+/.test(message)) {
      return `The prompt is too long: this server takes ${info.max_input_tokens} tokens. ${shorten}.`;
    }
    const room = `this server has room for ${info.max_total_tokens} tokens, with the answer`;
    return `The prompt is too long: ${room}. ${shorten}, or lower Max tokens.`;
  }
  if (/has no chat template/.test(message)) return "This model has no chat template. Use Raw prompt.";
  return message ? `The server refused this: ${message}` : `The server answered ${status}.`;
}

/** Say how to shrink the largest part of a body. */
function remedy({ messages }, sizeOfPicture) {
  if (!messages) return "Shorten it";
  const sizes = new Map();
  const add = (advice, size) => sizes.set(advice, (sizes.get(advice) ?? 0) + size);
  for (const message of messages) {
    const parts = Array.isArray(message.content) ? message.content : [{ text: message.content }];
    for (const { text, image_url: picture } of parts) {
      const size = picture ? sizeOfPicture(picture.url) : text.length;
      if (message.role === "system") add("Shorten the system message", size);
      else if (message !== messages.at(-1)) add("Clear the chat, since each message sends all of it again", size);
      else add(picture ? "Remove a picture" : "Shorten the message", size);
    }
  }
  const [[advice]] = [...sizes].sort((one, other) => other[1] - one[1]);
  return advice;
}
