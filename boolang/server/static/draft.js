// What the user has written and set: the source, and the fields that they changed.

import { byId } from "./dom.js";
import { tokens } from "./tokens.js";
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

  /**
   * The request, for what leaves the page. A value is kept while its parameter is gone from the
   * source or `hidden`, in case it returns, but nobody is sent what the user cannot see.
   */
  shown(hidden = []) {
    const uses = this.tokens.filter(({ kind }) => ["param", "weight", "directive"].includes(kind));
    const written = uses.map(({ start, end }) => this.source.slice(start, end)).join("");
    const isShown = ([name]) => written.includes(`\\(${name})`) && !hidden.includes(name);
    return { ...this.request, params: Object.fromEntries([...this.set.params].filter(isShown)) };
  }

  linkValues(hidden) {
    const { params, ...rest } = this.shown(hidden);
    return [...Object.entries(rest), ...Object.entries(params).map(([name, value]) => [PARAM_PREFIX + name, value])];
  }

  /** Whether it is this source with no field changed. */
  isOnly(source) {
    return source === this.source && !this.set.params.size && !this.set.options.size;
  }

  /** Returns a function that puts the source and the fields back as they are now. */
  capture() {
    const { source, form, set } = this;
    const selection = [editor.selectionStart, editor.selectionEnd];
    const copy = structuredClone(set);
    return () => {
      Object.assign(this, { form, set: copy });
      editor.value = source;
      editor.setSelectionRange(...selection);
    };
  }

  rewrite({ start, end, sign }, text) {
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
