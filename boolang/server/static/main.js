// The page's state, and what each control does to it.

import { ask, events } from "./api.js";
import { byId, element } from "./dom.js";
import { showFields } from "./fields.js";
import * as output from "./output.js";
import { paint, showCompiled, showProblems } from "./program.js";
import { tokens } from "./tokens.js";

const TYPING_PAUSE = 120; // milliseconds
const WEIGHT_RANGE = [0, 5, 0.1];
const PARAM_PREFIX = "param.";

const editor = byId("source");
const setup = await ask("setup");
const SAMPLING = {
  temperature: { label: "Temperature", range: [0, 2, 0.05] },
  top_p: { label: "Top-p", range: [0.05, 1, 0.05] },
  top_k: { label: "Top-k", range: [0, 200, 1] },
  max_tokens: { label: "Max tokens", range: [1, Math.min(400, setup.most_tokens), 1] },
  seed: { label: "Seed", isNumber: true },
};

// `form` has the program's own values, from its last good compile, and `set` the user's changes.
const NO_FORM = { operators: "|&~", params: {}, weights: [], options: {} };
let form = NO_FORM;
const set = { params: new Map(), options: new Map() };
let checking = new AbortController();
let running = null;
let pendingCheck;

function request() {
  const params = Object.fromEntries(set.params);
  return { source: editor.value, params, ...Object.fromEntries(set.options) };
}

function link() {
  const params = [...set.params].map(([name, value]) => [PARAM_PREFIX + name, value]);
  return `#${new URLSearchParams([["source", editor.value], ...set.options, ...params])}`;
}

function say(message, isError = false) {
  byId("status").textContent = message;
  byId("status").classList.toggle("error", isError);
}

function render(problems = []) {
  const source = editor.value;
  const found = tokens(source, form.operators);
  paint(source, [...found, ...problems.filter((problem) => problem.line)]);
  const field = (group, name) => ({
    label: name,
    value: set[group].get(name) ?? form[group][name] ?? "",
    set(value) {
      set[group].set(name, value);
      changed();
    },
  });
  const params = Object.keys(form.params).map((name) => ({
    ...field("params", name),
    range: form.weights.includes(name) ? WEIGHT_RANGE : null,
  }));
  const sampling = Object.keys(SAMPLING).map((name) => ({ ...field("options", name), ...SAMPLING[name] }));
  showFields(byId("params"), params, run);
  showFields(byId("weights"), writtenWeights(source, found), run);
  showFields(byId("sampling"), sampling, run);
  setup.examples.forEach((example, i) => {
    byId("examples").children[i].ariaPressed = example.source === source;
  });
}

/** A slider for each weight that is a number in the source. Moving it rewrites the number. */
function writtenWeights(source, found) {
  return found.flatMap(({ kind, start, end }, index) => {
    const value = Number(source.slice(start + 2, end));
    if (kind !== "weight" || Number.isNaN(value)) return [];
    const operand = source.slice(found[index - 1]?.end ?? 0, start).trim();
    const rewrite = (weight) => {
      editor.setRangeText(String(weight), start + 2, end);
      changed();
    };
    return [{ label: operand || "weight", value, range: WEIGHT_RANGE, set: rewrite }];
  });
}

function changed() {
  checking.abort();
  render();
  clearTimeout(pendingCheck);
  pendingCheck = setTimeout(check, TYPING_PAUSE);
}

/** Compile, and show the result. */
async function check() {
  clearTimeout(pendingCheck);
  checking.abort();
  const { signal } = (checking = new AbortController());
  history.replaceState(null, "", link());
  const report = await ask("check", request(), signal).catch((error) => ({
    problems: [{ kind: "error", message: error.message }],
  }));
  if (signal.aborted) return;
  if (report.form && adopt(report.form)) return check();
  render(report.problems);
  showProblems(report.problems);
  showCompiled(report);
}

/** An edit to the header wins over an earlier change to the same field. Says if any was undone. */
function adopt(next) {
  let undone = false;
  for (const group of ["params", "options"]) {
    for (const [name, value] of Object.entries(next[group])) {
      const isEdited = Object.hasOwn(form[group], name) && form[group][name] !== value;
      if (isEdited && set[group].delete(name)) undone = true;
    }
  }
  form = next;
  return undone;
}

async function run() {
  running?.abort();
  const own = (running = new AbortController());
  byId("run").textContent = "Stop";
  say("Writing…");
  try {
    await check();
    if (editor.ariaInvalid === "true") throw new Error("Mend the error first.");
    for await (const event of events("run", request(), own.signal)) {
      if (event.side) output.add(event);
      else output.begin(event);
    }
    say("");
  } catch (error) {
    if (running === own) say(own.signal.aborted ? "Stopped." : error.message, !own.signal.aborted);
  }
  if (running !== own) return;
  running = null;
  byId("run").textContent = "Run";
  output.finish();
}

function load(source, values = []) {
  editor.value = source;
  form = NO_FORM;
  set.params.clear();
  set.options.clear();
  for (const [name, value] of values) {
    if (name.startsWith(PARAM_PREFIX)) set.params.set(name.slice(PARAM_PREFIX.length), value);
    else if (Object.hasOwn(SAMPLING, name)) set.options.set(name, Number(value));
  }
  render();
}

/** A link only fills the page in: whoever sent it does not get to run the model. */
function openAddress() {
  const values = new URLSearchParams(location.hash.slice(1));
  load(values.get("source") ?? setup.examples[0].source, values);
  return values.has("source") ? check() : run();
}

function openExample({ source }) {
  history.replaceState(null, "", link());
  load(source);
  history.pushState(null, "", link()); // so Back returns what the example replaced
  run();
}

async function share() {
  history.replaceState(null, "", link());
  try {
    await navigator.clipboard.writeText(location.href);
    say("The link is copied.");
  } catch {
    say("The link is in the address bar.");
  }
}

async function download() {
  try {
    const { text } = await ask("file", request());
    const href = URL.createObjectURL(new Blob([text], { type: "application/octet-stream" }));
    element("a", { href, download: "program.bool" }).click();
    setTimeout(() => URL.revokeObjectURL(href), 10_000);
  } catch (error) {
    say(error.message.split("\n")[0], true);
  }
}

byId("model").textContent = setup.model;
for (const example of setup.examples) {
  const properties = { type: "button", onclick: () => openExample(example) };
  byId("examples").append(element("button", properties, example.title));
}
editor.oninput = changed;
byId("run").onclick = () => (running ? running.abort() : run());
byId("share").onclick = share;
byId("download").onclick = download;
byId("reseed").onclick = () => {
  set.options.set("seed", Math.floor(Math.random() * 100_000));
  run();
};
addEventListener("hashchange", openAddress);
addEventListener("keydown", (event) => {
  if (event.key === "Escape") running?.abort();
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) {
    event.preventDefault();
    run();
  }
});
openAddress();
