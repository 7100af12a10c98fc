// One text as it is written, and the record of the token that is chosen.
// Their HTML comes from the server's template, which escapes all text and also makes explain's page.

import { byId, element } from "./dom.js";

// It stands under its token's text, so it leaves the page when that text does.
const panel = byId("record");

export class Lane {
  /** All that was added. Adding them to a new lane makes a copy. */
  events = [];
  text = "";
  #records = [];
  #reasoning = element("p", { className: "reasoning", hidden: true });
  #note = element("p", { className: "note" });
  #pane;
  #ifCut;

  /** `ifCut` is said after why the text ended, if it is not whole. */
  constructor(title, { id, ifCut } = {}) {
    this.#ifCut = ifCut;
    this.#pane = element("p", { className: "text", tabIndex: 0, ...(id && { id }) });
    this.root = element("section", { className: "card" }, title, this.#reasoning, this.#pane, this.#note);
    this.#pane.onclick = ({ target }) => {
      const index = this.#tokens.indexOf(target.closest(".token"));
      if (index >= 0) this.#visit(index);
    };
    this.#pane.onkeydown = (event) => {
      const [chosen, last] = [this.#tokens.findIndex((token) => token.matches(".chosen")), this.#records.length - 1];
      const moves = { ArrowLeft: chosen - 1, ArrowRight: chosen + 1, Home: 0, End: last };
      if (!(event.key in moves) || last < 0 || event.altKey || event.metaKey) return;
      event.preventDefault();
      this.#visit(Math.max(0, Math.min(last, moves[event.key])));
    };
  }

  get #tokens() {
    return [...this.#pane.querySelectorAll(".token")];
  }

  get reasoning() {
    return this.#reasoning.textContent.trim();
  }

  /** Whether the server has sent any of it. */
  get isBegun() {
    return this.events.some(({ side }) => side);
  }

  /** The event that ended the text, if one has: {ending, is_cut}. */
  get end() {
    return this.events.findLast(({ ending }) => ending);
  }

  add(event) {
    const { text = "", html, record, interest, reasoning, seed, ending, is_cut } = event;
    this.events.push(event);
    this.text += text;
    if (seed) this.root.querySelector("h2 small").textContent = `seed ${seed}`;
    if (record) this.#records.push({ record, interest });
    if (html) following(this.#pane, () => this.#pane.insertAdjacentHTML("beforeend", html));
    if (reasoning) following(this.#reasoning, () => this.#reasoning.append(reasoning));
    this.#reasoning.hidden = !this.reasoning;
    if (!ending) return;
    const loss = this.text ? this.#ifCut : this.reasoning && "It was still reasoning, so there is no answer.";
    this.#note.textContent = is_cut && loss ? `${ending} ${loss}` : ending;
  }

  /** Say why the text ends here, unless it has ended already. */
  cut(ending) {
    if (!this.end) this.add({ ending, is_cut: true });
  }

  /** Unless a token is chosen already, show the word that the operators moved most. */
  suggest() {
    if (panel.checkVisibility() || !this.#records.length) return;
    const interests = this.#records.map(({ interest }) => interest);
    this.#choose(interests.indexOf(Math.max(...interests)));
  }

  /** The record goes under the row of texts that this one is in, so it covers nothing. */
  #choose(index) {
    document.querySelector(".chosen")?.classList.remove("chosen");
    this.#tokens[index].classList.add("chosen");
    const texts = [...this.root.parentNode.children].filter((each) => each !== panel);
    const last = texts.findLast((each) => each.offsetTop === this.root.offsetTop);
    if (last.nextSibling !== panel) last.after(panel);
    panel.lastElementChild.innerHTML = this.#records[index].record;
    panel.hidden = false;
  }

  #visit(index) {
    this.#choose(index);
    for (const each of [panel.querySelector(".sentence"), this.#tokens[index]]) each?.scrollIntoView({ block: "nearest" });
  }
}

/** Says whether there was one to hide. */
export function hideRecord() {
  const wasShown = panel.checkVisibility();
  panel.hidden = true;
  document.querySelector(".chosen")?.classList.remove("chosen");
  return wasShown;
}

/** A pane that was scrolled to its end stays there. */
function following(pane, change) {
  const isAtEnd = pane.scrollHeight - pane.scrollTop - pane.clientHeight < 8;
  change();
  if (isAtEnd) pane.scrollTop = pane.scrollHeight;
}

byId("close").onclick = hideRecord;
