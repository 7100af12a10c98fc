// The plain and steered texts, and the record of the token that is chosen.

import { byId, element } from "./dom.js";
import { shortNames } from "./program.js";

const FULL_TINT = Math.log(8); // the change at which a token's colour is strongest
const ENDINGS = { eos: "The model ended its text.", context: "The model's context is full." };

const steered = byId("steered");
let program = { names: [], ops: [] };
let records = [];
let chosen = -1;

export function begin({ variants, ops }) {
  program = { names: shortNames(variants), ops };
  records = [];
  chosen = -1;
  for (const id of ["plain", "steered", "plain-end", "steered-end"]) byId(id).replaceChildren();
  steered.removeAttribute("aria-activedescendant");
  byId("record").hidden = true;
}

export function add({ side, text, record, finish_reason }) {
  const pane = byId(side);
  const follows = pane.scrollHeight - pane.scrollTop - pane.clientHeight < 8;
  // Blank lines at the start would only push the text down.
  const shown = pane.textContent ? text : text.trimStart();
  if (record) {
    const index = records.push(record) - 1;
    const properties = { id: `token-${index}`, role: "option", onclick: () => choose(index) };
    // A word's space stays outside its tint, which a line break would otherwise cut in two.
    const space = shown.match(/^ (?=\S)/)?.[0] ?? "";
    pane.append(space, tinted(element("span", properties, shown.slice(space.length)), record));
  } else {
    pane.append(shown);
  }
  if (follows) pane.scrollTop = pane.scrollHeight;
  byId(`${side}-end`).textContent = ENDINGS[finish_reason] ?? "";
}

/** Unless a token is chosen already, show the word that the operators moved most. */
export function finish() {
  const moves = records.map((record) => (/\p{L}{3}/u.test(record.token) ? Math.abs(shift(record)) : 0));
  if (chosen < 0 && records.length) choose(moves.indexOf(Math.max(...moves)));
}

steered.onkeydown = (event) => {
  const last = records.length - 1;
  const moves = { ArrowLeft: chosen - 1, ArrowRight: chosen + 1, Home: 0, End: last };
  if (!(event.key in moves) || last < 0 || event.altKey || event.metaKey) return;
  event.preventDefault();
  choose(Math.max(0, Math.min(last, moves[event.key])));
  steered.children[chosen].scrollIntoView({ block: "nearest" });
};

/** The log of how many times likelier the token is than under the plain prompt. */
function shift({ after, variants: [plain] }) {
  return Math.log(after / plain) || 0;
}

function tinted(target, record) {
  target.className = shift(record) < 0 ? "down" : "up";
  target.style.setProperty("--strength", Math.min(1, Math.abs(shift(record)) / FULL_TINT).toFixed(2));
  return target;
}

function choose(index) {
  steered.children[chosen]?.removeAttribute("aria-selected");
  chosen = index;
  steered.children[index].ariaSelected = true;
  steered.setAttribute("aria-activedescendant", `token-${index}`);

  const record = records[index];
  const shares = (op) => (op.shares ? ` (${op.shares.map((s) => Math.round(s * 100)).join(":")})` : "");
  const moved = ({ token, before, after }) => [quoted(token), `${percent(before)} → ${percent(after)}`];
  const tables = [
    table("By variant and op, uncalibrated", [
      ...record.variants.map((p, i) => [`${i}: ${program.names[i]}`, percent(p)]),
      ...record.ops.map((op, i) => [program.ops[i], percent(op.probability) + shares(op)]),
    ]),
    ...(record.raised.length ? [table("Raised most here by ~", record.raised.map(moved))] : []),
    ...(record.lowered.length ? [table("Lowered most here by ~", record.lowered.map(moved))] : []),
  ];
  byId("record").replaceChildren(
    element("h2", {}, tinted(element("code", {}, quoted(record.token)), record), summary(record)),
    element("div", { className: "tables" }, ...tables),
    element("p", { className: "note" }, "Click any steered token, or use ← and → in the text."),
  );
  byId("record").hidden = false;
}

function summary(record) {
  const times = Math.exp(Math.abs(shift(record)));
  const factor = times.toLocaleString("en", { maximumSignificantDigits: 2 });
  const change = times < 1.05 ? "about as likely" : `${factor}× ${shift(record) > 0 ? "likelier" : "less likely"}`;
  return `is ${change}: ${percent(record.variants[0])} plain, ${percent(record.after)} steered`;
}

function table(title, rows) {
  const lines = rows.map((cells) => element("tr", {}, ...cells.map((cell) => element("td", {}, cell))));
  return element("div", {}, element("h3", {}, title), element("table", {}, ...lines));
}

const quoted = (token) => JSON.stringify(token);

function percent(probability) {
  if (probability > 0 && probability < 1e-5) return `${(probability * 100).toExponential(0)}%`;
  return probability.toLocaleString("en", { style: "percent", maximumSignificantDigits: 2 });
}
