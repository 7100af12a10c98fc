// Sliders and text fields. One that has not changed is kept, so it can be dragged or typed in.

import { element } from "./dom.js";

let made = 0;

/**
 * Show these fields in the container. Each is {label, value, set}, with `range` [min, max, step]
 * for a slider or `isNumber` for a number alone. `settle` is called when an edit is over.
 */
export function showFields(container, fields, settle) {
  const rows = fields.map((field, index) => {
    const old = container.children[index];
    const kind = field.range ? "slider" : field.isNumber ? "number" : "text";
    const row = old?.dataset.kind === kind ? old : newRow(kind);
    const [label, ...inputs] = row.children;
    label.textContent = label.title = field.label;
    for (const input of inputs) {
      input.ariaLabel = field.label;
      if (input.type === "range") [input.min, input.max, input.step] = field.range;
      if (input !== document.activeElement) input.value = field.value;
      input.oninput = () => {
        if (kind !== "text" && (input.value === "" || !input.validity.valid)) return;
        field.set(kind === "text" ? input.value : input.valueAsNumber);
      };
      input.onchange = () => {
        // Not on leaving a number: that may be a click on Run, which would then read Stop.
        const isEntered = input.type === "number" && input === document.activeElement;
        if (isEntered || input.type === "range") settle();
      };
    }
    return row;
  });
  const isSame = (row, index) => row === container.children[index];
  if (rows.length !== container.children.length || !rows.every(isSame)) {
    container.replaceChildren(...rows);
  }
}

function newRow(kind) {
  const number = element("input", { type: "number", step: "any", ...(kind === "slider" && { min: 0 }) });
  const inputs = {
    slider: [element("input", { type: "range" }), number],
    number: [number],
    text: [element("textarea", { rows: 1 })],
  }[kind];
  inputs[0].id = `field-${made++}`;
  const row = element("div", { className: "field" }, element("label", { htmlFor: inputs[0].id }), ...inputs);
  row.dataset.kind = kind;
  return row;
}
