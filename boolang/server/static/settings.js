// A field for each parameter, each weight and each sampling option.

import { byId } from "./dom.js";
import { showFields } from "./fields.js";
import { paramOf } from "./weights.js";

const RANGES = { weight: [0, 5, 0.05], exponent: [0, 2, 0.01], count: [1, 64, 1] };

export function showSettings(draft, { problems, hidden, mostTokens, edit, settle }) {
  const options = {
    temperature: { label: "Temperature", range: [0, 2, 0.01] },
    top_p: { label: "Top-p", range: [0.01, 1, 0.01] },
    top_k: { label: "Top-k", range: [0, 200, 1] },
    max_tokens: { label: "Max tokens", range: [0, Math.min(400, mostTokens), 1] },
    seed: { label: "Seed", isNumber: true },
  };
  const field = ({ group, name, kind, value, is_in_header }) => {
    const set = draft.set[group];
    const isOverridden = is_in_header && set.has(name) && set.get(name) !== value;
    return {
      ...(group === "options" ? options[name] : { label: name, range: RANGES[kind] }),
      value: set.get(name) ?? value,
      set: (text) => edit(`${group} ${name}`, () => set.set(name, text)),
      overridden: isOverridden && { value, restore: () => edit("header", () => set.delete(name)) },
      isRefused: group === "options" && problems.some((problem) => problem.field === name),
    };
  };
  const inGroup = (wanted) => draft.form.fields.filter(({ group }) => group === wanted);
  const written = draft.weights
    .filter((weight) => !paramOf(weight) && weight.text !== "auto")
    .map((weight) => ({
      label: weight.label,
      value: weight.text,
      range: RANGES[weight.sign === "\\^" ? "exponent" : "weight"],
      set: (text) => edit(`weight at ${weight.start}`, () => draft.rewrite(weight, text)),
      isRefused: !/^[\d.]/.test(weight.text),
    }));
  const params = inGroup("params").filter(({ name }) => !hidden.includes(name));
  showFields(byId("params"), params.map(field), settle);
  showFields(byId("weights"), written, settle);
  showFields(byId("sampling"), inGroup("options").map(field), settle);
}
