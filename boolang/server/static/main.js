// The page's state, and what each control does to it.

import { ask, Away, events } from "./api.js";
import { CompareView } from "./compare.js";
import { ConversationView } from "./conversation.js";
import { button, byId, keepClicks, save } from "./dom.js";
import { Draft } from "./draft.js";
import { bindUndo, jumpTo, paint, showCompiled, showProblems } from "./editor.js";
import { hideRecord } from "./lane.js";
import { showSettings } from "./settings.js";
import { StripView } from "./strip.js";
import { Undo } from "./undo.js";
import { paramOf } from "./weights.js";

const TYPING_PAUSE = 120; // milliseconds, as are the next two
const RETRY_PAUSE = 1000;
const NOTICE_TIME = 4000;
const FIRST_LINES = 200; // pixels
const STACKED = matchMedia("(max-width: 38rem)"); // as in style.css

const views = {
  compare: new CompareView(),
  strip: new StripView({ changed, run: () => (changed(), run()), use: useWeight }),
  conversation: new ConversationView({ run, halt, render }),
};
const edits = new Undo(capture);
const leftViews = new WeakMap(); // for each draft that was replaced, what puts its views back
let view = views.compare;
let setup;
let draft;
let problems = [];
let checking = null; // {body, controller, report}
let running = null; // {key, controller}
let pendingCheck;
let noticeEnd;
let reconnecting = null;

/** All that a view's text depends on. Text that was written under another key is out of date. */
function keyOf({ settings }) {
  return JSON.stringify([setup.model, draft.request, settings]);
}

function link() {
  const own = view === views.compare ? {} : { view: view.name, ...view.settings };
  return `#${new URLSearchParams([...draft.linkValues(view.hiddenParams), ...Object.entries(own)])}`;
}

/** A message lasts until the next change, at most. */
function say(message, { isError = false, isBrief = false } = {}) {
  byId("status").textContent = message;
  byId("status").classList.toggle("error", isError);
  clearTimeout(noticeEnd);
  if (isBrief) noticeEnd = setTimeout(() => say(running ? "Writing…" : ""), NOTICE_TIME);
}

function render() {
  paint(draft.source, [...draft.tokens, ...problems.filter((problem) => problem.line)]);
  showSettings(draft, { problems, hidden: view.hiddenParams ?? [], mostTokens: setup.most_tokens, edit, settle });
  views.strip.show(draft);
  setup.examples.forEach((example, i) => {
    byId("examples").children[i].ariaPressed = example.source === draft.source;
  });
  for (const each of Object.values(views)) {
    byId(each.name).hidden = each !== view;
    byId(`show-${each.name}`).ariaPressed = each === view;
    for (const root of byId(each.name).querySelectorAll("[data-key]")) {
      root.classList.toggle("outdated", root.dataset.key !== keyOf(each));
    }
  }
}

/** A change stops any text but a conversation's reply, which is kept and so must be whole. */
function changed() {
  if (view !== views.conversation || !running) halt();
  problems = []; // their places have moved
  render();
  clearTimeout(pendingCheck);
  pendingCheck = setTimeout(check, TYPING_PAUSE);
}

function edit(cause, change) {
  edits.during(cause);
  change();
  changed();
}

/** Returns a function that puts the draft back as it is now, with its views if it was replaced. */
function capture() {
  const [own, restore] = [draft, draft.capture()];
  return () => {
    if (own !== draft) {
      leave();
      draft = own;
      leftViews.get(own)();
    }
    restore();
    changed();
  };
}

/** An edit is over. A conversation's replies change only when the user asks. */
function settle() {
  if (view !== views.conversation) run();
}

/** Compile, and show the result. It is null if the server is away, or the draft has moved on. */
function check() {
  clearTimeout(pendingCheck);
  history.replaceState(null, "", link());
  const body = () => JSON.stringify({ ...draft.request, ...view.checked });
  const asked = { draft, body: body() };
  if (checking?.draft === draft && checking.body === asked.body) return checking.report;
  checking?.controller.abort();
  const { signal } = (asked.controller = new AbortController());
  checking = asked;
  asked.report = ask("check", JSON.parse(asked.body), signal)
    .catch((error) => {
      if (!(error instanceof Away)) return { problems: [{ kind: "error", message: error.message }] };
      reconnect();
      return null;
    })
    .then((report) => {
      if (signal.aborted) return null;
      checking = null;
      if (asked.draft !== draft || asked.body !== body()) return null;
      if (report?.form && draft.adopt(report.form)) return check();
      problems = [...(report?.problems ?? []), ...(view.problems ?? [])];
      render();
      showProblems(problems);
      showCompiled(report ?? {});
      return report;
    });
  return asked.report;
}

function halt() {
  running?.controller.abort();
  setRunning(null);
  say("");
}

function setRunning(run) {
  running = run;
  byId("stop").disabled = !run;
  byId("output").ariaBusy = Boolean(run);
}

/** Run never stops what it would start: a slider may have started it a moment before. */
async function run({ notice, isRetry } = {}) {
  if (running?.key === keyOf(view)) return;
  halt();
  const own = { key: keyOf(view), controller: new AbortController() };
  setRunning(own);
  say(notice || "Writing…");
  while (running === own && !(await check())) await reconnecting;
  if (running !== own) return;
  const error = problems.find(({ kind }) => kind === "error");
  const output = !error && view.begin(draft, isRetry);
  const failure = output ? await write(output, own) : error && "Mend the error first.";
  if (running !== own) return;
  setRunning(null);
  say(failure || notice || "", { isError: Boolean(failure) });
  if (error?.line && document.activeElement === byId("source")) jumpTo(error);
}

/** Texts that are stacked need the whole screen. Side by side, they need their first lines in view. */
function runAndLook() {
  run();
  if (problems.some(({ kind }) => kind === "error")) return;
  const output = view.latest ?? byId("output");
  const { top } = output.getBoundingClientRect();
  if (STACKED.matches || top < 0 || top > innerHeight - FIRST_LINES) output.scrollIntoView();
}

/** Stream a run into its lanes. Returns the server's message if it failed. */
async function write({ root, lanes, show, request }, own) {
  const { signal } = own.controller;
  const endAll = (reason) => Object.values(lanes).forEach((lane) => lane.cut(reason));
  root.dataset.key = own.key = keyOf(view);
  hideRecord();
  try {
    for await (const event of events("run", { ...draft.request, ...request }, signal)) {
      if (event.side) {
        if (!root.isConnected) {
          show();
          render(); // the draft may have changed since
        }
        lanes[event.side].add(event);
      } else {
        if (view === views.conversation) lanes.steered.add({ seed: event.seed });
        // Some warnings need the model, so the check could not give them.
        const news = event.warnings.filter((text) => !problems.some(({ message }) => text.includes(message)));
        showProblems([...problems, ...news.map((message) => ({ kind: "warning", message }))]);
      }
    }
    if (view !== views.conversation) Object.values(lanes).at(-1).suggest();
  } catch (error) {
    if (signal.aborted) return endAll("Stopped before the end.");
    if (error instanceof Away) {
      reconnect();
      return endAll("Cut off: the server went away.");
    }
    endAll(`The run failed: ${error.message.split("\n")[0]}`);
    return error.message;
  }
}

/** Say that the server is away, until it is back. It may be back with another model. */
function reconnect() {
  byId("away").hidden = false;
  reconnecting ??= new Promise((resolve) => setTimeout(resolve, RETRY_PAUSE)).then(connect).then(() => {
    reconnecting = null;
    if (!running) say("");
    check();
  });
}

async function connect() {
  while (true) {
    try {
      setup = await ask("setup");
      break;
    } catch {
      byId("away").hidden = false;
      await new Promise((resolve) => setTimeout(resolve, RETRY_PAUSE));
    }
  }
  byId("away").hidden = true;
  byId("model").textContent = setup.model + (setup.names.length ? `, with ${setup.names.join(", ")}` : "");
  byId("examples").replaceChildren(...setup.examples.map((each) => button(each.title, () => openExample(each))));
  byId("show-conversation").hidden = !setup.can_chat;
  if (view === views.conversation && !setup.can_chat) show(views.compare);
  if (draft) render();
}

/** Clear the page of the draft. Only the conversation stays. `values` are those of a link. */
function leave(values) {
  halt();
  clearTimeout(pendingCheck);
  hideRecord();
  const [old, restores] = [view, Object.values(views).map((each) => each.clear?.(values))];
  problems = [];
  showProblems([]);
  showCompiled({ variants: "", listing: "" });
  if (!draft) return;
  leftViews.set(draft, () => {
    view = old;
    restores.forEach((restore) => restore?.());
  });
}

/** Put another program on the page. */
function load(source, next, values) {
  if (draft) edits.before("program");
  leave(values);
  view = next;
  draft = new Draft(source, setup.blank_form, values);
  render();
}

/** A link only fills the page in: whoever sent it does not get to run the model. */
function openAddress() {
  const values = new URLSearchParams(location.hash.slice(1));
  const offered = Object.values(views).filter(({ name }) => !byId(`show-${name}`).hidden);
  const next = offered.find(({ name }) => name === values.get("view")) ?? views.compare;
  load(values.get("source") ?? setup.examples[0].source, next, values);
  check();
  if (!values.has("source")) settle();
}

function openExample({ source, is_chat }) {
  if (draft.isOnly(source)) return settle();
  history.replaceState(null, "", link());
  load(source, view === views.conversation && !is_chat ? views.compare : view);
  if (view === views.strip && !draft.weights.length) view = views.compare;
  history.pushState(null, "", link()); // so Back returns what the example replaced
  check();
  settle();
}

function show(next) {
  halt();
  view = next;
  hideRecord();
  changed();
}

function switchTo(next) {
  if (next === view) return;
  show(next);
  if (!byId(view.name).querySelector("[data-key]:not(.outdated)")) settle();
}

function useWeight(weight, value, notice) {
  edits.before("weight");
  if (paramOf(weight)) draft.set.params.set(paramOf(weight), value);
  else draft.rewrite(weight, value);
  show(views.compare);
  byId("output").scrollIntoView({ block: "nearest" });
  run({ notice });
}

async function share() {
  history.replaceState(null, "", link());
  try {
    await navigator.clipboard.writeText(location.href);
    say("The link is copied.", { isBrief: true });
  } catch {
    say("The link is in the address bar.", { isBrief: true });
  }
}

async function download() {
  try {
    save("program.bool", (await ask("file", { ...draft.shown(view.hiddenParams), ...view.checked })).text);
  } catch (error) {
    if (error instanceof Away) reconnect();
    else say(error.message.split("\n")[0], { isError: true });
  }
}

function interrupt() {
  if (!running) return;
  halt();
  say("Stopped.");
}

await connect();
byId("source").oninput = changed;
bindUndo(edits);
keepClicks();
byId("run").onclick = runAndLook;
byId("stop").onclick = interrupt;
byId("share").onclick = share;
byId("download").onclick = download;
byId("reseed").onclick = () => {
  edit("new seed", () => draft.set.options.set("seed", String(Math.floor(Math.random() * 100_000))));
  settle();
};
for (const each of Object.values(views)) byId(`show-${each.name}`).onclick = () => switchTo(each);
addEventListener("hashchange", openAddress);
addEventListener("keydown", (event) => {
  if (event.key === "Escape" && !hideRecord()) interrupt();
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) {
    event.preventDefault();
    runAndLook();
  }
});
openAddress();
