const DRAG = 8; // pixels

export const byId = (id) => document.getElementById(id);

/** A new element. Strings become text nodes, so no prompt or output is ever read as markup. */
export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

export function button(text, onclick, properties = {}) {
  return element("button", { type: "button", onclick, ...properties }, text);
}

/** A new field or more text can move a button between press and release. Only dragging away should cancel the click. */
export function keepClicks() {
  addEventListener("pointerdown", (down) => {
    const pressed = down.target.closest("button");
    if (!pressed) return;
    pressed.setPointerCapture(down.pointerId);
    pressed.onpointermove = ({ x, y, pointerId }) => {
      if (Math.hypot(x - down.x, y - down.y) > DRAG) pressed.releasePointerCapture(pointerId);
    };
  });
}

/** Returns a function that puts back the children which the element has now. */
export function captureChildren(parent) {
  const children = [...parent.children];
  return () => parent.replaceChildren(...children);
}

/** Shift+Enter is left to start a new line. */
export function onEnter(input, action) {
  input.onkeydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    action();
  };
}

export function save(name, text) {
  const href = URL.createObjectURL(new Blob([text], { type: "application/octet-stream" }));
  element("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 10_000);
}
