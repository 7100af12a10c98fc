// A conversation that the program steers. The plain reply stands beside each, and is not kept.

import { heading } from "./compare.js";
import { byId, element, onEnter, save } from "./dom.js";
import { Lane } from "./lane.js";
import { Undo } from "./undo.js";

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

/** The first click of two may remove its button, and the second would press whatever moved there. */
function ignoreStrayClicks() {
  let last;
  const onClick = (event) => {
    if (event.detail <= 1) last = event.target;
    else if (event.target !== last && event.target.matches("button")) event.stopPropagation();
  };
  addEventListener("click", onClick, { capture: true });
}

/** A message that got no reply opens the next one, since many templates need the roles to alternate. */
function messagesOf(turns) {
  const messages = [];
  for (const { message, lanes } of turns) {
    if (messages.at(-1)?.role === "user") messages.at(-1).content += `\n\n${message}`;
    else messages.push({ role: "user", content: message });
    const { text, reasoning } = lanes?.steered ?? {};
    if (text) messages.push({ role: "assistant", content: text, ...(reasoning && { reasoning_content: reasoning }) });
  }
  return messages;
}

function newReply() {
  const ifCut = "The conversation keeps it as far as it got.";
  const lanes = { plain: new Lane(heading("Plain", "not kept")), steered: new Lane(heading("Steered", ""), { ifCut }) };
  return { lanes, root: element("div", { className: "pair" }, lanes.plain.root, lanes.steered.root) };
}

function setReply(turn, { lanes, root }, retries) {
  Object.assign(turn, { lanes, retries });
  turn.item.querySelector(".pair").replaceWith(root);
}

export class ConversationView {
  name = "conversation";
  /** What a check adds, so that the variants show where a message goes. */
  checked = { messages: [{ role: "user", content: "…" }] };
  hiddenParams = ["input"];
  /** Each is {message, retries, item}, and has its `lanes` once a reply is begun. */
  #turns = [];
  #steps = new Undo(() => this.#capture());
  #offered = ""; // what the page last put in the message box

  /** `halt` stops the reply that is being written, and `render` marks those that are out of date. */
  constructor({ run, halt, render }) {
    Object.assign(this, { run, halt, render });
    const send = () => this.#send(composer, this.#turns.length, "send");
    onEnter(composer, send);
    byId("send").onclick = send;
    byId("restart").onclick = () => this.#turns.length && this.#keepTurns(0, "new conversation");
    byId("save").onclick = () => save("conversation.json", `${JSON.stringify(messagesOf(this.#turns), null, 2)}\n`);
    byId("undo").onclick = () => this.#steps.undo();
    byId("redo").onclick = () => this.#steps.redo();
    // A reload hides the page too, and a phone may drop a hidden one with no further event.
    document.onvisibilitychange = () => this.#store();
    const { turns = [], typed = "" } = JSON.parse(sessionStorage.getItem(STORAGE_KEY)) ?? {};
    this.#load(turns);
    composer.value = typed;
    keepComposerInView();
    ignoreStrayClicks();
  }

  get latest() {
    return this.#turns.at(-1)?.item;
  }

  /** Write the last reply. One that is there stays, with its seed, until the new one starts. */
  begin(draft, isRetry) {
    if (!this.#turns.length && composer.value.trim()) {
      this.#before("send");
      this.#addTurn(take(composer));
    }
    const turn = this.#turns.at(-1);
    if (!turn) {
      composer.focus();
      return null;
    }
    const [reply, replaces] = [newReply(), turn.lanes?.steered.isBegun];
    const retries = turn.retries + (isRetry && replaces ? 1 : 0);
    const show = () => {
      if (replaces) this.#before(isRetry ? "retry" : "run");
      setReply(turn, reply, retries);
    };
    if (!replaces) show();
    const messages = messagesOf(this.#turns.with(-1, { message: turn.message }));
    return { ...reply, show, request: { messages, retries } };
  }

  /** The box's text becomes the turn at this index. That waits for nothing, so what is typed next is the next message. */
  #send(box, index, cause) {
    if (!box.value.trim()) return;
    this.#keepTurns(index, cause);
    this.#addTurn(take(box));
    composer.focus();
    this.run();
  }

  #keepTurns(count, cause) {
    this.halt();
    this.#before(cause);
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
    part("send").onclick = () => this.#send(box, index, "edit");
    onEnter(box, part("send").onclick);
    part("retry").onclick = () => {
      this.halt();
      this.run({ isRetry: true });
    };
    part("take-back").onclick = () => {
      this.#keepTurns(index, "take back");
      composer.value = this.#offered = [message, composer.value].filter(Boolean).join("\n\n");
      composer.focus();
    };
    this.#turns.push(turn);
    byId("turns").append(item);
    return turn;
  }

  #before(cause) {
    this.#steps.before(cause);
    this.#showSteps();
  }

  #showSteps() {
    const { undo, redo } = this.#steps.causes;
    Object.assign(byId("undo"), { hidden: !undo, textContent: `Undo ${undo}` });
    Object.assign(byId("redo"), { hidden: !redo, textContent: `Redo ${redo}` });
  }

  /** The message box goes back too, unless that would lose what was typed there since. */
  #capture() {
    const { turns, typed } = this.#state;
    return () => {
      this.halt();
      this.#load(turns);
      if (["", this.#offered].includes(composer.value)) composer.value = this.#offered = typed;
      this.#showSteps();
      this.render();
    };
  }

  get #state() {
    const turns = this.#turns.map(({ message, retries, item, lanes }) => {
      const events = lanes && { plain: lanes.plain.events, steered: lanes.steered.events };
      return { message, retries, events, key: item.querySelector(".pair").dataset.key };
    });
    return { turns, typed: composer.value };
  }

  #load(turns) {
    for (const { item } of this.#turns.splice(0)) item.remove();
    for (const { message, retries, events, key } of turns) {
      const turn = this.#addTurn(message, retries);
      if (!events) continue;
      const reply = newReply();
      reply.root.dataset.key = key;
      for (const [side, lane] of Object.entries(reply.lanes)) {
        events[side].forEach((event) => lane.add(event));
        lane.cut("Cut off by a reload.");
      }
      setReply(turn, reply, retries);
    }
  }

  #store() {
    try {
      sessionStorage.setItem(STORAGE_KEY, JSON.stringify(this.#state));
    } catch {
      // Records are nearly all of its size.
      const slim = (key, value) => (key === "record" && value ? "The browser had no room for this record." : value);
      sessionStorage.setItem(STORAGE_KEY, JSON.stringify(this.#state, slim));
    }
  }
}
