export const byId = (id) => document.getElementById(id);

/** A new element. Strings become text nodes, so no prompt or output is ever read as markup. */
export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}
