// Sliders and text fields. A field shows exactly the text that is sent, even one that is refused.

import { button, element, onEnter } from "./dom.js";

let made = 0;

/**
 * Show these fields in the container. Each is {label, value, set}, with `range` [min, max, step]
 * for a slider, and `overridden` {value, restore} while it differs from the source's header.
 * `settle` is called when an edit is over. A row is kept if it can be, so that it can be dragged.
 */
export function showFields(container, fields, settle) {
  const rows = fields.map((field, index) => {
    const old = container.children[index];
    const kind = field.range ? "slider" : field.isNumber ? "number" : "text";
    const row = old?.dataset.kind === kind ? old : newRow(kind);
    row.querySelector("label").textContent = field.label;
    for (const input of row.querySelectorAll("input, textarea")) fill(input, field, settle);
    const restore = row.querySelector("button");
    restore.hidden = !field.overridden;
    restore.textContent = `Use the header's ${field.overridden?.value}`;
    restore.onclick = field.overridden?.restore;
    return row;
  });
  const isSame = (row, index) => row === container.children[index];
  if (rows.length !== container.children.length || !rows.every(isSame)) {
    container.replaceChildren(...rows);
  }
}

function fill(input, field, settle) {
  const isSlider = input.type === "range";
  input.ariaLabel = field.label;
  input.ariaInvalid = Boolean(field.isRefused);
  if (isSlider) {
    const [min, max, step] = field.range;
    // A typed value may lie past the end. The scale stays as it is during a drag.
    const isDragged = input === document.activeElement && input.value === field.value;
    if (!isDragged) Object.assign(input, { min, max: Math.max(max, Number(field.value) || 0), step });
  }
  if (input.value !== field.value) input.value = field.value;
  input.oninput = () => field.set(input.value);
  if (isSlider) input.onchange = settle;
  if (input.type === "number") onEnter(input, settle);
}

function newRow(kind) {
  const number = element("input", { type: "number", step: "any" });
  const inputs = {
    slider: [element("input", { type: "range" }), number],
    number: [number],
    text: [element("textarea", { rows: 1 })],
  }[kind];
  inputs[0].id = `field-${made++}`;
  const label = element("label", { htmlFor: inputs[0].id });
  const restore = button("", null, { className: "link" });
  const row = element("div", { className: "field" }, label, element("div", {}, ...inputs), restore);
  row.dataset.kind = kind;
  return row;
}
