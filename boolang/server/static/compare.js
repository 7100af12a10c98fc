// The plain and the steered text, side by side.

import { byId, captureChildren, element } from "./dom.js";
import { Lane } from "./lane.js";

export const heading = (title, aside) => element("h2", {}, title, element("small", {}, aside));

export class CompareView {
  name = "compare";

  /** Returns a function that puts back what was cleared. */
  clear() {
    const restore = captureChildren(byId("compare"));
    this.begin().show();
    return restore;
  }

  /**
   * The element that holds a new run's texts, its lanes by side, and what its request adds.
   * The old texts stay on the page until `show` is called.
   */
  begin() {
    const plain = new Lane(heading("Plain", "with no steering"), { id: "plain" });
    const steered = new Lane(heading("Steered", "the whole program"), { id: "steered" });
    const root = element("div", { className: "pair" }, plain.root, steered.root);
    return { root, lanes: { plain, steered }, show: () => byId("compare").replaceChildren(root) };
  }
}
