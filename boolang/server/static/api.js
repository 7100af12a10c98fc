// Calls to the server. A refusal is thrown with the server's own message.

import { byId } from "./dom.js";

/** Nothing answered, the answer broke off, or the server is shutting down. */
export class Away extends Error {}

const refusal = ({ code, message }) => (code === "shutting_down" ? new Away() : new Error(message));

/** For a promise that only the network can reject. */
function orAway(promise, signal) {
  return promise.catch((error) => {
    throw signal?.aborted ? error : new Away();
  });
}

async function call(route, body, signal) {
  const key = sessionStorage.getItem("key");
  const sent = fetch(`playground/${route}`, {
    method: body ? "POST" : "GET",
    headers: { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) },
    body: body && JSON.stringify(body),
    signal,
  });
  const response = await orAway(sent, signal);
  if (response.status === 401) {
    await askForKey(key !== null);
    return call(route, body, signal);
  }
  if (response.ok) return response;
  const error = (await response.json().catch(() => null))?.error;
  if (error?.message) throw refusal(error);
  // Any other reply is a proxy's.
  throw response.status >= 502 ? new Away() : new Error(`The request was refused with status ${response.status}.`);
}

let keyGiven = null; // shared by all the calls that are waiting for it

function askForKey(wasWrong) {
  const form = byId("login");
  if (wasWrong) form.querySelector("label").textContent = "That key was refused. Try again";
  form.hidden = false;
  byId("key").select();
  byId("key").focus();
  keyGiven ??= new Promise((resolve) => {
    form.onsubmit = (event) => {
      event.preventDefault();
      sessionStorage.setItem("key", byId("key").value);
      form.hidden = true;
      keyGiven = null;
      resolve();
    };
  });
  return keyGiven;
}

export async function ask(route, body, signal) {
  return orAway((await call(route, body, signal)).json(), signal);
}

export async function* events(route, body, signal) {
  const response = await call(route, body, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  while (true) {
    const { value, done } = await orAway(reader.read(), signal);
    if (done) throw new Away();
    const lines = (unread + value).split("\n\n");
    unread = lines.pop();
    for (const data of lines.map((line) => line.slice("data: ".length))) {
      signal.throwIfAborted();
      if (data === "[DONE]") return;
      const event = JSON.parse(data);
      if (event.error) throw refusal(event.error);
      yield event;
    }
  }
}
