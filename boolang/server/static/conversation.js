// A conversation that the program steers. The plain reply stands beside each, and is not kept.

import { heading } from "./compare.js";
import { byId, element, onEnter, save } from "./dom.js";
import { Lane } from "./lane.js";

const STORAGE_KEY = "boolang-conversation";

const composer = byId("message");

function take(box) {
  const text = box.value;
  box.value = "";
  return text;
}

/** While the user is in the message box, a growing reply does not push it off the screen. */
function keepComposerInView() {
  let height = 0;
  new ResizeObserver(([{ contentRect }]) => {
    const wasInView = composer.getBoundingClientRect().bottom - (contentRect.height - height) <= innerHeight;
    if (wasInView && document.activeElement === composer) byId("composer").scrollIntoView({ block: "nearest" });
    height = contentRect.height;
  }).observe(byId("turns"));
}

export class ConversationView {
  name = "conversation";
  /** What a check adds, so that the variants show where a message goes. */
  checked = { messages: [{ role: "user", content: "…" }] };
  /** Each is {message, retries, item}, and has its `lanes` once a reply is begun. */
  #turns = [];

  /** `halt` stops the reply that is being written. */
  constructor({ run, halt }) {
    Object.assign(this, { run, halt });
    const send = () => this.#send(composer, this.#turns.length);
    onEnter(composer, send);
    byId("send").onclick = send;
    byId("restart").onclick = () => this.#keepTurns(0);
    byId("save").onclick = () => save("conversation.json", `${JSON.stringify(this.#messages, null, 2)}\n`);
    // A reload hides the page too, and a phone may drop a hidden one with no further event.
    document.onvisibilitychange = () => this.#store();
    this.#restore();
    keepComposerInView();
  }

  /** A message that got no reply opens the next one, since many templates need the roles to alternate. */
  get #messages() {
    const messages = [];
    for (const { message, lanes } of this.#turns) {
      if (messages.at(-1)?.role === "user") messages.at(-1).content += `\n\n${message}`;
      else messages.push({ role: "user", content: message });
      const { text, reasoning } = lanes?.steered ?? {};
      if (text) messages.push({ role: "assistant", content: text, ...(reasoning && { reasoning_content: reasoning }) });
    }
    return messages;
  }

  /** Write the last reply, in place of any that is there. */
  begin() {
    if (!this.#turns.length && composer.value.trim()) this.#addTurn(take(composer));
    const turn = this.#turns.at(-1);
    if (!turn) {
      composer.focus();
      return null;
    }
    const root = this.#clearReply(turn);
    return { root, lanes: turn.lanes, request: { messages: this.#messages, retries: turn.retries } };
  }

  /** The box's text becomes the turn at this index. That waits for nothing, so what is typed next is the next message. */
  #send(box, index) {
    if (!box.value.trim()) return;
    this.#keepTurns(index);
    this.#addTurn(take(box));
    composer.focus();
    this.run();
  }

  #keepTurns(count) {
    this.halt();
    for (const { item } of this.#turns.splice(count)) item.remove();
  }

  #addTurn(message, retries = 0) {
    const item = byId("turn").content.firstElementChild.cloneNode(true);
    const [turn, index] = [{ message, retries, item }, this.#turns.length];
    const [part, box] = [(name) => item.querySelector(`.${name}`), item.querySelector("textarea")];
    const edit = (isOpen) => {
      item.classList.toggle("editing", isOpen);
      box.value = message;
      (isOpen ? box : part("edit")).focus();
    };
    part("question").textContent = message;
    part("edit").onclick = () => edit(true);
    part("cancel").onclick = () => edit(false);
    part("send").onclick = () => this.#send(box, index);
    onEnter(box, part("send").onclick);
    part("retry").onclick = () => {
      this.halt();
      turn.retries += 1;
      this.run();
    };
    part("take-back").onclick = () => {
      this.#keepTurns(index);
      composer.value = [message, composer.value].filter(Boolean).join("\n\n");
      composer.focus();
    };
    this.#turns.push(turn);
    byId("turns").append(item);
    return turn;
  }

  #clearReply(turn) {
    const ifCut = "The conversation keeps it as far as it got.";
    turn.lanes = { plain: new Lane(heading("Plain", "not kept")), steered: new Lane(heading("Steered", ""), { ifCut }) };
    const root = element("div", { className: "pair" }, turn.lanes.plain.root, turn.lanes.steered.root);
    turn.item.querySelector(".pair").replaceWith(root);
    return root;
  }

  #store() {
    const turns = this.#turns.map(({ message, retries, item, lanes }) => {
      const events = lanes && { plain: lanes.plain.events, steered: lanes.steered.events };
      return { message, retries, events, key: item.querySelector(".pair").dataset.key };
    });
    const state = { turns, typed: composer.value };
    try {
      sessionStorage.setItem(STORAGE_KEY, JSON.stringify(state));
    } catch {
      // Records are nearly all of its size.
      const slim = (key, value) => (key === "record" && value ? "The browser had no room for this record." : value);
      sessionStorage.setItem(STORAGE_KEY, JSON.stringify(state, slim));
    }
  }

  #restore() {
    const { turns = [], typed = "" } = JSON.parse(sessionStorage.getItem(STORAGE_KEY)) ?? {};
    composer.value = typed;
    for (const { message, retries, events, key } of turns) {
      const turn = this.#addTurn(message, retries);
      if (!events) continue;
      this.#clearReply(turn).dataset.key = key;
      for (const [side, lane] of Object.entries(turn.lanes)) {
        events[side].forEach((event) => lane.add(event));
        lane.cut("Cut off by a reload.");
      }
    }
  }
}
