// The program as it is shown: its lines and colours, its undo keys, its problems, its variants and its listing.

import { button, byId, element } from "./dom.js";

/** Paint the source under the text area. Marks are {kind, start, end}, and may overlap. */
export function paint(source, marks) {
  const starts = [0, ...Array.from(source.matchAll(/\n/g), ({ index }) => index + 1)];
  const edges = marks.flatMap(({ start, end }) => [start, end]).filter((edge) => edge <= source.length);
  const cuts = [...new Set([...starts, ...edges, source.length])].sort((a, b) => a - b);
  const spanAt = new Map(cuts.map((cut, i) => [cut, i]));
  const spans = cuts.slice(1).map((end, i) => element("span", {}, source.slice(cuts[i], end)));
  const lines = starts.map((start, i) => {
    return element("div", {}, ...spans.slice(spanAt.get(start), spanAt.get(starts[i + 1])));
  });
  for (const { kind, start, end, line } of marks) {
    for (const span of spans.slice(spanAt.get(start), spanAt.get(end))) span.classList.add(kind);
    lines[line - 1]?.classList.add(`has-${kind}`);
  }
  byId("highlights").replaceChildren(...lines);
}

/** A browser forgets its own undo when a script, such as a slider's, writes in the editor. */
export function bindUndo(edits) {
  const move = (event, isRedo) => {
    event.preventDefault();
    isRedo ? edits.redo() : edits.undo();
  };
  byId("source").onbeforeinput = (event) => {
    if (event.inputType.startsWith("history")) move(event, event.inputType === "historyRedo"); // from a menu
    else edits.during(event.inputType);
  };
  addEventListener("pointerdown", () => edits.endStep());
  addEventListener("keydown", (event) => {
    const key = event.key?.toLowerCase();
    if (!/^(\S|backspace|delete|process|unidentified)$/.test(key)) edits.endStep();
    const isOwn = !event.target.closest("#conversation, #strip-controls, #login");
    const isCommand = (event.ctrlKey || event.metaKey) && !event.altKey;
    if (isOwn && isCommand && (key === "z" || key === "y")) move(event, key === "y" || event.shiftKey);
  });
}

/** Select a problem's place, and bring it into view. */
export function jumpTo({ kind, start, end, line }) {
  byId("source").focus({ preventScroll: true });
  byId("source").setSelectionRange(start, end);
  const row = byId("highlights").children[line - 1];
  (row?.querySelector(`.${kind}`) ?? row)?.scrollIntoView({ block: "nearest" });
}

export function showProblems(problems) {
  const items = problems.map((problem) => {
    const { kind, message, hint, line, column } = problem;
    const name = kind === "error" ? "Error" : "Warning";
    const place = line ? button(`${name} at ${line}:${column}`, () => jumpTo(problem), { title: "Go there" }) : name;
    const label = element("b", {}, place, ": ");
    return element("li", { className: kind }, label, message, element("small", {}, hint ?? ""));
  });
  byId("problems").replaceChildren(...items);
  byId("source").ariaInvalid = problems.some(({ kind, field }) => kind === "error" && !field);
}

/** While the program has an error, the last good listing stays, dimmed. */
export function showCompiled({ variants, listing }) {
  byId("compiled").classList.toggle("stale", variants === undefined);
  if (variants === undefined) return;
  byId("variants").innerHTML = variants; // from the server's template, which escapes all text
  byId("count").textContent = byId("variants").children.length || "";
  byId("listing").textContent = listing;
}
