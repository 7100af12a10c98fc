// Calls to the server. A refusal is thrown with the server's own message.

import { byId } from "./dom.js";

async function call(route, body, signal) {
  const key = sessionStorage.getItem("key");
  const response = await fetch(`playground/${route}`, {
    method: body ? "POST" : "GET",
    headers: { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) },
    body: body && JSON.stringify(body),
    signal,
  }).catch((error) => {
    throw signal?.aborted ? error : new Error("The server cannot be reached. Is it still running?");
  });
  if (response.status === 401) {
    await askForKey(key !== null);
    return call(route, body, signal);
  }
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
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
  return (await call(route, body, signal)).json();
}

export async function* events(route, body, signal) {
  const response = await call(route, body, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  while (true) {
    const { value, done } = await reader.read();
    if (done) throw new Error("The server stopped before the text was finished.");
    const lines = (unread + value).split("\n\n");
    unread = lines.pop();
    for (const data of lines.map((line) => line.slice("data: ".length))) {
      signal.throwIfAborted();
      if (data === "[DONE]") return;
      const event = JSON.parse(data);
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
}
