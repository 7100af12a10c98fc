// Undo and redo in the editor. A browser forgets its own when a script, such as a slider's, writes there.

import { byId } from "./dom.js";

const editor = byId("source");
const [past, future] = [[], []];
let lastCause = null;

const snapshot = () => ({ text: editor.value, selection: [editor.selectionStart, editor.selectionEnd] });

/** Call this before an edit. Edits in a row with one cause, such as a word or a drag, are one step. */
export function beforeEdit(cause) {
  if (!cause || cause !== lastCause) past.push(snapshot());
  lastCause = cause;
  future.length = 0;
}

function restore(event, isRedo) {
  event.preventDefault();
  const [from, to] = isRedo ? [future, past] : [past, future];
  if (!from.length) return;
  to.push(snapshot());
  const { text, selection } = from.pop();
  editor.value = text;
  editor.setSelectionRange(...selection);
  lastCause = null;
  editor.dispatchEvent(new Event("input"));
}

editor.onbeforeinput = (event) => {
  if (event.inputType.startsWith("history")) restore(event, event.inputType === "historyRedo"); // from a menu
  else beforeEdit(event.inputType);
};
addEventListener("pointerdown", () => (lastCause = null));
addEventListener("keydown", (event) => {
  const key = event.key?.toLowerCase();
  if (!/^(\S|backspace|delete|process|unidentified)$/.test(key)) lastCause = null;
  const isOwn = event.target.matches("#source, #weights input, :not(input, textarea)");
  const isCommand = (event.ctrlKey || event.metaKey) && !event.altKey;
  if (isOwn && isCommand && (key === "z" || key === "y")) restore(event, key === "y" || event.shiftKey);
});
