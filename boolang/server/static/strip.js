// One seed's text at several values of one weight.

import { button, byId, captureChildren, element, onEnter } from "./dom.js";
import { Lane } from "./lane.js";
import { NUMBER } from "./tokens.js";
import { paramOf } from "./weights.js";

const USUAL_VALUES = { "\\:": "0, 0.5, 1, 2, 4", "\\^": "0, 0.25, 0.5, 0.75, 0.9" };

const WEIGHT = new RegExp(`^${NUMBER}$`);

const choice = byId("strip-weight");
const typed = byId("strip-values");

export class StripView {
  name = "strip";
  #weights = [];
  #wanted = null; // the weight that a link names

  /** `use(weight, value, notice)` puts a value into the program. */
  constructor({ changed, run, use }) {
    this.use = use;
    choice.onchange = run;
    typed.oninput = changed;
    onEnter(typed, run);
  }

  get settings() {
    return this.#weight ? { weight: String(choice.selectedIndex), values: typed.value } : {};
  }

  clear(values) {
    const [restoreTexts, old] = [captureChildren(byId("strip-texts")), this.settings];
    byId("strip-texts").replaceChildren();
    this.#set(Object.fromEntries(values ?? []));
    return () => {
      restoreTexts();
      this.#set(old);
    };
  }

  #set({ weight, values = "" }) {
    typed.value = values;
    this.#wanted = Number(weight) || 0;
  }

  show(draft) {
    const index = this.#wanted ?? choice.selectedIndex;
    this.#wanted = null;
    this.#weights = draft.weights;
    const labels = this.#weights.map((weight) => paramOf(weight) ?? weight.label);
    if (labels.join("\n") !== Array.from(choice.options, ({ value }) => value).join("\n")) {
      choice.replaceChildren(...labels.map((value) => element("option", { value }, value)));
    }
    choice.selectedIndex = labels[index] === undefined ? 0 : index;
    typed.placeholder = USUAL_VALUES[this.#weight?.sign] ?? "";
    byId("strip-controls").hidden = !labels.length;
    byId("strip-none").hidden = labels.length > 0;
  }

  get #weight() {
    return this.#weights[choice.selectedIndex];
  }

  get #values() {
    return typed.value.match(/[^\s,;]+/g) ?? typed.placeholder.split(", ");
  }

  get problems() {
    const index = this.#weight ? this.#values.findIndex((value) => !WEIGHT.test(value)) : -1;
    typed.ariaInvalid = index >= 0;
    if (index < 0) return [];
    const message = `value ${index + 1} under Weights, "${this.#values[index]}", is not a number of 0 or more`;
    return [{ kind: "error", field: "values", message, hint: `list numbers, as in ${typed.placeholder}` }];
  }

  /** A weight that is not a parameter is sent as one. */
  begin({ source }) {
    const weight = this.#weight;
    if (!weight) return null;
    let param = paramOf(weight);
    if (!param) {
      for (param = "weight"; source.includes(`\\(${param})`); ) param += "_";
      source = `${source.slice(0, weight.start)}${weight.sign}\\(${param})${source.slice(weight.end)}`;
    }
    const values = this.#values;
    const lanes = values.map((value, index) => {
      const use = () => this.use(this.#weight, value, cutNotice(value, lanes[index]));
      return new Lane(element("h2", {}, value, button("Use", use, { className: "link", ariaLabel: `Use ${value}` })));
    });
    const root = element("div", { className: "strip" }, ...lanes.map((lane) => lane.root));
    const show = () => byId("strip-texts").replaceChildren(root);
    return { root, lanes, show, request: { source, strip: { param, values } } };
  }
}

/** For a value that is chosen by only a part of its text. */
function cutNotice(value, { end = { ending: "It was still being written.", is_cut: true }, text }) {
  if (!end.is_cut) return "";
  const words = text.trim().split(/\s+/).slice(-3).join(" ");
  return `Using ${value}, whose text was cut off ${words ? `after “${words}”` : "at its start"}. ${end.ending}`;
}
