// Undo and redo, for the program and for the conversation.

export class Undo {
  #past = [];
  #future = [];
  #capture;
  #cause = null;

  /** `capture` returns a function that puts back what there is now. */
  constructor(capture) {
    this.#capture = capture;
  }

  /** The cause of the step that `undo` would take back, and that of the one for `redo`. */
  get causes() {
    return { undo: this.#past.at(-1)?.cause, redo: this.#future.at(-1)?.cause };
  }

  before(cause) {
    this.#past.push({ cause, restore: this.#capture() });
    this.#future.length = 0;
    this.endStep();
  }

  /** As `before`, but edits in a row with one cause, such as a word or a drag, are one step. */
  during(cause) {
    if (cause !== this.#cause) this.before(cause);
    this.#cause = cause;
  }

  endStep() {
    this.#cause = null;
  }

  undo() {
    this.#move(this.#past, this.#future);
  }

  redo() {
    this.#move(this.#future, this.#past);
  }

  #move(from, to) {
    if (!from.length) return;
    const { cause, restore } = from.pop();
    to.push({ cause, restore: this.#capture() });
    this.endStep();
    restore();
  }
}
