// The program as it is shown: its colours, its problems, its variants and its listing.

import { byId, element } from "./dom.js";

const CONTEXT = 14; // characters kept on each side of where variants differ

/** Paint the source under the text area. Marks are {kind, start, end}, and may overlap. */
export function paint(source, marks) {
  const edges = marks.flatMap(({ start, end }) => [start, end]);
  const cuts = [...new Set([0, source.length, ...edges])].sort((a, b) => a - b);
  const spans = cuts.slice(1).map((end, i) => element("span", {}, source.slice(cuts[i], end)));
  const spanAt = new Map(cuts.map((cut, i) => [cut, i]));
  for (const { kind, start, end } of marks) {
    for (const span of spans.slice(spanAt.get(start), spanAt.get(end))) span.classList.add(kind);
  }
  byId("highlights").replaceChildren(...spans, "\n"); // without it, a last empty line has no height
}

export function showProblems(problems) {
  const items = problems.map(({ kind, message, hint, line, column }) => {
    const place = line ? ` at ${line}:${column}` : "";
    const label = element("b", {}, `${kind === "error" ? "Error" : "Warning"}${place}: `);
    return element("li", { className: kind }, label, message, element("small", {}, hint ?? ""));
  });
  byId("problems").replaceChildren(...items);
  byId("source").ariaInvalid = problems.some(({ kind }) => kind === "error");
}

/** While the program has an error, the last good listing stays, dimmed. */
export function showCompiled({ variants, listing }) {
  byId("compiled").classList.toggle("stale", !variants);
  if (!variants) return;
  const items = differences(variants).map(([before, own, after]) => {
    const parts = [
      element("span", { className: "shared" }, before),
      element("b", {}, own),
      element("span", { className: "shared" }, after),
    ];
    return element("li", {}, ...parts.filter((part) => part.textContent));
  });
  byId("variants").replaceChildren(...items);
  byId("count").textContent = variants.length;
  byId("listing").textContent = listing;
}

/** Each text as the words that all start with, its own words, and the words that all end with. */
function differences(texts) {
  const split = texts.map((text) => text.match(/[\p{L}\p{N}]+|[^]/gu) ?? []);
  const shortest = Math.min(...split.map((words) => words.length));
  const allAgree = (index) => split.every((words) => words.at(index) === split[0].at(index));
  let head = 0;
  let tail = 0;
  while (head < shortest && allAgree(head)) head++;
  while (head + tail < shortest && allAgree(-1 - tail)) tail++;
  return split.map((words) => {
    const end = words.length - tail;
    return [words.slice(0, head), words.slice(head, end), words.slice(end)].map((part) => part.join(""));
  });
}

/** Each variant by what sets it apart. */
export function shortNames(variants) {
  return differences(variants).map(([before, own, after]) => {
    const start = before.length > CONTEXT ? `…${before.slice(-CONTEXT).replace(/^\S* /, "")}` : before;
    const end = after.length > CONTEXT ? "…" : after;
    return (start + own + end).replaceAll("\n", "↵") || "(empty)";
  });
}
