// What the user has written and set: the source, and the fields that they changed.

import { byId } from "./dom.js";
import { tokens } from "./tokens.js";
import { beforeEdit } from "./undo.js";
import { findWeights } from "./weights.js";

const PARAM_PREFIX = "param.";

const editor = byId("source");

export class Draft {
  /** The server's account of the source: its operators, and each field's value if left alone. */
  form;
  set = { params: new Map(), options: new Map() };

  /** `blankForm` stands in until the first check, and `values` are those of a link. */
  constructor(source, blankForm, values = []) {
    this.form = { ...blankForm, is_header_read: false };
    if (editor.value && editor.value !== source) beforeEdit();
    editor.value = source;
    for (const [name, value] of values) {
      if (name.startsWith(PARAM_PREFIX)) this.set.params.set(name.slice(PARAM_PREFIX.length), value);
      else if (blankForm.fields.some((field) => field.name === name)) this.set.options.set(name, value);
    }
  }

  get source() {
    return editor.value;
  }

  get tokens() {
    return tokens(this.source, this.form.operators);
  }

  get weights() {
    return findWeights(this.source, this.tokens, this.form.operators);
  }

  get request() {
    const params = Object.fromEntries(this.set.params);
    return { source: this.source, params, ...Object.fromEntries(this.set.options) };
  }

  get linkValues() {
    const params = [...this.set.params].map(([name, value]) => [PARAM_PREFIX + name, value]);
    return [["source", this.source], ...this.set.options, ...params];
  }

  rewrite({ start, end, sign }, text) {
    beforeEdit(`weight at ${start}`);
    editor.setRangeText(sign + text, start, end);
  }

  /** An edit to the header wins over an earlier change to the same field. Says if any was undone. */
  adopt(form) {
    const old = this.form;
    if (old.is_header_read && !form.is_header_read) return false; // it is being typed
    this.form = form;
    const isEdited = ({ group, name, value, is_in_header }) => {
      const before = old.fields.find((field) => field.group === group && field.name === name);
      return is_in_header && !(before?.is_in_header && before.value === value);
    };
    const edited = old.is_header_read ? form.fields.filter(isEdited) : [];
    return edited.filter(({ group, name }) => this.set[group].delete(name)).length > 0;
  }
}
